file(GLOB_RECURSE headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/*.h")
add_library(bigtorch SHARED)
add_library(bigtorch::bigtorch ALIAS bigtorch)
target_sources(bigtorch PUBLIC FILE_SET HEADERS BASE_DIRS "${PROJECT_SOURCE_DIR}/include" FILES ${headers})
target_include_directories(bigtorch PRIVATE .)
target_compile_features(bigtorch PUBLIC cxx_std_20)
target_link_libraries(
  bigtorch
  PUBLIC bigtorch::torch
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})

add_source_group(bigtorch runtime adapter init load memory ops plan ranks weight)
add_source_group(bigtorch files io formats formats/composite formats/distributed formats/folders
                 formats/gguf formats/json formats/pytorch)
add_source_group(bigtorch core core)
add_source_group(bigtorch exported exported)

# The kernels include no LibTorch header, so each is compiled alone. Highway needs optimising even in
# a debug build, where the tests would otherwise take minutes.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
target_sources(bigtorch PRIVATE ${kernels})
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O3)

# Hidden visibility does not reach the standard library's templates, so a script hides those.
target_link_options(bigtorch PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  bigtorch
  PROPERTIES UNITY_BUILD ON
             UNITY_BUILD_MODE GROUP
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# A toolkit may lack nvcc, or have one that rejects the host's compiler. Packed weights are then
# decoded by the CPU. This is a macro since enable_language cannot be called in a function.
macro(add_cuda_kernels)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Other GPUs compile the portable code when they first run it.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
  endif()
  if(NOT DEFINED ENV{CUDACXX} AND CUDAToolkit_NVCC_EXECUTABLE)
    set(ENV{CUDACXX} "${CUDAToolkit_NVCC_EXECUTABLE}")
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    target_sources(bigtorch PRIVATE kernels/cuda.cu)
    set_target_properties(
      bigtorch
      PROPERTIES CUDA_STANDARD 17
                 CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
                 CUDA_RUNTIME_LIBRARY Shared
                 CUDA_VISIBILITY_PRESET hidden)
    target_compile_definitions(bigtorch PRIVATE BIGTORCH_WITH_CUDA_KERNELS)
  else()
    message(STATUS "bigtorch: no working nvcc, so quantised weights are slow on a GPU")
  endif()
endmacro()

if(BIGTORCH_TORCH_HAS_CUDA)
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    target_compile_definitions(bigtorch PRIVATE BIGTORCH_WITH_CUDA)
    target_link_libraries(bigtorch PRIVATE CUDA::cudart "${BIGTORCH_TORCH_LIBRARY_DIR}/libc10_cuda.so")
    add_cuda_kernels()
  else()
    message(STATUS "bigtorch: no CUDA toolkit, so host memory is not pinned and GPU offload is slower")
  endif()
endif()
message(STATUS "bigtorch: LibTorch ${BIGTORCH_TORCH_VERSION} in ${BIGTORCH_TORCH_LIBRARY_DIR}")
