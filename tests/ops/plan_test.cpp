#include <vector>

#include "ops/attention/plans.hpp"
#include "ops/elementwise/plans.hpp"
#include "ops/indexing/plans.hpp"
#include "support.hpp"

namespace tilewright {
namespace {

TensorView without_data(DType dtype, const Dims& sizes) {
  return view(static_cast<void*>(nullptr), dtype, sizes);
}

TEST(Plans, AreMadeWithoutData) {
  const TensorView q = without_data(DType::f16, {2, 8, 5, 64});
  const TensorView kv = without_data(DType::q8_0, {1, 2, 9, 2});
  Plan plan = plan_attention(q, kv, kv, {}, {}, true, default_context());
  ASSERT_FALSE(plan.refusal());
  EXPECT_EQ(plan.results()[0].view.sizes, q.sizes);
  EXPECT_EQ(plan.results()[1].view.strides, (Dims{40, 5, 1}));
  EXPECT_EQ(plan.results()[1].view.dtype, DType::f32);
  EXPECT_TRUE(throws<ValueError>("no storage", [&] { plan.run(default_context()); }));
}

TEST(Plans, RefuseWithAKind) {
  const auto kind = [](DType dtype, int64_t dim, const Dims& index) {
    const Plan plan = plan_gather(without_data(DType::f32, {4}), dim, without_data(dtype, index),
                                  {}, default_context());
    return plan.refusal().value().kind;
  };
  EXPECT_EQ(kind(DType::f32, 0, {2}), Refusal::Kind::type);
  EXPECT_EQ(kind(DType::i32, 1, {2}), Refusal::Kind::index);
  EXPECT_EQ(kind(DType::i32, 0, {2, 2}), Refusal::Kind::value);

  const TensorView wide = without_data(DType::f64, {3, 8});
  const Plan plan = plan_attention(wide, wide, wide, {}, {}, false, default_context());
  EXPECT_EQ(plan.refusal().value().kind, Refusal::Kind::unsupported);
  EXPECT_EQ(plan.results()[0].view.sizes, wide.sizes);
}

TEST(Plans, RunAgainOnOtherMemory) {
  const std::array<Operand, 2> inputs{without_data(DType::i32, {3}), 10};
  const Destination fresh;
  Plan plan =
      plan_elementwise({"add", expression_of(Op::add, 2), inputs, {&fresh, 1}}, default_context());
  std::vector<int> memory{1, 2, 3, 4};
  for (const int start : {1, 0}) {  // The result overlaps the input, and then is the input.
    plan.place_input(0, memory.data());
    plan.place(0, memory.data() + start);
    plan.run(default_context());
  }
  EXPECT_EQ(memory, (std::vector{11, 21, 22, 13}));
}

}  // namespace
}  // namespace tilewright
