#pragma once

#include "ops/arguments.hpp"
#include "ops/elementwise/problem.hpp"
#include "ops/elementwise/promotion.hpp"

namespace tilewright {

struct Value {
  std::int16_t instruction;
  ValueType type;
};

// Turns operations on values into typed instructions, with every conversion spelled out.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(const Arguments& check) : check_(check) {}

  Value load(int tensor, const TensorView& view);
  Value constant(Scalar number);
  Value cast(Value value, DType dtype);
  Value apply(Op op, std::span<const Value> arguments);
  Value call_functor(DType dtype);

  // The instruction to store in an output of this dtype. A store makes its own conversion.
  std::int16_t result(Value value, DType dtype) const;

  // Drops the instructions that no root needs, and renumbers the roots.
  std::span<Instruction> finish(std::span<std::int16_t> roots);

 private:
  std::int16_t emit(const Instruction& instruction);
  std::int16_t emit_op(Op op, DType dtype, std::initializer_list<std::int16_t> arguments);
  std::int16_t emit_cast(std::int16_t argument, DType dtype);
  std::int16_t convert(Value value, DType dtype, bool keeps_float32);
  std::int16_t convert_exactly(Op op, Value value, DType dtype);
  std::int16_t convert_operand(Op op, Value value, DType dtype);
  bool surely_fits(Value value, DType dtype) const;
  Value without_slack(Op op, Value bound, DType dtype);
  void refuse_beyond_int64(Op op, std::span<const Value> arguments, DType dtype) const;
  Value compare(Op op, Value a, Value b, ValueType type);
  std::int16_t power(std::int16_t base, std::int16_t exponent, DType dtype);
  ValueType operand_type(Op op, ValueType promoted) const;
  Value select(std::span<const Value> arguments);

  // Constants are also held in their original dtypes until finish().
  static constexpr int kCapacity = 2 * kMaxInstructions;

  const Arguments& check_;
  int size_ = 0;
  Instruction program_[kCapacity];
};

}  // namespace tilewright
