add_executable(bigtorch-bench tasks.cpp)
target_link_libraries(bigtorch-bench PRIVATE bigtorch_models CLI11::CLI11)

add_executable(bigtorch-bench-formats formats.cpp)
target_include_directories(bigtorch-bench-formats PRIVATE ../src)
target_link_libraries(bigtorch-bench-formats PRIVATE bigtorch::bigtorch)
