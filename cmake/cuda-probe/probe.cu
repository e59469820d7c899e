// A mismatch of nvcc and the host compiler shows in the standard headers.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <span>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error every CUDA architecture must be 80 or later
#endif

__global__ void kernel(unsigned* bits) { *bits = std::bit_cast<unsigned>(expf(1)); }

void launch(std::span<unsigned> bits) { kernel<<<1, 1>>>(bits.data()); }
