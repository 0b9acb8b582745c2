add_executable(bigtorch-bench tasks.cpp)
target_link_libraries(bigtorch-bench PRIVATE bigtorch_models CLI11::CLI11)

add_executable(bigtorch-bench-formats formats.cpp)
target_include_directories(bigtorch-bench-formats PRIVATE ../src)
target_link_libraries(bigtorch-bench-formats PRIVATE bigtorch::bigtorch)

file(GLOB simulator CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/tests/simulator/*.cpp")
add_executable(bigtorch-bench-marks marks.cpp ${simulator})
target_include_directories(bigtorch-bench-marks PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(bigtorch-bench-marks PRIVATE bigtorch_models CLI11::CLI11)

add_executable(bigtorch-bench-pools pools.cpp)
target_link_libraries(bigtorch-bench-pools PRIVATE bigtorch_models CLI11::CLI11)

add_executable(bigtorch-bench-adapters adapters.cpp)
target_link_libraries(bigtorch-bench-adapters PRIVATE bigtorch_models CLI11::CLI11)

if(MPI_CXX_FOUND)
  add_executable(bigtorch-bench-all-gather all_gather.cpp)
  target_link_libraries(bigtorch-bench-all-gather PRIVATE MPI::MPI_CXX)
endif()
