find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(bigtorch_tests)
target_include_directories(bigtorch_tests PRIVATE . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(bigtorch_tests PRIVATE bigtorch::bigtorch nlohmann_json::nlohmann_json GTest::gtest hwy::hwy)
target_compile_definitions(bigtorch_tests PRIVATE BIGTORCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_compile_definitions(bigtorch_tests PRIVATE BIGTORCH_SANITIZED)
endif()
# The library is optimised. Doing so to the tests would double the build and save nothing.
target_compile_options(bigtorch_tests PRIVATE -O0)
target_precompile_headers(bigtorch_tests PRIVATE <torch/torch.h> <gtest/gtest.h> <nlohmann/json.hpp>)
set_target_properties(bigtorch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

add_source_group(bigtorch_tests model module plan init flat util)
add_source_group(bigtorch_tests files formats io load exported)
add_source_group(bigtorch_tests runtime adapter memory ops weight)
add_source_group(bigtorch_tests devices support simulator device ranks)

file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
# MPI keeps memory to the end, which a sanitizer would report.
if(MPI_CXX_FOUND AND MPIEXEC_EXECUTABLE AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_source_group(bigtorch_tests devices mpi)
  target_link_libraries(bigtorch_tests PRIVATE MPI::MPI_CXX)
  target_compile_definitions(bigtorch_tests PRIVATE BIGTORCH_MPIEXEC="${MPIEXEC_EXECUTABLE}")
else()
  list(FILTER pages EXCLUDE REGEX "/ranks\\.md$")
endif()

# The manual's snippets are compiled, each as the body of a function.
include(docs/Snippets.cmake)
write_snippets(snippets.cpp "#include \"docs/context.h\"\n" "SNIPPET {" "}" ${pages})
target_sources(bigtorch_tests PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/snippets.cpp")

if(BIGTORCH_BUILD_EXAMPLES)
  add_source_group(bigtorch_tests files programs)
  target_link_libraries(bigtorch_tests PRIVATE bigtorch_models)
  target_compile_definitions(bigtorch_tests PRIVATE BIGTORCH_BIN_DIR="$<TARGET_FILE_DIR:bigtorch-cli>")
  if(CMAKE_GENERATOR MATCHES Ninja)
    # With add_dependencies, no test would compile until the programs were linked.
    set_property(TARGET bigtorch_tests PROPERTY LINK_DEPENDS $<TARGET_FILE:bigtorch-cli> $<TARGET_FILE:bigtorch-generate>)
  else()
    add_dependencies(bigtorch_tests bigtorch-cli bigtorch-generate)
  endif()
endif()

# add_shards(NAME COUNT ARGUMENT...): runs the tests in a few processes, since starting one takes longer
# than most tests do.
function(add_shards name count)
  foreach(shard RANGE 1 ${count})
    math(EXPR index "${shard} - 1")
    add_test(NAME ${name}.${shard} COMMAND bigtorch_tests --gtest_brief=1 ${ARGN})
    set_tests_properties(${name}.${shard} PROPERTIES LABELS ${name} ENVIRONMENT
                                                     "GTEST_TOTAL_SHARDS=${count};GTEST_SHARD_INDEX=${index}")
  endforeach()
endfunction()

# The suite runs twice, the second time with an accelerator present. The simulator displaces any real
# one, so it gets processes of its own. Under a sanitizer it runs only the tests that need it.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_shards(sanitized 4 --gtest_filter=-Simulated*)
  add_shards(simulated 1 --gtest_filter=Device*:Simulated* --simulate)
else()
  set(BIGTORCH_TESTS_RUN_ALONE "Models.*:Mpi.*" CACHE STRING "The tests that get a process each, as a GoogleTest filter")
  gtest_discover_tests(bigtorch_tests DISCOVERY_TIMEOUT 120 TEST_FILTER "${BIGTORCH_TESTS_RUN_ALONE}-Simulated*"
                       PROPERTIES TIMEOUT 600)
  add_shards(plain 8 "--gtest_filter=-Simulated*:${BIGTORCH_TESTS_RUN_ALONE}")
  add_shards(simulated 8 --gtest_filter=-Mpi.* --simulate)
endif()
