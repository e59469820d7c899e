// One call, made from a fuzzer's bytes. Most bytes leave an argument valid; the highest twist it.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/view.hpp"
#include "reference/reference.hpp"

namespace tilewright::fuzz {

// Thrown for a call that may be valid, but is too large to try.
struct TooLarge {};

class Trial {
 public:
  explicit Trial(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  int below(int count) { return next_byte() % count; }
  bool flip() { return below(2) == 1; }
  bool twists() { return next_byte() >= 248; }

  // `usual`, unless it is twisted: into a neighbour, or the edge of some integer type.
  int64_t number(int64_t usual);
  int64_t size();
  Dims shape(int least_rank, int most_rank);
  Dims broadcastable(Dims sizes);
  DType dtype() { return static_cast<DType>(below(10)); }
  DType block_format();
  DType narrow_float() { return static_cast<DType>(1 + below(3)); }

  // In any layout, with whole values from 0 to `most`. It may share memory with an earlier one.
  TensorView tensor(DType dtype, Dims sizes, int64_t most = 3);
  TensorView indices(const Dims& sizes, int64_t bound);
  TensorView offsets(int64_t sequences, int64_t total);

  bool has_shared_memory() const { return has_shared_memory_; }

  // Dense float64 memory for the reference, unless another dtype is given.
  TensorView scratch(const Dims& sizes, DType dtype = DType::f64);

  // Aborts unless `call` throws an Error and changes nothing, or changes only the outputs, and to
  // what `expect` makes of dense copies of them.
  using Views = std::vector<TensorView>;
  void verify(const Views& outputs, double tolerance, const std::function<void()>& call,
              const std::function<void(const Views&)>& expect);

 private:
  std::uint8_t next_byte() { return read_ < bytes_.size() ? bytes_[read_++] : 0; }
  void choose_strides(TensorView& view);
  bool give_memory(TensorView& view, int64_t most);
  bool is_usable(const TensorView& view) const;
  TensorView dense_copy(const TensorView& view);
  [[noreturn]] void report(std::string_view fault) const;

  std::span<const std::uint8_t> bytes_;
  std::size_t read_ = 0;
  Views tensors_;
  std::vector<std::vector<std::byte>> blocks_, scratch_;
  std::vector<DType> block_dtypes_;
  bool must_be_refused_ = false;
  bool has_shared_memory_ = false;
};

void try_matmul(Trial& trial);
void try_linear(Trial& trial);
void try_experts(Trial& trial);
void try_attention(Trial& trial);
void try_batched_attention(Trial& trial);
void try_append_kv(Trial& trial);
void try_norm(Trial& trial);
void try_softmax(Trial& trial);
void try_rope(Trial& trial);

}  // namespace tilewright::fuzz
