// As much of CUDA's runtime and built-ins as the back end uses, for the emulated cards.
#pragma once

#include <math.h>  // NOLINT: unlike <cmath>, it has the overloads at global scope, as CUDA does.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "scheduler.hpp"
#include "streams.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() {
  emulator::sync_warp(nullptr, [](const emulator::Lanes&) {});
}
inline void __threadfence_system() {}
inline void* __cvta_global_to_generic(std::size_t address) { return std::bit_cast<void*>(address); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned>(std::uint64_t{a} * b >> 32);
}
inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }
template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicMin(T* address, T value) {
  return std::exchange(*address, std::min(*address, value));
}
template <class T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, std::max(*address, value));
}

template <class T>
T __shfl_sync(unsigned /*all lanes*/, T value, int source) {
  struct Lane {
    T given, taken;
    int source;
  } own{value, {}, source};
  emulator::sync_warp(&own, [](const emulator::Lanes& lanes) {
    for (void* each : lanes) {
      auto* lane = static_cast<Lane*>(each);
      lane->taken = static_cast<Lane*>(lanes[lane->source])->given;
    }
  });
  return own.taken;
}

template <class T>
T __shfl_xor_sync(unsigned all_lanes, T value, int distance) {
  return __shfl_sync(all_lanes, value, static_cast<int>(threadIdx.x % emulator::kWarp) ^ distance);
}

inline int __any_sync(unsigned /*all lanes*/, bool flag) {
  emulator::sync_warp(&flag, [](const emulator::Lanes& lanes) {
    const bool any =
        std::ranges::any_of(lanes, [](void* lane) { return *static_cast<bool*>(lane); });
    for (void* lane : lanes) *static_cast<bool*>(lane) = any;
  });
  return flag ? 1 : 0;
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorLaunchFailure
};
// These have the values of a small card.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 6,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 99 << 10
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum : unsigned {
  cudaMemAllocationTypePinned,
  cudaMemLocationTypeDevice,
  cudaMemPoolAttrReleaseThreshold,
  cudaHostAllocMapped,
  cudaHostAllocPortable,
  cudaMemcpyDefault,
  cudaEventDisableTiming,
  cudaFuncAttributeMaxDynamicSharedMemorySize
};

using cudaStream_t = struct Stream*;
using cudaEvent_t = emulator::Mark*;
using cudaMemPool_t = struct Pool*;

struct cudaDeviceProp {
  const char* name;
  int major, minor;
};
struct cudaMemPoolProps {
  unsigned allocType;
  struct {
    unsigned type;
    int id;
  } location;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// What the tests can see of the calls.
struct Log {
  std::string error;
  std::string fault;                // Of a kernel, until a wait reports it.
  cudaStream_t captured = nullptr;  // A test may say that this goes into a graph.
  std::set<cudaStream_t> streams;
  int waits = 0;  // Calls that would wait for the device, or that a graph could not capture.
  int scratch_in_use = 0;
  std::map<const void*, std::size_t> shared_limits;
};
inline Log log;  // NOLINT(bugprone-throwing-static-initialization)

inline cudaError_t allocate(void** memory, std::size_t bytes) {
  constexpr std::size_t kMemory = std::size_t{8} << 30;
  if (bytes > kMemory || posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xff, bytes);
  return cudaSuccess;
}

template <class T, class Value>
cudaError_t answer(T* to, Value value) {
  *to = value;
  return cudaSuccess;
}

inline cudaError_t failure(std::string error) {
  log.error = std::move(error);
  return cudaErrorLaunchFailure;
}

inline cudaError_t end_wait() {
  ++log.waits;
  return log.fault.empty() ? cudaSuccess : failure(std::exchange(log.fault, ""));
}

inline bool is_captured(const void* stream) { return stream != nullptr && stream == log.captured; }

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t /*status*/) {
  return emulator::log.error.c_str();
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) {
  return emulator::answer(count, std::ssize(emulator::cards));
}
inline cudaError_t cudaGetDevice(int* device) {
  return emulator::answer(device, emulator::context == nullptr ? 0 : emulator::current_card());
}
inline cudaError_t cudaSetDevice(int device) {
  emulator::use_card(device);
  return cudaSuccess;
}
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const int capability = emulator::cards.at(device);
  return emulator::answer(properties,
                          cudaDeviceProp{"an emulated GPU", capability / 10, capability % 10});
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*device*/) {
  return emulator::answer(value, which);
}
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return emulator::answer(status, emulator::is_captured(stream) ? cudaStreamCaptureStatusActive
                                                                : cudaStreamCaptureStatusNone);
}
inline cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  return emulator::answer(pool, nullptr);
}
inline cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, unsigned /*which*/,
                                           void* /*value*/) {
  return cudaSuccess;
}
inline cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return emulator::allocate(memory, bytes);
}

inline cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  ++emulator::log.waits;
  emulator::current_card();
  return emulator::allocate(memory, bytes);
}

// CUDA says that it may wait, so here it does not.
inline cudaError_t cudaFree(void* memory) {
  ++emulator::log.waits;
  emulator::current_card();
  std::free(memory);
  return cudaSuccess;
}

inline cudaError_t cudaMallocFromPoolAsync(void** memory, std::size_t bytes, cudaMemPool_t /*pool*/,
                                           cudaStream_t stream) {
  emulator::log.streams.insert(stream);
  ++emulator::log.scratch_in_use;
  return emulator::allocate(memory, bytes);
}

inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  emulator::log.streams.insert(stream);
  --emulator::log.scratch_in_use;
  emulator::enqueue(stream, [memory] { std::free(memory); });
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, unsigned /*kind*/,
                                   cudaStream_t stream) {
  ++emulator::log.waits;
  emulator::enqueue(stream, [=] {
    emulator::turn_round();  // The wait that follows turns it back.
    std::memcpy(to, from, bytes);
  });
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  emulator::run_until(emulator::end_of(stream));
  emulator::turn_round();
  return emulator::end_wait();
}

inline cudaError_t cudaDeviceSynchronize() {
  emulator::run_all_streams();
  return emulator::end_wait();
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return emulator::answer(event, new emulator::Mark{});
}

inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return emulator::answer(event, emulator::end_of(stream));
}

inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (emulator::is_captured(stream) != emulator::is_captured(event->stream))
    return emulator::failure("a dependency crosses the edge of a capture");
  emulator::enqueue(stream, [mark = *event] { emulator::run_until(mark); });
  return cudaSuccess;
}

inline cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

template <class Job>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Job), unsigned /*which*/, int bytes) {
  return emulator::answer(&emulator::log.shared_limits[reinterpret_cast<void*>(kernel)], bytes);
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job),
                               const Job& job) {
  emulator::Log& log = emulator::log;
  log.streams.insert(config->stream);
  const std::size_t limit =
      std::max<std::size_t>(log.shared_limits[reinterpret_cast<void*>(kernel)], 48 << 10);
  if (config->dynamicSmemBytes > limit) return emulator::failure("too much shared memory");
  emulator::enqueue(config->stream, [grid = *config, kernel, job] {
    if (!emulator::log.fault.empty()) return;
    emulator::log.fault = emulator::run_grid(grid.gridDim.x, grid.blockDim.x, grid.dynamicSmemBytes,
                                             [&] { kernel(job); });
  });
  return cudaSuccess;
}
