find_path(ONIGURUMA_INCLUDE_DIR oniguruma.h REQUIRED)
find_library(ONIGURUMA_LIBRARY onig REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

# The models and the tokenizer, which the tests and benchmarks use too. They are compiled as one
# file, since LibTorch's headers take longer than the code.
file(GLOB model_sources CONFIGURE_DEPENDS generate/*.cpp)
list(FILTER model_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(bigtorch_models STATIC ${model_sources})
set_target_properties(bigtorch_models PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(bigtorch_models PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_include_directories(bigtorch_models SYSTEM PRIVATE "${ONIGURUMA_INCLUDE_DIR}" "${UTF8PROC_INCLUDE_DIR}")
target_link_libraries(
  bigtorch_models
  PUBLIC bigtorch::bigtorch nlohmann_json::nlohmann_json
  PRIVATE "${ONIGURUMA_LIBRARY}" "${UTF8PROC_LIBRARY}")

add_executable(bigtorch-generate generate/main.cpp)
target_link_libraries(bigtorch-generate PRIVATE bigtorch_models CLI11::CLI11)
if(MPI_CXX_FOUND)
  target_link_libraries(bigtorch-generate PRIVATE MPI::MPI_CXX)
  target_compile_definitions(bigtorch-generate PRIVATE BIGTORCH_WITH_MPI)
  set_target_properties(bigtorch-generate PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(BIGTORCH_INSTALL)
  install(TARGETS bigtorch-generate)
endif()

add_subdirectory(short)
