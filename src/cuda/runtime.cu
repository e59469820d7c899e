#include "cuda/runtime.cuh"

#include <map>
#include <mutex>

#include "cuda/driver.cuh"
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
      obstacles_.push_back(properties.major >= kOldestMajor
                               ? ""
                               : concat(models_.back(), " has compute capability ",
                                        properties.major, ".", properties.minor,
                                        ", and 8.0 is needed"));
    }
  }

  const std::vector<std::string>& models() override { return models_; }
  std::string absence() override { return absence_; }
  std::string obstacle(int device) override { return obstacles_[device]; }

  void* allocate(int device, int64_t bytes) override {
    const CurrentDevice current(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return memory;
  }

  void release(int device, void* memory) noexcept override {
    try {
      const CurrentDevice current(device);
      // Any stream may still use it, and cudaFree does not promise to wait.
      check(cudaDeviceSynchronize());
      check(cudaFree(memory));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The device is lost, or the process is ending or was forked. Its memory is gone too.
    }
  }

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

  void order_streams(int device, void* earlier, void* later) override {
    const CurrentDevice current(device);
    auto* first = static_cast<cudaStream_t>(earlier);
    auto* second = static_cast<cudaStream_t>(later);
    // A graph cannot depend on work outside it. Whoever launches it orders it.
    const auto is_in_graph = [](cudaStream_t stream) {
      return stream != nullptr && is_captured(stream);
    };
    if (is_in_graph(first) || is_in_graph(second)) return;
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    cudaError_t status = cudaEventRecord(event, first);
    if (status == cudaSuccess) status = cudaStreamWaitEvent(second, event, 0);
    cudaEventDestroy(event);  // The driver keeps it for as long as the streams need it.
    check(status);
  }

 private:
  static void transfer(int device, const void* from, void* to, int64_t bytes, Context& context) {
    const CurrentDevice current(device);
    auto* stream = static_cast<cudaStream_t>(context.stream());
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
  }

  std::vector<std::string> models_;
  std::vector<std::string> obstacles_;
  std::string absence_;
};

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that other code does not take it for its own.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  fail<Error>("cuda", cudaGetErrorString(status));
}

bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

CurrentDevice::CurrentDevice(int device) : previous_(current_context()) {
  int current = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&current));
  if (current != device) check(cudaSetDevice(device));
}

CurrentDevice::~CurrentDevice() {
  if (current_context() != previous_) set_current_context(previous_);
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
