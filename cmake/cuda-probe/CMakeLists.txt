# A project of its own, because CMake cannot carry on after it has failed to enable a language.
cmake_minimum_required(VERSION 3.25.2)
project(cuda_probe LANGUAGES CXX)
include(../CudaToolchain.cmake)
add_library(probe MODULE probe.cu)
tilewright_configure_cuda(probe)
target_link_libraries(probe PRIVATE CUDA::cudart_static)
