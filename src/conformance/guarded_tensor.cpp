#include "conformance/guarded_tensor.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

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

GuardedTensor::GuardedTensor(DType dtype, const Dims& sizes, Layout layout, Random& random)
    : view_{nullptr, 0, dtype, Device{}, sizes, strides_for(sizes, layout, random)} {
  const Range extent = element_count(sizes) > 0 ? extent_of(view_) : Range{0, 0};
  const int64_t bytes = extent.size() * size_of(dtype);
  const int64_t page = sysconf(_SC_PAGESIZE);
  usable_bytes_ = round_up(bytes + 1, page);
  const int64_t total = usable_bytes_ + 2 * page;
  void* mapping = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(static_cast<std::byte*>(mapping),
                 [total](std::byte* start) { munmap(start, total); });
  usable_ = mapping_.get() + page;
  if (mprotect(usable_, usable_bytes_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  std::fill_n(usable_, usable_bytes_, std::byte{0xff});
  view_.storage = random.chance(0.75) ? usable_ + usable_bytes_ - bytes : usable_;
  view_.offset = -extent.begin;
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
