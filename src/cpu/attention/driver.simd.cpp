// Spreads the blocks of all sequences over the threads.

#include <algorithm>
#include <array>

#include "core/view.hpp"
#include "core/workspace.hpp"
#include "cpu/attention/kernels.hpp"
#include "cpu/attention/plan.hpp"
#include "cpu/threads/parallel.hpp"

TW_TARGET_BEGIN
namespace {

// As many sequences as run together. The limits keep the memory for plans and split states small.
class Wave {
 public:
  Wave(const AttentionProblem& problem, int workers) : problem_(problem), workers_(workers) {}

  bool is_full() const {
    return size_ == kMaxSequences || split_queries_ * floats_per_query() > kMaxSplitFloats;
  }

  void add(int64_t entry, const SequencePlan& plan) {
    members_[size_++] = {plan, entry, 0, split_queries_};
    if (plan.splits > 1) split_queries_ += plan.splits * plan.kv_heads * plan.queries;
    const int64_t queries = plan.heads_per_block * plan.queries_per_block;
    block_queries_ = std::max(block_queries_, queries);
    kernel_bytes_ = std::max(kernel_bytes_, plan.kernel->scratch_bytes(problem_, queries));
  }

  void run(Context& context) {
    const std::span members(members_.data(), size_);
    // The longest blocks start first, so that the threads finish together.
    std::ranges::sort(members, std::greater{}, &Member::block_cost);
    int64_t blocks = 0;
    for (Member& member : members) {
      member.first_block = std::exchange(blocks, blocks + member.plan.block_count());
    }

    const int64_t state_bytes = floats_per_query() * int64_t{sizeof(float)};
    const int64_t worker_bytes = kernel_bytes_ + block_queries_ * state_bytes;
    const int workers = static_cast<int>(std::min<int64_t>(workers_, blocks));
    const Scratch scratch(context, workers * worker_bytes + split_queries_ * state_bytes);
    split_states_ = reinterpret_cast<float*>(scratch.data() + workers * worker_bytes);

    run_tasks(context, workers, blocks, [&](int64_t block, int worker) {
      const Member& member = std::ranges::upper_bound(members, block, {}, &Member::first_block)[-1];
      run_block(member, block - member.first_block, scratch.data() + worker * worker_bytes);
    });
    if (split_queries_ == 0) return;
    const int mergers = workers_for(context, static_cast<double>(split_queries_ * problem_.dv) / 8);
    run_tasks(context, mergers, size_ * problem_.kv_heads, [&](int64_t task, int) {
      merge_splits(members[task / problem_.kv_heads], task % problem_.kv_heads);
    });
  }

 private:
  static constexpr int kMaxSequences = 256;
  static constexpr int64_t kMaxSplitFloats = int64_t{2} << 20;

  struct Member {
    SequencePlan plan;
    int64_t entry;
    int64_t first_block;
    int64_t first_split_query;

    double block_cost() const {
      return static_cast<double>(plan.heads_per_block * plan.queries_per_block) *
             static_cast<double>(std::min(plan.keys_per_split, plan.keys.size()));
    }
  };

  int64_t floats_per_query() const { return SoftmaxStates::floats_per_query(problem_.dv); }

  // A sequence's split states are laid out as [split, kv_head, query].
  SoftmaxStates split_states(const Member& member, int64_t split, const Block& block) const {
    const int64_t head = split * member.plan.kv_heads + block.kv_heads.begin;
    return SoftmaxStates(split_states_, problem_.dv)
        .from(member.first_split_query + head * member.plan.queries + block.queries.begin);
  }

  void run_block(const Member& member, int64_t index, std::byte* scratch) const {
    const SequencePlan& plan = member.plan;
    const Sequence sequence(problem_, member.entry);
    const Block block = plan.block(index);
    const SoftmaxStates states =
        plan.splits > 1
            ? split_states(member, plan.split_of(index), block)
            : SoftmaxStates(reinterpret_cast<float*>(scratch + kernel_bytes_), problem_.dv);
    plan.kernel->run(sequence, block, HiddenValues::fast, states, scratch);
    if (sequence.may_hide_keys() && !all_finite(states, block.query_count(), problem_.dv)) {
      plan.kernel->run(sequence, block, HiddenValues::guarded, states, scratch);
    }
    if (plan.splits == 1) finish_queries(sequence, block, states, 1, 0);
  }

  void merge_splits(const Member& member, int64_t kv_head) const {
    const SequencePlan& plan = member.plan;
    if (plan.splits == 1) return;
    const Block head{{kv_head, kv_head + 1}, {0, plan.queries}, plan.keys};
    finish_queries(Sequence(problem_, member.entry), head, split_states(member, 0, head),
                   plan.splits, plan.kv_heads * plan.queries);
  }

  const AttentionProblem& problem_;
  int workers_;
  std::array<Member, kMaxSequences> members_;
  int size_ = 0;
  int64_t block_queries_ = 0;
  int64_t split_queries_ = 0;
  int64_t kernel_bytes_ = 0;
  float* split_states_ = nullptr;
};

}  // namespace

void run_attention(const AttentionProblem& problem, Context& context, KernelChoice choose) {
  check_batching("attention", problem);
  const double nanoseconds = estimate_nanoseconds(problem);
  const int workers = workers_for(context, nanoseconds);
  // Several blocks for each thread even out unequal blocks and unequal cores.
  const int blocks_per_worker = workers > 1 && nanoseconds / workers > 1e6 ? 2 : 1;
  const int64_t entries = element_count(problem.batch);
  for (int64_t entry = 0; entry < entries;) {
    Wave wave(problem, workers);
    for (; entry < entries && !wave.is_full(); ++entry) {
      const Sequence sequence(problem, entry);
      if (sequence.rows == 0) continue;
      const double share =
          estimate_nanoseconds(problem, sequence.rows, sequence.keys) / nanoseconds;
      const auto wanted_blocks = static_cast<int64_t>(share * workers * blocks_per_worker + 0.99);
      const BlockKernel& kernel = choose(problem, sequence.query_count());
      wave.add(entry, plan_sequence(sequence, kernel, std::max<int64_t>(wanted_blocks, 1)));
    }
    wave.run(context);
  }
}

TW_TARGET_END
