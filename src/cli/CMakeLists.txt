add_executable(bigtorch-cli main.cpp)
set_target_properties(bigtorch-cli PROPERTIES OUTPUT_NAME bigtorch)
target_include_directories(bigtorch-cli PRIVATE ..)
target_link_libraries(bigtorch-cli PRIVATE bigtorch::bigtorch nlohmann_json::nlohmann_json CLI11::CLI11)

if(BIGTORCH_INSTALL)
  install(TARGETS bigtorch-cli)
endif()
