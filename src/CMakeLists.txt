file(GLOB_RECURSE headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/*.h")
file(GLOB formats CONFIGURE_DEPENDS formats/*.cpp)
set(system accelerator.cpp file.cpp output.cpp system.cpp)
set(modules module_tree.cpp stock_modules.cpp torch_internals.cpp)
set(runtime dispatch.cpp fallback.cpp load.cpp plan.cpp save.cpp)

add_library(bigtorch SHARED ${runtime} ${formats} ${modules} ${system})
add_library(bigtorch::bigtorch ALIAS bigtorch)
target_sources(bigtorch PUBLIC FILE_SET HEADERS BASE_DIRS "${PROJECT_SOURCE_DIR}/include" FILES ${headers})
target_include_directories(bigtorch PRIVATE .)
target_compile_features(bigtorch PUBLIC cxx_std_20)
target_link_libraries(
  bigtorch
  PUBLIC bigtorch::torch
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB Threads::Threads)

# LibTorch's headers take longer to compile than our code, so files share them.
set_source_files_properties(${runtime} PROPERTIES UNITY_GROUP runtime)
set_source_files_properties(${formats} ${system} PROPERTIES UNITY_GROUP formats)
set_source_files_properties(${modules} PROPERTIES UNITY_GROUP modules)
set_target_properties(
  bigtorch
  PROPERTIES UNITY_BUILD ON
             UNITY_BUILD_MODE GROUP
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(BIGTORCH_TORCH_HAS_CUDA)
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    target_compile_definitions(bigtorch PRIVATE BIGTORCH_WITH_CUDA)
    target_link_libraries(bigtorch PRIVATE CUDA::cudart)
  else()
    message(STATUS "bigtorch: no CUDA toolkit, so host memory is not pinned and GPU offload is slower")
  endif()
endif()
message(STATUS "bigtorch: LibTorch ${BIGTORCH_TORCH_VERSION} in ${BIGTORCH_TORCH_LIBRARY_DIR}")
