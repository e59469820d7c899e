#include "torch_abi.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "tilewright/context.hpp"

namespace tilewright::python::torch {
namespace {

// Runs on PyTorch's pool through its stable C interface. Two spinning pools would ruin each other.
class TorchExecutor final : public Executor {
 public:
  // False for releases before 2.10.
  bool bind() { return find("torch_parallel_for", run_) && find("torch_get_num_threads", count_); }

  int concurrency() const override {
    std::uint32_t count = 1;
    count_(&count);
    return static_cast<int>(count);
  }

  void parallel_for(int count, Task task, void* data) override {
    std::pair job(task, data);
    const auto run_range = [](std::int64_t begin, std::int64_t end, void* shared) {
      const auto [each, with] = *static_cast<decltype(job)*>(shared);
      for (; begin < end; ++begin) each(with, static_cast<int>(begin));
    };
    if (run_(0, count, 1, run_range, &job) != 0) throw Error("PyTorch's thread pool failed");
  }

 private:
  using Run = int (*)(std::int64_t, std::int64_t, std::int64_t,
                      void (*)(std::int64_t, std::int64_t, void*), void*);
  using Count = int (*)(std::uint32_t*);
  Run run_ = nullptr;
  Count count_ = nullptr;
};

class TorchAllocator {
 public:
  bool bind() {
    const auto read_code = [&](const std::string& name, std::int32_t& code) {
      std::int32_t (*getter)() = nullptr;
      if (find(name, getter)) code = getter();
      return getter != nullptr;
    };
    const auto read_dtype = [&](DType dtype) {
      return read_code(concat("aoti_torch_dtype_", dtype), dtypes_[static_cast<int>(dtype)]);
    };
    return std::ranges::all_of(kDTypes, read_dtype) &&
           read_code("aoti_torch_device_type_cpu", cpu_) &&
           find("aoti_torch_empty_strided", empty_) && find("torch_tensor_to_pyobject", wrap_) &&
           find("aoti_torch_delete_tensor_object", release_);
  }

  nb::object allocate(const TensorView& layout) const {
    void* tensor = nullptr;
    if (empty_(layout.rank(), layout.sizes.begin(), layout.strides.begin(),
               dtypes_[static_cast<int>(layout.dtype)], cpu_, -1, &tensor) != 0) {
      return {};
    }
    void* object = nullptr;
    wrap_(tensor, nullptr, &object);
    release_(tensor);
    return nb::steal(static_cast<PyObject*>(object));
  }

 private:
  std::array<std::int32_t, kDTypes.size()> dtypes_{};
  std::int32_t cpu_ = 0;
  int (*empty_)(int64_t rank, const int64_t* sizes, const int64_t* strides, std::int32_t dtype,
                std::int32_t device, std::int32_t index, void** tensor) = nullptr;
  int (*wrap_)(void* tensor, void* type, void** object) = nullptr;
  int (*release_)(void* tensor) = nullptr;
};

TorchAllocator allocator;
bool has_allocator = false;
TorchExecutor pool;
std::atomic<bool> has_pool = false;
std::atomic<bool> is_forked_child = false;

// OpenMP's threads do not survive a fork, and using them afterwards hangs.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

void* find_symbol(const std::string& name) {
  static void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : dlsym(library, name.c_str());
}

void bind_stable_interface() {
  has_pool = pool.bind();
  has_allocator = allocator.bind();
}

Executor* executor() { return has_pool && !is_forked_child ? &pool : nullptr; }

int thread_count() { return has_pool ? pool.concurrency() : 0; }

nb::object allocate_directly(const TensorView& layout) {
  return has_allocator ? allocator.allocate(layout) : nb::object();
}

}  // namespace tilewright::python::torch
