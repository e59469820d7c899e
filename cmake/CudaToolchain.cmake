# How CUDA code is compiled, both in the library and in the trial that comes before it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # One PTX serves both, which halves the build. Later cards compile it when they load it.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(cuda_code --gpu-architecture=compute_80 --gpu-code=sm_80,sm_90,compute_80)
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

function(tilewright_configure_cuda target)
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON
    CUDA_VISIBILITY_PRESET hidden)
  # Contraction would round an expression differently from the CPU; kernels ask for it by fmaf.
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr --fmad=false ${cuda_code})
endfunction()
