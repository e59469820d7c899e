#include <bit>

#include "ops/elementwise/plans.hpp"

namespace tilewright {

struct KeptPlan::Slot {
  std::vector<std::uint64_t> key;
  Plan plan;
  bool is_lent = false;
};

namespace {

// All that a plan depends on, as words.
class Key {
 public:
  // For at most kMaxFusedTensors inputs, and as many outputs.
  explicit Key(const ElementwiseCall& call) {
    std::uint64_t* next = words_;
    *next++ = call.expression.graph().identity;
    *next++ = call.inputs.size() << 32 | call.outputs.size();
    for (const Operand& input : call.inputs) {
      const auto* view = std::get_if<TensorView>(&input);
      next = view != nullptr ? spell(*view, next) : spell(std::get<Scalar>(input), next);
    }
    for (const Destination& output : call.outputs) {
      const auto* dtype = std::get_if<DType>(&output);
      *next++ = output.index() << 8 | (dtype != nullptr ? static_cast<unsigned>(*dtype) : 0);
      if (const auto* view = std::get_if<TensorView>(&output)) next = spell(*view, next);
    }
    size_ = next - words_;
  }

  std::span<const std::uint64_t> words() const { return {words_, size_}; }

  // Of `bits` bits.
  std::size_t hash(int bits) const {
    constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    std::uint64_t sum = 0;
    for (const std::uint64_t word : words()) sum = std::rotl(sum, 7) + word;
    return (sum ^ sum >> 32) * kGoldenRatio >> (64 - bits);
  }

 private:
  static std::uint64_t* spell(const TensorView& view, std::uint64_t* next) {
    const auto bits = [](auto value) { return std::uint64_t{static_cast<std::uint32_t>(value)}; };
    *next++ = bits(view.device.index) << 32 | bits(view.device.kind) << 24 |
              bits(view.dtype) << 16 | bits(view.rank()) << 12 | bits(view.strides.size()) << 8 |
              bits(view.read_only) << 1;
    *next++ = view.offset;
    for (int axis = 0; axis < view.rank(); ++axis) {
      *next++ = view.sizes[axis];
      *next++ = view.strides[axis];
    }
    return next;
  }

  // The first word is odd, unlike a view's.
  static std::uint64_t* spell(Scalar number, std::uint64_t* next) {
    *next++ = static_cast<unsigned>(number.dtype()) << 2 | (number.exceeds_int64() ? 3U : 1U);
    *next++ =
        is_floating(number.dtype()) ? std::bit_cast<int64_t>(number.real()) : number.integer();
    return next;
  }

  std::size_t size_;
  std::uint64_t words_[2 + 2 * kMaxFusedTensors * (3 + 2 * kMaxRank)];
};

KeptPlan::Slot& slot_for(const Key& key) {
  constexpr int kSlotBits = 6;
  thread_local std::vector<KeptPlan::Slot> slots(1 << kSlotBits);
  return slots[key.hash(kSlotBits)];
}

void place_tensors(Plan& plan, const ElementwiseCall& call) {
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (const auto* view = std::get_if<TensorView>(&call.inputs[i])) {
      plan.place_input(i, view->storage);
    }
  }
  for (int i = 0; i < std::ssize(call.outputs); ++i) {
    const auto* view = std::get_if<TensorView>(&call.outputs[i]);
    plan.place(i, view != nullptr ? view->storage : nullptr);
  }
}

}  // namespace

KeptPlan::KeptPlan(const ElementwiseCall& call, const Context& context) {
  const bool is_keepable = context.forced_kernel().empty() &&
                           std::max(call.inputs.size(), call.outputs.size()) <= kMaxFusedTensors;
  if (is_keepable && borrow(call, context)) return;
  unkept_ = std::make_unique<Plan>(plan_elementwise(call, context));
  plan_ = unkept_.get();
}

// False if the call's slot is in use further up the stack.
bool KeptPlan::borrow(const ElementwiseCall& call, const Context& context) {
  const Key key(call);
  Slot& slot = slot_for(key);
  if (slot.is_lent) return false;
  if (std::ranges::equal(slot.key, key.words()) && !slot.plan.refusal()) {
    place_tensors(slot.plan, call);
  } else {
    slot.key.clear();
    slot.plan = plan_elementwise(call, context);
    slot.key.assign(key.words().begin(), key.words().end());
  }
  slot.is_lent = true;
  slot_ = &slot;
  plan_ = &slot.plan;
  return true;
}

KeptPlan::~KeptPlan() {
  if (slot_ != nullptr) slot_->is_lent = false;
}

}  // namespace tilewright
