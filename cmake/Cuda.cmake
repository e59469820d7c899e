# Builds the CUDA back end into `tilewright` if nvcc is on the path.
set(TILEWRIGHT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)

if(TILEWRIGHT_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc NO_CMAKE_SYSTEM_PATH)
endif()
if(NOT TILEWRIGHT_CUDA OR (TILEWRIGHT_CUDA STREQUAL "AUTO" AND NOT CMAKE_CUDA_COMPILER))
  message(STATUS "The CUDA back end is left out: it is turned off, or nvcc was not found")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # One PTX serves both, which halves the build. Later cards compile it when they load it.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(cuda_code --gpu-architecture=compute_80 --gpu-code=sm_80,sm_90,compute_80)
endif()
if(CCACHE AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.4 REQUIRED)
set(TILEWRIGHT_HAS_CUDA ON)

add_library(tilewright_cuda OBJECT ${cuda_sources})
group_by_folder(tilewright_cuda)
set_target_properties(tilewright_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON
  CUDA_VISIBILITY_PRESET hidden)
target_include_directories(tilewright_cuda PRIVATE include src)
# Contraction would round an expression differently from the CPU; kernels ask for it by fmaf.
target_compile_options(tilewright_cuda PRIVATE --expt-relaxed-constexpr --fmad=false ${cuda_code})
target_sources(tilewright PRIVATE $<TARGET_OBJECTS:tilewright_cuda>)
# The static runtime opens the driver when it is first used, so none is needed to load the library.
target_link_libraries(tilewright PRIVATE CUDA::cudart_static)
set_property(SOURCE src/ops/system.cpp APPEND PROPERTY COMPILE_DEFINITIONS TW_WITH_CUDA)
