#include "conformance/guarded_tensor.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <set>
#include <utility>

#include "ops/runtime.hpp"
#include "tilewright/memory.hpp"

namespace tilewright::conformance {
namespace {

Dims strides_for(const Dims& sizes, Layout layout, Random& random) {
  const auto has = [&](Layout kind) { return layout == kind || layout == Layout::mixed; };
  Dims order;
  for (int axis = 0; axis < sizes.size(); ++axis) {
    order.push_back(axis);
    if (has(Layout::permuted))
      std::swap(order[axis], order[static_cast<int>(random.between(0, axis))]);
  }
  Dims strides = sizes;
  int64_t stride = has(Layout::stepped) ? random.between(2, 3) : 1;
  for (int at = sizes.size() - 1; at >= 0; --at) {
    const auto axis = static_cast<int>(order[at]);
    strides[axis] = has(Layout::reversed) && random.chance(0.5) ? -stride : stride;
    stride = stride * std::max<int64_t>(sizes[axis], 1) +
             (has(Layout::padded) ? random.between(1, 3) : 0);
  }
  return strides;
}

}  // namespace

Layout random_layout(Random& random) {
  return random.chance(0.4) ? Layout::contiguous : static_cast<Layout>(random.between(1, 5));
}

struct GuardedTensor::Memory {
  explicit Memory(int64_t least)
      : bytes(round_up(least, page)),
        mapping(mmap(nullptr, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping == MAP_FAILED || mprotect(usable(), bytes, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    std::fill_n(usable(), bytes, std::byte{0xff});
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    munmap(mapping, bytes + 2 * page);
    on_gpus.erase(this);
    reference::host_copies.erase(storage);
  }

  std::byte* usable() const { return static_cast<std::byte*>(mapping) + page; }

  inline static thread_local std::set<const Memory*> on_gpus;
  int64_t page = sysconf(_SC_PAGESIZE);
  int64_t bytes;
  void* mapping;
  std::optional<Tensor> twin;
  void* storage = nullptr;  // Within the twin.
};

GuardedTensor::GuardedTensor(DType dtype, const Dims& sizes, Layout layout, Random& random,
                             Device device)
    : view_{nullptr, 0, dtype, device, sizes, strides_for(sizes, layout, random)} {
  const Range extent = element_count(sizes) > 0 ? extent_of(view_) : Range{0, 0};
  const int64_t bytes = extent.size() * size_of(dtype);
  memory_ = std::make_shared<Memory>(bytes + 1);
  usable_ = memory_->usable();
  usable_bytes_ = memory_->bytes;
  // An empty tensor at the end of a GPU's memory could have the address of the next.
  const int64_t start = random.chance(0.75) && bytes > 0 ? usable_bytes_ - bytes : 0;
  view_.storage = usable_ + start;
  view_.offset = -extent.begin;
  if (device == Device{}) return;
  memory_->storage = data_of(memory_->twin.emplace(DType::u8, Dims{usable_bytes_}, device)) + start;
  reference::host_copies[memory_->storage] = std::exchange(view_.storage, memory_->storage);
  Memory::on_gpus.insert(memory_.get());
}

void GuardedTensor::upload_all(Context& context) {
  for (const Memory* memory : Memory::on_gpus) {
    const TensorView& twin = *memory->twin;
    runtime_for("check", twin.device)
        .upload(twin.device.index, memory->usable(), twin.storage, memory->bytes, context);
  }
}

void GuardedTensor::download(Context& context) const {
  if (!memory_->twin) return;
  const TensorView& twin = *memory_->twin;
  runtime_for("check", twin.device)
      .download(twin.device.index, twin.storage, usable_, usable_bytes_, context);
}

const GuardedTensor& GuardedTensor::fill(const std::function<Number(const Dims&)>& value_at) const {
  reference::for_each_element(view_.sizes,
                              [&](const Dims& at) { reference::put(view_, at, value_at(at)); });
  return *this;
}

std::vector<std::byte> GuardedTensor::snapshot() const {
  return {usable_, usable_ + usable_bytes_};
}

void GuardedTensor::restore(const std::vector<std::byte>& snapshot) const {
  std::ranges::copy(snapshot, usable_);
}

bool GuardedTensor::is_intact_outside(const TensorView& written,
                                      std::vector<std::byte> before) const {
  reference::for_each_element(written.sizes, [&](const Dims& at) {
    const std::byte* element = reference::locate(written, at);
    std::copy_n(element, size_of(written.dtype), before.data() + (element - usable_));
  });
  return std::memcmp(before.data(), usable_, before.size()) == 0;
}

}  // namespace tilewright::conformance
