find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

# The models and the tokenizer, which the tests and benchmarks use too.
add_library(bigtorch_models STATIC generate/models.cpp generate/tokenizer.cpp)
target_include_directories(bigtorch_models PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_include_directories(bigtorch_models SYSTEM PRIVATE "${PCRE2_INCLUDE_DIR}")
target_link_libraries(bigtorch_models PUBLIC bigtorch::bigtorch nlohmann_json::nlohmann_json PRIVATE "${PCRE2_LIBRARY}")

add_executable(bigtorch-generate generate/main.cpp)
target_link_libraries(bigtorch-generate PRIVATE bigtorch_models CLI11::CLI11)

if(BIGTORCH_INSTALL)
  install(TARGETS bigtorch-generate)
endif()

add_subdirectory(short)
