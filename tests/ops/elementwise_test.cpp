#include <cfenv>
#include <vector>

#include "support.hpp"
#include "tilewright/tilewright.hpp"

namespace tw = tilewright;

namespace {

class Elementwise : public testing::Test {
 protected:
  std::vector<float> row{1, 2, 3};
  std::vector<int> column{10, 20};
  std::vector<float> result = std::vector<float>(6);
  tw::TensorView x = tw::view(row.data(), {3});
  tw::TensorView y = tw::view(column.data(), {2, 1});
  tw::TensorView out = tw::view(result.data(), {2, 3});
};

TEST_F(Elementwise, TakesTensorsAndNumbers) {
  tw::add({x, y, 0.5}, out);
  EXPECT_EQ(result, (std::vector<float>{11.5, 12.5, 13.5, 21.5, 22.5, 23.5}));
  tw::clamp(out, 12, 22, out);
  tw::scale(out, 2, -24, out);
  EXPECT_EQ(result, (std::vector<float>{0, 1, 3, 19, 20, 20}));
  EXPECT_EQ(tw::result_of(tw::Op::lt, std::array<tw::Operand, 2>{x, y}).dtype, tw::DType::boolean);
}

TEST_F(Elementwise, FusesExpressions) {
  const tw::Expr a = tw::Expr::input(0);
  const tw::Fused fused({tw::where(a > 1, a * tw::Expr::input(1), -a)});
  EXPECT_EQ(fused.results({x, y}).at(0).sizes, out.sizes);
  fused({x, y}, {out});
  EXPECT_EQ(result, (std::vector<float>{-1, 20, 30, -1, 40, 60}));
  EXPECT_TRUE(throws<tw::TypeError>("at least 2 inputs, got 1", [&] { fused({x}, {out}); }));
}

TEST_F(Elementwise, NeverWrapsABound) {
  tw::clamp(y, 15, std::int64_t{1} << 31, tw::view(result.data(), {2, 1}));
  EXPECT_EQ(result, (std::vector<float>{15, 20, 0, 0, 0, 0}));
  const tw::Fused raised({tw::maximum(tw::Expr::input(0), std::int64_t{1} << 31)});
  EXPECT_TRUE(throws<tw::ValueError>("int32, got 2147483648", [&] { raised({y}, {y}); }));
  EXPECT_TRUE(throws<tw::ValueError>("fit in int64", [&] { tw::minimum(y, UINT64_MAX, y); }));
  tw::mul(y, UINT64_MAX, y);
  EXPECT_EQ(column, (std::vector{-10, -20}));
}

TEST_F(Elementwise, IgnoresTheCallersFloatMode) {
  row = {0, 0, 0};
  std::fesetround(FE_DOWNWARD);
  tw::add(x, 0.1, x);
  EXPECT_EQ(std::fegetround(), FE_DOWNWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(row[0], 0.1F);
#ifdef __x86_64__
  constexpr unsigned kSubnormalsAreZero = 0x8040;
  row = {1e30F, 0, 0};
  const volatile float tiny = 1e-40F;
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | kSubnormalsAreZero);
  tw::mul(x, float{tiny}, x);
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() & ~kSubnormalsAreZero);
  EXPECT_EQ(row[0], 1e30F * 1e-40F);
#endif
}

TEST_F(Elementwise, MapsAFunctor) {
  tw::map<double>([](double a, double b) { return b - a * a; }, {x, y}, out);
  EXPECT_EQ(result, (std::vector<float>{9, 6, 1, 19, 16, 11}));
}

TEST_F(Elementwise, PassesOnAFunctorsException) {
  std::vector<float> large(1 << 18);
  const tw::TensorView all = tw::view(large.data(), {1 << 18});
  const auto failing = [](float) -> float { throw std::domain_error("mine"); };
  EXPECT_TRUE(throws<std::domain_error>("mine", [&] { tw::map<float>(failing, {all}, all); }));
}

}  // namespace
