add_executable(bigtorch-bench tasks.cpp)
target_link_libraries(bigtorch-bench PRIVATE bigtorch_models CLI11::CLI11)
