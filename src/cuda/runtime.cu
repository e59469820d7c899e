#include "cuda/runtime.cuh"

#include <map>
#include <mutex>

#include "gpu/queue.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kOldestMajor = 8;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// The first call may come while a stream is captured, which would forbid these allocations.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

Card set_up(int device) {
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
      major < kOldestMajor) {
    fail<NotImplementedError>("cuda", "the compute capability must be 8.0 or later, got ", major);
  }
  const RelaxedCapture relaxed;
  Card made{attribute(cudaDevAttrMultiProcessorCount, device),
            attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  check(cudaMemPoolCreate(&made.pool, &properties));
  // Up to this much scratch memory is kept from call to call.
  std::uint64_t kept = std::uint64_t{256} << 20;
  check(cudaMemPoolSetAttribute(made.pool, cudaMemPoolAttrReleaseThreshold, &kept));
  void* fault = nullptr;
  check(cudaHostAlloc(&fault, sizeof(gpu::Fault), cudaHostAllocMapped | cudaHostAllocPortable));
  made.fault = new (fault) gpu::Fault{};
  return made;
}

class CudaRuntime final : public Runtime {
 public:
  CudaRuntime() {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    absence_ = status == cudaErrorInsufficientDriver
                   ? "the NVIDIA driver is missing, or older than this build's CUDA"
                   : cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status);
    for (int device = 0; status == cudaSuccess && device < count; ++device) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, device));
      models_.emplace_back(properties.name);
    }
  }

  const std::vector<std::string>& models() override { return models_; }
  std::string absence() override { return absence_; }

  void* allocate(int device, int64_t bytes) override {
    const CurrentDevice current(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return memory;
  }

  void release(int /*device*/, void* memory) noexcept override { cudaFree(memory); }

  void upload(int device, const void* host, void* to, int64_t bytes, Context& context) override {
    transfer(device, host, to, bytes, context);
  }

  void download(int device, const void* from, void* host, int64_t bytes,
                Context& context) override {
    transfer(device, from, host, bytes, context);
  }

  void synchronize(int device, Context& context) override {
    const CurrentDevice current(device);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream())));
    gpu::raise_fault(*card(device).fault);
  }

 private:
  static void transfer(int device, const void* from, void* to, int64_t bytes, Context& context) {
    const CurrentDevice current(device);
    auto* stream = static_cast<cudaStream_t>(context.stream());
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
  }

  std::vector<std::string> models_;
  std::string absence_;
};

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that other code does not take it for its own.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  fail<Error>("cuda", cudaGetErrorString(status));
}

CurrentDevice::CurrentDevice(int device) : own_(device) {
  check(cudaGetDevice(&previous_));
  if (previous_ != own_) check(cudaSetDevice(own_));
}

CurrentDevice::~CurrentDevice() {
  if (previous_ != own_) cudaSetDevice(previous_);
}

const Card& card(int device) {
  static std::mutex mutex;
  static auto& cards = *new std::map<int, Card>;  // Never freed: the driver may be gone by then.
  const std::scoped_lock lock(mutex);
  const auto found = cards.find(device);
  return found != cards.end() ? found->second : cards.emplace(device, set_up(device)).first->second;
}

Runtime& runtime() {
  static Runtime& instance = *new CudaRuntime;
  return instance;
}

}  // namespace tilewright::cuda
