#include "call.hpp"

#include <atomic>

#include "core/workspace.hpp"
#include "layout.hpp"
#include "ops/runtime.hpp"
#include "program.hpp"
#include "result_pool.hpp"

namespace tilewright::python {
namespace {

// PyTorch's pool where there is one and it is large enough, and otherwise Tilewright's own.
class HostExecutor final : public Executor {
 public:
  int concurrency() const override {
    const int chosen = limit;
    return chosen > 0 ? chosen : inherited_concurrency();
  }

  void parallel_for(int count, Task task, void* data) override {
    pool_for(count).parallel_for(count, task, data);
  }

  std::atomic<int> limit = 0;

 private:
  // A forked child cannot use PyTorch's pool, but it keeps to PyTorch's number of threads.
  static int inherited_concurrency() {
    const int host = torch::thread_count();
    return host > 0 ? host : default_executor().concurrency();
  }

  static Executor& pool_for(int threads) {
    Executor* host = torch::executor();
    return host != nullptr && host->concurrency() >= threads ? *host : default_executor();
  }
};

HostExecutor host_executor;

}  // namespace

Context& context() {
  thread_local Context own(host_executor);
  return own;
}

void limit_threads(int count) {
  set_num_threads(count);
  host_executor.limit = count;
}

nb::object Call::allocate_on_host(TensorView& layout, bool is_torch) {
  TensorView view = layout;
  // NumPy lends the memory for other libraries too, and has no bfloat16 of its own.
  if (importer_.is_valid() && view.dtype == DType::bf16) view.dtype = DType::i16;
  const int64_t bytes = element_count(view.sizes) * size_of(view.dtype);
  nb::object owner;
  if (bytes >= kSmallestPooledResult && caller_ == Caller::user && !keeps_results_) {
    owner = take_result_memory(bytes, view.storage);
  }
  const auto create = [&] { return (is_torch ? torch::create : numpy::create)(view, owner); };
  nb::object fresh;
  try {
    fresh = create();
  } catch (const std::bad_alloc&) {
    empty_result_pool();
    fresh = create();
  }
  layout.storage =
      is_torch ? torch::data_of(fresh) : numpy::view({op_, "the result"}, fresh).storage;
  advise_huge_pages(layout.storage, owner.is_valid() ? 0 : bytes);
  return fresh;
}

nb::object Call::allocate(TensorView& layout) {
  if (is_quantized(layout.dtype)) {
    // The object is the bytes alone.
    TensorView bytes = quantized::as_bytes(layout);
    nb::object fresh = allocate(bytes);
    layout.storage = bytes.storage;
    return fresh;
  }
  const bool is_torch = first_.is_valid() && torch::is_tensor(first_);
  const bool is_owned = first_.is_valid() && !is_torch && owned::is_tensor(first_);
  if (first_.is_valid() && !is_torch && !is_owned && !numpy::is_array(first_)) {
    if (nb::object importer = dlpack::importer_for(first_); !importer.is_none())
      importer_ = importer;
  }
  if (is_owned || (!is_torch && layout.device != Device{})) {
    nb::object fresh = owned::create(layout);
    layout.storage = nb::cast<owned::Tensor&>(fresh).view.storage;
    return fresh;
  }
  if (layout.device == Device{}) return allocate_on_host(layout, is_torch);
  nb::object fresh = torch::create(layout, {});
  layout.storage = torch::data_of(fresh);
  return fresh;
}

// All work on a DeviceTensor is ordered through the default stream, which PyTorch's other streams
// do not wait for. So is a DLPack producer's, which may also reuse the memory once the call
// returns.
void Call::between_streams(Context& own, const std::function<void(Context&)>& work) const {
  const auto pass = [&](void* from, void* to) {
    if (owned_device_ != Device{} && from != to)
      runtime_for(op_, owned_device_).order_streams(owned_device_.index, from, to);
    own.set_stream(from);
    synchronize(foreign_device_, own);
  };
  pass(nullptr, stream_);
  own.set_stream(stream_);
  try {
    work(own);
  } catch (...) {
    pass(stream_, nullptr);  // Some of the work may be under way.
    throw;
  }
  pass(stream_, nullptr);
}

nb::object Call::hand_over(const Result& result, nb::object object) const {
  const bool has_blocks = is_quantized(result.view.dtype);
  if (result.is_fresh && importer_.is_valid()) {
    const bool is_ready = has_blocks || device_ != Device{};
    return importer_(is_ready ? object : dlpack::export_view(result.view, object));
  }
  if (!result.is_fresh && caller_ == Caller::user) {
    const nb::object written = has_blocks ? quantized::bytes_of(object) : object;
    if (torch::is_tensor(written)) torch::mark_written(written);
  }
  return object;
}

nb::object Call::refuse(const Refusal& refusal) const {
  if (caller_ == Caller::drop_in) return nb::cast(refusal);
  set_error(refusal);
  throw nb::python_error();
}

std::optional<Refusal> Call::try_run(Plan& plan) const {
  std::optional<Refusal> refusal;
  try {
    // Handing the GIL over takes as long as a call on so few elements does.
    constexpr int64_t kFewElements = 1024;
    if (device_ == Device{} && plan.elements() <= kFewElements) return plan.try_run(context());
    on_context([&](Context& on) { refusal = plan.try_run(on); });
  } catch (const Error& error) {
    if (typeid(error) == typeid(Error)) throw;
    if (device_ == Device{}) return Refusal::of(error);
    // A GPU reports the fault of an earlier op, which says nothing against this one.
    set_error(Refusal::of(error));
    throw nb::python_error();
  }
  return refusal;
}

nb::object Call::finish(Plan& plan, bool as_tuple) {
  if (plan.refusal()) return refuse(*plan.refusal());
  const std::span<const Result> results = plan.results();
  std::size_t next_target = 0;
  const auto provide = [&](const Result& result) -> nb::object {
    if (!result.is_fresh) return nb::borrow(targets_[next_target++]);
    if (is_dry_) return layout_of(result);
    TensorView layout = result.view;
    layout.storage = nullptr;
    nb::object fresh = allocate(layout);
    plan.place(result.number, layout.storage);
    return fresh;
  };
  const bool is_lone = results.size() == 1 && !as_tuple;
  nb::object lone = is_lone ? provide(results[0]) : nb::object();
  std::vector<nb::object> several(is_lone ? 0 : results.size());
  for (std::size_t i = 0; i < several.size(); ++i) several[i] = provide(results[i]);
  if (!is_dry_) {
    if (const auto refusal = try_run(plan)) return refuse(*refusal);
    if (is_keeping_plans()) keep_plan(std::move(plan));  // `results` stays valid.
  }
  if (is_lone) return hand_over(results[0], std::move(lone));
  nb::list handed;
  for (const Result& result : results) handed.append(hand_over(result, several[result.number]));
  return nb::tuple(handed);
}

}  // namespace tilewright::python
