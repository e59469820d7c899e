// Runs any expression in one pass. A thread takes a few neighbours of a row through all the steps,
// so the cost of reading a step is spread over them. Values that must wait lie in shared memory.

#include "cuda/elementwise/ops.cuh"
#include "cuda/queue.cuh"
#include "cuda/tile/walk.cuh"

namespace tilewright::cuda {
namespace {

using gpu::ElementwiseJob;
using gpu::Step;

template <class Word, int Lanes>
struct Values {
  Word lanes[Lanes];

  template <class Change>
  TW_DEVICE void change(Change change_one) {
    TW_UNROLL
    for (int i = 0; i < Lanes; ++i) lanes[i] = static_cast<Word>(change_one(lanes[i], i));
  }
};

// Elements as they lie in memory. Its alignment makes a copy take the widest accesses.
template <class T, int Lanes>
struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Packed {
  T elements[Lanes];
};

template <class Word, int Lanes>
class Machine {
 public:
  using Vector = Values<Word, Lanes>;

  template <class At>
  TW_DEVICE static void run(const ElementwiseJob& job, const At& item) {
    const int64_t left = job.columns - item[0] * Lanes;
    const int count = left < Lanes ? static_cast<int>(left) : Lanes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* uploaded = reinterpret_cast<const Step*>(job.long_program);
    const Step* steps = uploaded != nullptr ? uploaded : job.steps;
    Vector value{};
    for (int number = 0; number < job.step_count; ++number) {
      const Step step = steps[number];
      const gpu::Strided& tensor = job.tensors[step.tensor];
      const Vector second = argument(step, 1, value);
      if (step.kind == Step::Kind::apply && step.op == Op::where) {
        const Vector third = argument(step, 2, value);
        value = argument(step, 0, value);
        value.change(
            [&](Word flag, int i) { return flag != 0 ? second.lanes[i] : third.lanes[i]; });
      } else if (step.kind == Step::Kind::constant) {
        value.change([&](Word, int) { return step.constant; });
      } else {
        value = argument(step, 0, value);
        if (step.kind == Step::Kind::apply) apply(step, value, second);
      }
      const bool is_checked = step.kind == Step::Kind::checked_cast;
      if (is_checked) check_fit(job, step, value.lanes[0]);
      // A cast is a store and a load, without the memory.
      const bool is_cast = is_checked || step.kind == Step::Kind::cast;
      if (step.kind == Step::Kind::store || is_cast) narrow_all(step, value);
      if (step.kind == Step::Kind::store) store(tensor, item.of(tensor, Lanes), count, value);
      if (step.kind == Step::Kind::load) load(tensor, item.of(tensor, Lanes), count, value);
      if (step.kind == Step::Kind::load || is_cast) widen_all(step.dtype, value);
      if (step.slot != Step::kNoSlot) keep(step.slot, value);
    }
  }

 private:
  // Slots are laid out in pieces of 16 bytes, thread by thread, so that no banks conflict.
  static constexpr int kPerPiece = 16 / sizeof(Word);
  using Piece = Packed<Word, kPerPiece>;

  TW_DEVICE static Piece& piece_of(int slot, int first_lane) {
    const int piece = (slot * Lanes + first_lane) / kPerPiece;
    return reinterpret_cast<Piece*>(shared_memory())[piece * blockDim.x + threadIdx.x];
  }

  TW_DEVICE static void keep(int slot, const Vector& value) {
    TW_UNROLL
    for (int first = 0; first < Lanes; first += kPerPiece) {
      Piece piece;
      TW_UNROLL
      for (int i = 0; i < kPerPiece; ++i) piece.elements[i] = value.lanes[first + i];
      piece_of(slot, first) = piece;
    }
  }

  TW_DEVICE static Vector argument(const Step& step, int which, Vector value) {
    if (step.arguments[which] == Step::kNoSlot) return value;
    TW_UNROLL
    for (int first = 0; first < Lanes; first += kPerPiece) {
      const Piece piece = piece_of(step.arguments[which], first);
      TW_UNROLL
      for (int i = 0; i < kPerPiece; ++i) value.lanes[first + i] = piece.elements[i];
    }
    return value;
  }

  template <class Visitor>
  TW_DEVICE static void visit_element(const gpu::Strided& tensor, Visitor visit) {
    const int64_t size = size_of(static_cast<DType>(tensor.dtype));
    if (size == 2) return visit(std::uint16_t{});
    if (size == 1) return visit(std::uint8_t{});
    size == 4 ? visit(uint32_t{}) : visit(Word{});
  }

  TW_DEVICE static void load(const gpu::Strided& tensor, Address address, int count,
                             Vector& value) {
    visit_element(tensor, [&]<class T>(T /*kind*/) {
      if (tensor.access == gpu::Access::repeated) {
        const T element = at<T>(address);
        value.change([&](Word, int) { return element; });
      } else if (tensor.access == gpu::Access::aligned && count == Lanes) {
        const auto packed = load_whole<Packed<T, Lanes>>(address);
        value.change([&](Word, int i) { return packed.elements[i]; });
      } else {
        value.change(
            [&](Word, int i) { return i < count ? at<T>(address + i * tensor.strides[0]) : T{}; });
      }
    });
  }

  TW_DEVICE static void store(const gpu::Strided& tensor, Address address, int count,
                              const Vector& value) {
    visit_element(tensor, [&]<class T>(T /*kind*/) {
      Packed<T, Lanes> packed;
      TW_UNROLL
      for (int i = 0; i < Lanes; ++i) packed.elements[i] = static_cast<T>(value.lanes[i]);
      if (tensor.access == gpu::Access::aligned && count == Lanes)
        return store_whole(address, packed);
      TW_UNROLL
      for (int i = 0; i < Lanes; ++i) {
        if (i < count) at<T>(address + i * tensor.strides[0]) = packed.elements[i];
      }
    });
  }

  // The widest type that a Packed can be moved in.
  template <class P>
  using Chunk = std::conditional_t<alignof(P) == 16, uint4,
                                   std::conditional_t<alignof(P) == 8, uint64_t, uint32_t>>;

  template <class P>
  TW_DEVICE static P load_whole(Address address) {
    Chunk<P> chunks[sizeof(P) / alignof(P)];
    TW_UNROLL
    for (std::size_t i = 0; i < sizeof(P) / alignof(P); ++i) {
      if constexpr (alignof(P) == 16) {
        chunks[i] = load_16(address + i * 16);
      } else {
        chunks[i] = at<Chunk<P>>(address + i * alignof(P));
      }
    }
    P packed;
    memcpy(&packed, chunks, sizeof(P));
    return packed;
  }

  template <class P>
  TW_DEVICE static void store_whole(Address address, const P& packed) {
    Chunk<P> chunks[sizeof(P) / alignof(P)];
    memcpy(chunks, &packed, sizeof(P));
    TW_UNROLL
    for (std::size_t i = 0; i < sizeof(P) / alignof(P); ++i) {
      if constexpr (alignof(P) == 16) {
        store_16(address + i * 16, chunks[i]);
      } else {
        at<Chunk<P>>(address + i * alignof(P)) = chunks[i];
      }
    }
  }

  TW_DEVICE static void check_fit(const ElementwiseJob& job, const Step& step, Word bits) {
    const int64_t number =
        step.from == DType::i64 ? static_cast<int64_t>(bits) : from_bits<std::int32_t>(bits);
    const int64_t count = int64_t{1} << 8 * size_of(step.dtype);
    const int64_t lowest = step.dtype == DType::u8 ? 0 : -count / 2;
    if (number < lowest || number >= lowest + count)
      report(job.fault, gpu::Fault::Kind::misfit, number, static_cast<int64_t>(step.dtype));
  }

  // Each branch has its dtype as a constant.
  TW_DEVICE static void widen_all(DType dtype, Vector& value) {
    const auto widen_if = [&](DType which) {
      if (dtype == which) value.change([which](Word bits, int) { return widen(bits, which); });
    };
    widen_if(DType::f16);
    widen_if(DType::bf16);
    widen_if(DType::i16);
    widen_if(DType::i8);
    widen_if(DType::boolean);
  }

  TW_DEVICE static void narrow_all(const Step& step, Vector& value) {
    if (step.from == step.dtype) return;
    if (step.from == DType::f32 && step.dtype == DType::f16) {
      value.change([](Word bits, int) { return pack_pair<Float16>(from_bits<float>(bits), 0); });
    } else if (step.from == DType::f32 && step.dtype == DType::bf16) {
      value.change([](Word bits, int) { return pack_pair<BFloat16>(from_bits<float>(bits), 0); });
    } else if (step.from == DType::i32 && step.dtype == DType::boolean) {
      value.change([](Word bits, int) { return static_cast<uint32_t>(bits) != 0; });
    } else if (step.from == DType::i32 && step.dtype > DType::i32) {
      value.change(
          [&](Word bits, int) { return bits & (step.dtype == DType::i16 ? 0xffff : 0xff); });
    } else {
      value.change([&](Word bits, int) { return narrow(bits, step.from, step.dtype); });
    }
  }

  template <class T>
  TW_DEVICE static void apply_as(Op op, Vector& value, const Vector& second) {
    visit_op<T>(op, [&](auto function) {
      value.change([&](Word bits, int i) {
        return to_bits<Word>(function(from_bits<T>(bits), from_bits<T>(second.lanes[i])));
      });
    });
  }

  TW_DEVICE static void apply(const Step& step, Vector& value, const Vector& second) {
    if (step.from == DType::f32) return apply_as<float>(step.op, value, second);
    if (step.from == DType::i32) return apply_as<std::int32_t>(step.op, value, second);
    if constexpr (sizeof(Word) == 8) {
      step.from == DType::f64 ? apply_as<double>(step.op, value, second)
                              : apply_as<int64_t>(step.op, value, second);
    }
  }
};

constexpr int kMostThreads = 256;

template <class Word, int Lanes, class At>
__global__ void __launch_bounds__(kMostThreads)
    program_kernel(const __grid_constant__ ElementwiseJob job) {
  for_each_item(job.walk.count,
                [&](int64_t item) { Machine<Word, Lanes>::run(job, At(job.walk, item)); });
}

}  // namespace

void Queue::launch(const ElementwiseJob& job) {
  // A program with many slots runs in smaller blocks, down to a single thread.
  const int64_t bytes_per_thread = int64_t{job.slots} * job.lanes * job.word_size;
  int threads = kMostThreads;
  while (threads > 1 && threads * bytes_per_thread > kSharedBytesByDefault) threads /= 2;
  Grid grid = grid_for(job.walk.count, threads);
  grid.shared_bytes = threads * bytes_per_thread;
  const auto start_with = [&]<class At>() {
    start(job.word_size == 8 ? program_kernel<uint64_t, 4, At>
          : job.lanes == 16  ? program_kernel<uint32_t, 16, At>
                             : program_kernel<uint32_t, 8, At>,
          grid, job);
  };
  // This kernel is large, so it has one variant fewer than visit_coordinates gives.
  if (job.walk.is_wide != 0 || job.walk.rank > 4)
    return start_with.template operator()<AnyCoordinates>();
  start_with.template operator()<Coordinates<uint32_t, 4>>();
}

}  // namespace tilewright::cuda
