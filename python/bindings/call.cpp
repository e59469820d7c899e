#include "call.hpp"

#include <atomic>

#include "core/loop_nest.hpp"
#include "core/workspace.hpp"
#include "ops/arguments.hpp"
#include "result_pool.hpp"

namespace tilewright::python {
namespace {

// PyTorch's pool where there is one and it is large enough, and otherwise Tilewright's own.
class HostExecutor final : public Executor {
 public:
  int concurrency() const override {
    const int chosen = limit;
    return chosen > 0 ? chosen : pool_for(1).concurrency();
  }

  void parallel_for(int count, Task task, void* data) override {
    pool_for(count).parallel_for(count, task, data);
  }

  std::atomic<int> limit = 0;

 private:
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

TensorView Call::view_of(std::string_view name, nb::handle object, bool is_output) {
  if (numpy::is_array(object)) return numpy::view({op_, name}, object);
  const bool is_torch = torch::is_tensor(object);
  if (!is_torch && owned::is_tensor(object)) return nb::cast<owned::Tensor&>(object).view;
  if (!is_torch && quantized::is_quantized(object)) {
    const nb::handle bytes = owners_.emplace_back(quantized::bytes_of(object));
    if (first_.is(object)) first_ = bytes;
    return quantized::view({op_, name}, object, view_of(name, bytes, is_output));
  }
  nb::object owner;
  const TensorView view = is_torch ? torch::view({op_, name}, object, is_output, owner)
                                   : dlpack::view({op_, name}, object, owner);
  if (owner.is_valid()) owners_.push_back(std::move(owner));
  if (is_torch && view.device != Device{}) stream_ = torch::current_stream(view.device);
  if (!is_torch && view.device != Device{}) foreign_device_ = view.device;
  return view;
}

TensorView Call::input(std::string_view name, nb::handle object) {
  if (first_.is_valid()) return view_of(name, object, false);
  first_ = object;
  const TensorView view = view_of(name, object, false);
  device_ = view.device;
  return view;
}

std::optional<TensorView> Call::optional_input(std::string_view name, nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(input(name, object));
}

std::optional<Scalar> to_scalar(std::string_view op, nb::handle object) {
  if (PyBool_Check(object.ptr())) return object.is(Py_True);
  if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow != 0) fail<ValueError>(op, "an integer must fit in int64, got a larger one");
    return value;
  }
  if (PyFloat_CheckExact(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (numpy::is_scalar(object)) return to_scalar(op, object.attr("item")());
  return std::nullopt;
}

Operand Call::operand(std::string_view name, nb::handle object) {
  if (const auto number = to_scalar(op_, object)) return *number;
  return input(name, object);
}

Scalar Call::scalar(std::string_view name, nb::handle object) const {
  const auto number = to_scalar(op_, object);
  if (!number)
    fail<TypeError>(name, " must be a plain number, got ", nb::inst_name(object).c_str());
  return *number;
}

Result Call::target(std::string_view name, nb::handle object) {
  return {view_of(name, object, true), nb::borrow(object), false};
}

Result Call::output(nb::handle out, const Dims& sizes, DType dtype, const Dims* strides) {
  if (!out.is_none()) return target("out", out);
  Arguments(op_).shape("the result", sizes);
  if (is_quantized(dtype)) {
    // The object is the bytes alone.
    Dims bytes = sizes;
    bytes[sizes.size() - 1] *= size_of(dtype);
    Result result = output(out, bytes, DType::u8);
    result.view = {result.view.storage, 0, dtype, device_, sizes, contiguous_strides(sizes)};
    return result;
  }

  const bool is_torch = first_.is_valid() && torch::is_tensor(first_);
  const bool is_owned = first_.is_valid() && !is_torch && owned::is_tensor(first_);
  if (first_.is_valid() && !is_torch && !is_owned && !numpy::is_array(first_)) {
    if (nb::object importer = dlpack::importer_for(first_); !importer.is_none())
      importer_ = importer;
  }
  TensorView view{nullptr, 0,     dtype,
                  device_, sizes, strides != nullptr ? *strides : contiguous_strides(sizes)};
  if (is_owned || (!is_torch && device_ != Device{})) {
    nb::object fresh = owned::create(view);
    return {nb::cast<owned::Tensor&>(fresh).view, std::move(fresh), true};
  }
  if (device_ != Device{}) {
    nb::object fresh = torch::create(view, {});
    view.storage = torch::data_of(fresh);
    return {view, std::move(fresh), true};
  }
  // NumPy lends the memory for other libraries too, and has no bfloat16 of its own.
  if (importer_.is_valid() && dtype == DType::bf16) view.dtype = DType::i16;
  const int64_t bytes = element_count(sizes) * size_of(dtype);
  nb::object owner;
  if (bytes >= kSmallestPooledResult && !torch::BelowAutograd::is_active) {
    owner = take_result_memory(bytes, view.storage);
  }
  nb::object fresh = (is_torch ? torch::create : numpy::create)(view, owner);
  view.storage = is_torch ? torch::data_of(fresh) : numpy::view({op_, "the result"}, fresh).storage;
  view.dtype = dtype;
  advise_huge_pages(view.storage, owner.is_valid() ? 0 : bytes);
  return {view, std::move(fresh), true};
}

Result Call::output_like(nb::handle out, const TensorView& source, DType dtype) {
  const Dims strides = strides_like(source.sizes, std::array{&source});
  return output(out, source.sizes, dtype, &strides);
}

// A DLPack producer orders its work only with the default stream, and may reuse the memory as soon
// as the call returns.
void Call::wait_for_foreign_tensors(Context& own, void* stream) const {
  own.set_stream(stream);
  synchronize(foreign_device_, own);
}

nb::object Call::finish(const Result& result) const {
  if (result.is_fresh && importer_.is_valid()) {
    const bool is_ready = is_quantized(result.view.dtype) || device_ != Device{};
    return importer_(is_ready ? result.object : dlpack::export_view(result.view, result.object));
  }
  if (!result.is_fresh) {
    const bool has_blocks = is_quantized(result.view.dtype);
    const nb::object written = has_blocks ? quantized::bytes_of(result.object) : result.object;
    if (torch::is_tensor(written)) torch::mark_written(written);
  }
  return result.object;
}

}  // namespace tilewright::python
