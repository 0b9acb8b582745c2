# Defines bigtorch::torch, BIGTORCH_TORCH_VERSION, BIGTORCH_TORCH_LIBRARY_DIR and
# BIGTORCH_TORCH_HAS_CUDA. The build and the installed package both include this file.
#
# Torch's own package config is not used: in a CUDA build it demands a toolkit and enables the CUDA
# language, even on a machine that will only run the CPU, and it changes global flags. A project that
# calls find_package(Torch) itself gets the same LibTorch here, through Torch_DIR.

if(Torch_DIR)
  get_filename_component(_bigtorch_hint "${Torch_DIR}/../../.." ABSOLUTE)
endif()
find_library(
  BIGTORCH_TORCH_CPU_LIBRARY torch_cpu
  HINTS ${_bigtorch_hint} ${Torch_ROOT} ENV Torch_ROOT
  PATH_SUFFIXES lib ../../lib)
# The LibTorch that an installed bigtorch was built against comes last.
find_library(BIGTORCH_TORCH_CPU_LIBRARY torch_cpu PATHS ${BIGTORCH_BUILT_TORCH_LIBRARY_DIR})
if(NOT BIGTORCH_TORCH_CPU_LIBRARY)
  message(FATAL_ERROR "bigtorch needs LibTorch: add its folder to CMAKE_PREFIX_PATH.")
endif()
get_filename_component(BIGTORCH_TORCH_LIBRARY_DIR "${BIGTORCH_TORCH_CPU_LIBRARY}" DIRECTORY)
get_filename_component(BIGTORCH_TORCH_LIBRARY_DIR "${BIGTORCH_TORCH_LIBRARY_DIR}" ABSOLUTE)
get_filename_component(_bigtorch_root "${BIGTORCH_TORCH_LIBRARY_DIR}" DIRECTORY)

file(STRINGS "${_bigtorch_root}/include/torch/headeronly/version.h" _bigtorch_version
     REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" _bigtorch_version "${_bigtorch_version}")
list(JOIN _bigtorch_version "." BIGTORCH_TORCH_VERSION)
if(BIGTORCH_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "bigtorch needs LibTorch 2.11 or later; ${_bigtorch_root} is older.")
endif()

set(BIGTORCH_TORCH_HAS_CUDA OFF)
if(EXISTS "${BIGTORCH_TORCH_LIBRARY_DIR}/libtorch_cuda.so")
  set(BIGTORCH_TORCH_HAS_CUDA ON)
endif()

if(NOT TARGET bigtorch::torch)
  add_library(bigtorch::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(bigtorch::torch INTERFACE "${_bigtorch_root}/include"
                                                       "${_bigtorch_root}/include/torch/csrc/api/include")
  # A conda LibTorch needs the C++ runtime that lies beside it.
  target_link_directories(bigtorch::torch INTERFACE "${BIGTORCH_TORCH_LIBRARY_DIR}")
  # libtorch.so is there to load the back ends, CUDA's among them. The C++ runtime goes before it,
  # since PyPI's 2.11 exports a std::filesystem::remove_all of its own that crashes.
  target_link_libraries(
    bigtorch::torch
    INTERFACE "-Wl,--push-state,--no-as-needed,-lstdc++,${BIGTORCH_TORCH_LIBRARY_DIR}/libtorch.so,--pop-state"
              "${BIGTORCH_TORCH_LIBRARY_DIR}/libtorch_cpu.so" "${BIGTORCH_TORCH_LIBRARY_DIR}/libc10.so")
endif()
