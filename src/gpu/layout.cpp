#include "gpu/layout.hpp"

#include <bit>
#include <utility>

#include "core/convert.hpp"
#include "tilewright/copy.hpp"

namespace tilewright::gpu {
namespace {

// The largest power of two, up to kWidestAccess, that divides the start of every row.
int64_t row_alignment(const Strided& operand, int rank) {
  Address bits = operand.data | kWidestAccess;
  for (int axis = 1; axis < rank; ++axis) bits |= operand.strides[axis];
  return int64_t{1} << std::countr_zero(bits);
}

}  // namespace

Divisor divisor_of(int64_t size) {
  if (size > INT32_MAX) return {};
  const auto divisor = static_cast<std::uint64_t>(size);
  const auto shift = static_cast<uint32_t>(std::bit_width(divisor - 1));
  return {static_cast<uint32_t>((((std::uint64_t{1} << shift) - divisor) << 32) / divisor + 1),
          shift};
}

Loops::Loops(const Dims& shape, std::span<const TensorView* const> views)
    : nest(shape, views), views_(views) {}

Walk Loops::walk(int64_t step, int axes) const {
  Walk result{};
  result.count = 1;
  result.rank = nest.rank == 2 && nest.sizes[1] == 1 ? 1 : nest.rank;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    const int64_t size = axis < nest.rank ? nest.sizes[axis] : 1;
    result.sizes[axis] = axis < axes ? ceil_div(size, step) : size;
    result.divisors[axis] = divisor_of(result.sizes[axis]);
    result.count *= result.sizes[axis];
  }
  result.is_wide = result.count > INT32_MAX ? 1 : 0;
  return result;
}

Strided Loops::operand(int which, int64_t lanes) const {
  const TensorView& view = *views_[which];
  Strided result{address(view.storage) + nest.starts[which],
                 {},
                 static_cast<int32_t>(view.dtype),
                 Access::scattered};
  std::copy_n(nest.strides[which], nest.rank, result.strides);
  const int64_t size = size_of(view.dtype);
  const int64_t access_size = std::min<int64_t>(lanes * size, kWidestAccess);
  if (result.strides[0] == 0) result.access = Access::repeated;
  if (result.strides[0] == size && row_alignment(result, nest.rank) >= access_size) {
    result.access = Access::aligned;
  }
  return result;
}

int64_t Loops::widen_items(int first, int second, int64_t entry_stride) {
  const int64_t size = size_of(views_[first]->dtype);
  int64_t widest =
      int64_t{1} << std::countr_zero(Address(nest.sizes[0] * size | entry_stride) | kWidestAccess);
  for (int which = 0; which < nest.operands; ++which) {
    const bool is_moved = which == first || which == second;
    if (nest.strides[which][0] != (is_moved ? size : 0)) return size;
    if (is_moved) widest = std::min(widest, row_alignment(operand(which), nest.rank));
  }
  nest.sizes[0] /= widest / size;
  nest.strides[first][0] = nest.strides[second][0] = widest;
  return widest;
}

TensorView scratch_tensor(Queue& queue, DType dtype, const Dims& sizes) {
  const int64_t bytes = std::max<int64_t>(element_count(sizes), 1) * size_of(dtype);
  return {queue.scratch(bytes), 0, dtype, queue.device, sizes, contiguous_strides(sizes)};
}

void copy_within(Queue& queue, const TensorView& from, const TensorView& to) {
  // A forced kernel is meant for the caller's copy, not for its parts.
  std::string& forced = queue.context.state().forced_kernel;
  const auto restore = [&forced](std::string* name) { forced.swap(*name); };
  std::string name = std::exchange(forced, "");
  const std::unique_ptr<std::string, decltype(restore)> scope(&name, restore);
  copy(from, to, queue.context);
}

void fill_with_zeros(Queue& queue, const TensorView& view) {
  const int64_t zero = 0;
  copy_within(queue, {queue.constants(&zero, sizeof(zero)), 0, view.dtype, queue.device, {}, {}},
              view);
}

void raise_fault(volatile Fault& fault) {
  const Fault::Kind kind = fault.kind;
  if (kind == Fault::Kind::none) return;
  const int64_t value = fault.value;
  const int64_t bound = fault.bound;
  fault.kind = Fault::Kind::none;
  constexpr std::string_view kOp = "an earlier op on the GPU";
  if (kind == Fault::Kind::index) {
    fail<IndexError>(kOp, "index ", value, " is out of range for size ", bound);
  }
  if (kind == Fault::Kind::page) {
    fail<IndexError>(kOp, "page_table must be 0 to ", bound - 1, ", got ", value);
  }
  if (kind == Fault::Kind::misfit) refuse_misfit(kOp, value, static_cast<DType>(bound));
  if (kind == Fault::Kind::cut_short) {
    fail<NotImplementedError>(
        kOp,
        "the driver ended a long loop early, so results are wrong; lavapipe needs a newer Mesa");
  }
  if (kind == Fault::Kind::length) {
    fail<ValueError>(kOp, "a sequence's length must count any new keys and be at most ", bound,
                     ", got ", value);
  }
  fail<ValueError>(kOp, "offsets must rise from 0 to ", bound, ", got ", value);
}

}  // namespace tilewright::gpu
