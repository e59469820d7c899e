#include <bit>

#include "ops/elementwise/plans.hpp"

namespace tilewright {

struct KeptPlan::Slot {
  std::vector<std::uint64_t> key;
  Plan plan;
  bool is_lent = false;
};

namespace {

// Calls put(word) with all that a plan depends on.
template <class Put>
void spell(const TensorView& view, Put& put) {
  const std::array<std::uint8_t, 4> small{
      static_cast<std::uint8_t>(view.dtype), static_cast<std::uint8_t>(view.device.kind),
      static_cast<std::uint8_t>(view.rank() << 4 | view.strides.size()), view.read_only};
  put(std::uint64_t{std::bit_cast<std::uint32_t>(small)} << 32 |
      static_cast<std::uint32_t>(view.device.index));
  put(view.offset);
  for (const int64_t size : view.sizes) put(size);
  for (const int64_t stride : view.strides) put(stride);
}

template <class Put>
void spell(const ElementwiseCall& call, Put put) {
  put(call.expression.graph().identity);
  put(call.inputs.size() << 32 | call.outputs.size());
  for (const Operand& input : call.inputs) {
    if (const auto* number = std::get_if<Scalar>(&input)) {
      put(2 * static_cast<int>(number->dtype()) + number->exceeds_int64() + 1);
      put(is_floating(number->dtype()) ? std::bit_cast<int64_t>(number->real())
                                       : number->integer());
    } else {
      put(0);
      spell(std::get<TensorView>(input), put);
    }
  }
  for (const Destination& output : call.outputs) {
    put(output.index());
    if (const auto* dtype = std::get_if<DType>(&output)) put(static_cast<int>(*dtype));
    if (const auto* view = std::get_if<TensorView>(&output)) spell(*view, put);
  }
}

KeptPlan::Slot& slot_for(const ElementwiseCall& call) {
  constexpr int kSlotBits = 6;
  thread_local std::vector<KeptPlan::Slot> slots(1 << kSlotBits);
  std::uint64_t hash = 0;
  spell(call, [&](std::uint64_t word) { hash = std::rotl(hash, 7) + word; });
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return slots[(hash ^ hash >> 32) * kGoldenRatio >> (64 - kSlotBits)];
}

bool has_key_of(const KeptPlan::Slot& slot, const ElementwiseCall& call) {
  std::size_t length = 0;
  bool is_equal = true;
  spell(call, [&](std::uint64_t word) {
    is_equal &= length < slot.key.size() && slot.key[length] == word;
    ++length;
  });
  return is_equal && length == slot.key.size();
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
  Slot& slot = slot_for(call);
  if (slot.is_lent || !context.forced_kernel().empty()) {
    unkept_ = std::make_unique<Plan>(plan_elementwise(call, context));
    plan_ = unkept_.get();
    return;
  }
  if (has_key_of(slot, call) && !slot.plan.refusal()) {
    place_tensors(slot.plan, call);
  } else {
    slot.key.clear();
    slot.plan = plan_elementwise(call, context);
    spell(call, [&](std::uint64_t word) { slot.key.push_back(word); });
  }
  slot.is_lent = true;
  slot_ = &slot;
  plan_ = &slot.plan;
}

KeptPlan::~KeptPlan() {
  if (slot_ != nullptr) slot_->is_lent = false;
}

}  // namespace tilewright
