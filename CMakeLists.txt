cmake_minimum_required(VERSION 3.25)
project(
  bigtorch
  VERSION 0.2.0
  DESCRIPTION "Big-model inference for LibTorch"
  LANGUAGES CXX)

option(BIGTORCH_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(BIGTORCH_BUILD_EXAMPLES "Build the programs and examples" ${PROJECT_IS_TOP_LEVEL})
option(BIGTORCH_BUILD_BENCHMARKS "Build the benchmark program" OFF)
option(BIGTORCH_BUILD_FUZZERS "Build the libFuzzer targets (clang only)" OFF)
option(BIGTORCH_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
include(cmake/bigtorchTorch.cmake)
include(cmake/SourceGroup.cmake)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(hwy 1.0.3 REQUIRED)
find_package(Threads REQUIRED)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  set(CMAKE_CXX_EXTENSIONS OFF)
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "${BIGTORCH_TORCH_LIBRARY_DIR}")
  # g++ 12 gives these two for correct uses of c10::SmallVector and std::string.
  add_compile_options(-Wall -Wextra "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-restrict>")
endif()

add_subdirectory(src)

if(BIGTORCH_BUILD_TESTS)
  enable_testing()
endif()
if(BIGTORCH_BUILD_EXAMPLES)
  find_package(CLI11 2 REQUIRED)
  # Only bigtorch-generate and the tests link it.
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 COMPONENTS CXX)
  add_subdirectory(src/cli)
  add_subdirectory(examples)
endif()
if(BIGTORCH_BUILD_TESTS)
  add_subdirectory(tests)
endif()
if(BIGTORCH_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
if(BIGTORCH_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(BIGTORCH_INSTALL)
  include(cmake/Install.cmake)
endif()
