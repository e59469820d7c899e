#include "ops/elementwise/program_builder.hpp"

#include "core/convert.hpp"
#include "ops/elementwise/graph.hpp"

namespace tilewright {
namespace {

using Kind = Instruction::Kind;

bool is_any_of(Op op, std::initializer_list<Op> ops) { return std::ranges::count(ops, op) > 0; }

bool is_arithmetic(Op op) { return is_any_of(op, {Op::add, Op::sub, Op::mul, Op::div, Op::pow}); }

// The value of an integer dtype that this op never chooses over another. For up to 32 bits.
int64_t loosest_bound(Op op, DType dtype) {
  const int64_t count = int64_t{1} << 8 * size_of(dtype);
  const int64_t lowest = dtype == DType::u8 ? 0 : -count / 2;
  return op == Op::maximum ? lowest : lowest + count - 1;
}

}  // namespace

std::int16_t ProgramBuilder::emit(const Instruction& instruction) {
  if (size_ == kCapacity) check_.fail("the expression is too large");
  program_[size_] = instruction;
  return static_cast<std::int16_t>(size_++);
}

std::int16_t ProgramBuilder::emit_op(Op op, DType dtype,
                                     std::initializer_list<std::int16_t> arguments) {
  Instruction instruction{Kind::apply, op, dtype, static_cast<std::uint8_t>(arguments.size()),
                          {},          {}};
  std::ranges::copy(arguments, instruction.arguments);
  return emit(instruction);
}

std::int16_t ProgramBuilder::emit_cast(std::int16_t argument, DType dtype) {
  const Instruction& source = program_[argument];
  if (source.kind == Kind::constant) {
    return emit({Kind::constant, {}, dtype, 0, {}, round_scalar(source.constant, dtype)});
  }
  if (compute_type(source.dtype) == dtype) return argument;
  return emit({Kind::cast, {}, dtype, 1, {argument}, {}});
}

Value ProgramBuilder::load(int tensor, const TensorView& view) {
  return {emit({Kind::load, {}, view.dtype, 0, {static_cast<std::int16_t>(tensor)}, {}}),
          {view.dtype, view.rank() == 0 ? Strength::zero_dimensional : Strength::tensor}};
}

Value ProgramBuilder::constant(Scalar number) {
  return {emit({Kind::constant, {}, number.dtype(), 0, {}, number}),
          {number.dtype(), Strength::number}};
}

Value ProgramBuilder::cast(Value value, DType dtype) {
  return {emit_cast(value.instruction, dtype),
          {dtype, std::max(value.type.strength, Strength::zero_dimensional)}};
}

Value ProgramBuilder::call_functor(DType dtype) {
  return {emit({Kind::functor, {}, dtype, 0, {}, {}}), {dtype, Strength::tensor}};
}

// In arithmetic, a number beside a half-precision tensor keeps the precision of float32.
std::int16_t ProgramBuilder::convert(Value value, DType dtype, bool keeps_float32) {
  if (value.type.dtype == dtype) return value.instruction;
  const bool stays_wide =
      keeps_float32 && is_floating(dtype) && value.type.strength != Strength::tensor;
  return emit_cast(value.instruction, stays_wide ? compute_type(dtype) : dtype);
}

// Promotion narrows only numbers and 0-d tensors, so all elements share a value that may not fit.
bool ProgramBuilder::surely_fits(Value value, DType dtype) const {
  if (is_floating(dtype) || promote(value.type.dtype, dtype) == dtype) return true;
  const Instruction& source = program_[value.instruction];
  return source.kind == Kind::constant &&
         round_scalar(source.constant, dtype).integer() == source.constant.integer();
}

std::int16_t ProgramBuilder::convert_exactly(Op op, Value value, DType dtype) {
  if (surely_fits(value, dtype)) return convert(value, dtype, is_arithmetic(op));
  const Instruction& source = program_[value.instruction];
  if (source.kind == Kind::constant) refuse_misfit(name_of(op), source.constant.integer(), dtype);
  return emit({Kind::checked_cast, op, dtype, 1, {value.instruction}, {}});
}

// A bound so loose that it holds no value of the dtype back acts as the end of the dtype's range.
Value ProgramBuilder::without_slack(Op op, Value bound, DType dtype) {
  if (surely_fits(bound, dtype)) return bound;
  const int64_t end = loosest_bound(op, dtype);
  if (const Instruction& source = program_[bound.instruction]; source.kind == Kind::constant) {
    const int64_t given = source.constant.integer();
    return constant(op == Op::maximum ? std::max(given, end) : std::min(given, end));
  }
  const DType wide = compute_type(bound.type.dtype);
  const std::int16_t limit = emit({Kind::constant, {}, wide, 0, {}, end});
  return {emit_op(op, wide, {bound.instruction, limit}), bound.type};
}

// Sums, differences and products wrap, so their operands may.
std::int16_t ProgramBuilder::convert_operand(Op op, Value value, DType dtype) {
  if (is_any_of(op, {Op::add, Op::sub, Op::mul})) return convert(value, dtype, true);
  const bool is_bound = op == Op::maximum || op == Op::minimum;
  return convert_exactly(op, is_bound ? without_slack(op, value, dtype) : value, dtype);
}

void ProgramBuilder::refuse_beyond_int64(Op op, std::span<const Value> arguments,
                                         DType dtype) const {
  if (!is_floating(dtype) && is_any_of(op, {Op::add, Op::sub, Op::mul})) return;
  for (const Value& argument : arguments) {
    const Instruction& source = program_[argument.instruction];
    if (source.kind == Kind::constant && source.constant.exceeds_int64()) {
      fail<ValueError>(name_of(op), "an integer must fit in int64, got a larger one");
    }
  }
}

ValueType ProgramBuilder::operand_type(Op op, ValueType promoted) const {
  const DType dtype = promoted.dtype;
  if (is_floating(dtype)) return promoted;
  if (is_any_of(op, {Op::silu, Op::gelu, Op::gelu_tanh})) {
    fail<TypeError>(name_of(op), "the operand must be floating-point, got ", dtype);
  }
  if (dtype == DType::boolean && is_any_of(op, {Op::neg, Op::abs, Op::relu, Op::pow})) {
    fail<TypeError>(name_of(op), "operands must be numbers, got bool");
  }
  if (is_any_of(op, {Op::div, Op::exp, Op::log, Op::sqrt, Op::rsqrt, Op::tanh, Op::sigmoid})) {
    promoted.dtype = promoted.strength == Strength::number ? DType::f64 : DType::f32;
  }
  return promoted;
}

// The common constant exponents are cheaper as other ops, which is also how PyTorch rounds them.
std::int16_t ProgramBuilder::power(std::int16_t base, std::int16_t exponent, DType dtype) {
  if (program_[exponent].kind == Kind::constant) {
    const double value = program_[exponent].constant.real();
    if (value == 0.5) return emit_op(Op::sqrt, dtype, {base});
    if (value == -0.5) return emit_op(Op::rsqrt, dtype, {base});
    if (value == 2) return emit_op(Op::mul, dtype, {base, base});
    if (value == 3) return emit_op(Op::mul, dtype, {emit_op(Op::mul, dtype, {base, base}), base});
  }
  return emit_op(Op::pow, dtype, {base, exponent});
}

Value ProgramBuilder::select(std::span<const Value> arguments) {
  const Value condition = arguments[0];
  if (condition.type.dtype != DType::boolean) {
    fail<TypeError>("where", "the condition must be bool, got ", condition.type.dtype);
  }
  ValueType type = promote(arguments[1].type, arguments[2].type);
  if (condition.type.strength > type.strength) {
    if (type.strength == Strength::number && is_floating(type.dtype)) type.dtype = DType::f32;
    type.strength = condition.type.strength;
  }
  refuse_beyond_int64(Op::where, arguments, type.dtype);
  const DType flag = size_of(type.dtype) == 8 ? DType::i64 : DType::i32;
  return {emit_op(Op::where, type.dtype,
                  {emit_cast(condition.instruction, flag),
                   convert_exactly(Op::where, arguments[1], type.dtype),
                   convert_exactly(Op::where, arguments[2], type.dtype)}),
          type};
}

// Integers are compared in a dtype that holds both.
Value ProgramBuilder::compare(Op op, Value a, Value b, ValueType type) {
  const bool both_fit = surely_fits(a, type.dtype) && surely_fits(b, type.dtype);
  const DType dtype = both_fit ? type.dtype : compute_type(promote(a.type.dtype, b.type.dtype));
  const bool is_wide = size_of(dtype) == 8;
  const std::int16_t result = emit_op(op, is_wide ? DType::i64 : DType::boolean,
                                      {convert(a, dtype, false), convert(b, dtype, false)});
  return {is_wide ? emit_cast(result, DType::boolean) : result, {DType::boolean, type.strength}};
}

Value ProgramBuilder::apply(Op op, std::span<const Value> arguments) {
  if (op == Op::where) return select(arguments);
  const Value first = arguments.front();
  const Value last = arguments.back();
  const ValueType type = operand_type(op, promote(first.type, last.type));
  const DType dtype = type.dtype;
  refuse_beyond_int64(op, arguments, dtype);
  if (is_comparison(op)) return compare(op, first, last, type);
  if (op == Op::sub && std::min(kind_of(first.type.dtype), kind_of(last.type.dtype)) == 0) {
    fail<TypeError>("sub", "operands must be numbers, got bool");
  }
  if (const Instruction& exponent = program_[last.instruction];
      op == Op::pow && !is_floating(dtype) && exponent.kind == Kind::constant &&
      exponent.constant.real() < 0) {
    fail<ValueError>("pow", "an integer's exponent must not be negative, got ",
                     exponent.constant.real());
  }

  const std::int16_t a = convert_operand(op, first, dtype);
  std::int16_t result = 0;
  if (arity_of(op) == 1) {
    result = emit_op(op, dtype, {a});
  } else {
    const std::int16_t b = convert_operand(op, last, dtype);
    result = op == Op::pow ? power(a, b, dtype) : emit_op(op, dtype, {a, b});
  }
  // Narrow integers are computed in 32 bits, and must wrap as they would in their own.
  const bool can_overflow = is_arithmetic(op) || op == Op::neg || op == Op::abs;
  return {can_overflow && !is_floating(dtype) ? emit_cast(result, dtype) : result, type};
}

std::int16_t ProgramBuilder::result(Value value, DType dtype) const {
  const Instruction& last = program_[value.instruction];
  return last.kind == Kind::cast && last.dtype == dtype ? last.arguments[0] : value.instruction;
}

std::span<Instruction> ProgramBuilder::finish(std::span<std::int16_t> roots) {
  constexpr std::int16_t kUnused = -1;
  std::int16_t numbers[kCapacity];
  std::fill_n(numbers, size_, kUnused);
  for (const std::int16_t root : roots) numbers[root] = 0;
  for (int i = size_ - 1; i >= 0; --i) {
    if (numbers[i] == kUnused) continue;
    for (const std::int16_t argument : std::span(program_[i].arguments, program_[i].arity)) {
      numbers[argument] = 0;
    }
  }
  std::int16_t kept = 0;
  for (int i = 0; i < size_; ++i) {
    if (numbers[i] == kUnused) continue;
    for (std::int16_t& argument : std::span(program_[i].arguments, program_[i].arity)) {
      argument = numbers[argument];
    }
    program_[kept] = program_[i];
    numbers[i] = kept++;
  }
  if (kept > kMaxInstructions) check_.fail("the expression is too large");
  for (std::int16_t& root : roots) root = numbers[root];
  return {program_, static_cast<std::size_t>(kept)};
}

}  // namespace tilewright
