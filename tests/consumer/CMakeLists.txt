# A project of its own, which builds the README's snippet. See ./run beside this file.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(BIGTORCH_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(bigtorch GIT_REPOSITORY "${BIGTORCH_GIT_URL}" GIT_TAG "${BIGTORCH_GIT_TAG}")
  FetchContent_MakeAvailable(bigtorch)
else()
  find_package(bigtorch REQUIRED)
endif()

include(Snippets.cmake)
write_snippets(main.cpp "" "" "" README.md)
add_executable(app "${CMAKE_CURRENT_BINARY_DIR}/main.cpp")
target_link_libraries(app PRIVATE bigtorch::bigtorch)

get_directory_property(options COMPILE_OPTIONS)
if(options OR CMAKE_BUILD_TYPE OR TARGET bigtorch_tests OR TARGET bigtorch-cli)
  message(FATAL_ERROR "bigtorch gave its consumer flags, tests or examples.")
endif()
