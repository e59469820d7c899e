#include "scheduler.hpp"

#include <boost/context/fiber.hpp>
#include <cstring>
#include <memory>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {
namespace {

namespace context = boost::context;

enum class State : std::uint8_t { ready, waits_for_warp, waits_for_block, done };

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  context::fiber own;
  context::fiber scheduler;
  State state = State::done;
  std::vector<Copy> copies;
};

struct Warp {
  Lanes lanes{};
  int arrived = 0;
  void (*operation)(const Lanes&) = nullptr;
};

struct Grid {
  // Fibers serve one launch after another. They are never unwound, which sanitizers cannot follow.
  std::vector<Thread*> threads;
  std::vector<Thread*> stuck;
  std::array<Warp, 32> warps;
  std::vector<uint4> shared;
  const std::function<void()>* kernel = nullptr;
  std::string fault;
  bool is_backwards = false;
};

Grid& grid() {
  static Grid& instance = *new Grid;
  return instance;
}

Thread& current() { return *grid().threads[threadIdx.x]; }

void pause(State state) {
  Thread& thread = current();
  thread.state = state;
  thread.scheduler = std::move(thread.scheduler).resume();
}

Thread* make_thread() {
  auto* thread = new Thread;
  thread->own = {std::allocator_arg, context::fixedsize_stack(128 << 10),
                 [thread](context::fiber&& scheduler) -> context::fiber {
                   thread->scheduler = std::move(scheduler);
                   while (true) {
                     (*grid().kernel)();
                     pause(State::done);
                   }
                 }};
  return thread;
}

void run_warp(unsigned first, unsigned end) {
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (unsigned i = first; i < end; ++i) {
      threadIdx.x = grid().is_backwards ? end - 1 - (i - first) : i;
      Thread& thread = current();
      if (thread.state != State::ready) continue;
      thread.own = std::move(thread.own).resume();
      has_moved = true;
    }
  }
}

void run_block(unsigned count) {
  const auto threads = std::span(grid().threads).first(count);
  const unsigned warps = (count + kWarp - 1) / kWarp;
  if (!grid().shared.empty())
    std::memset(grid().shared.data(), 0xff, grid().shared.size() * sizeof(uint4));
  while (true) {
    for (Thread* thread : threads) thread->state = State::ready;
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned warp = grid().is_backwards ? warps - 1 - i : i;
      run_warp(warp * kWarp, std::min(count, (warp + 1) * kWarp));
    }
    const auto all_are = [&](State state) {
      return std::ranges::all_of(threads,
                                 [state](const Thread* thread) { return thread->state == state; });
    };
    if (all_are(State::done)) return;
    if (all_are(State::waits_for_block)) continue;
    grid().fault = "not all threads reached a barrier";
    grid().stuck.insert(grid().stuck.end(), grid().threads.begin(), grid().threads.end());
    grid().threads.clear();
    grid().warps = {};
    return;
  }
}

}  // namespace

std::string run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes,
                     const std::function<void()>& kernel) {
  if (blocks == 0 || threads == 0 || threads > 1024) return "invalid configuration";
  while (grid().threads.size() < threads) grid().threads.push_back(make_thread());
  grid().shared = std::vector<uint4>((shared_bytes + sizeof(uint4) - 1) / sizeof(uint4));
  grid().kernel = &kernel;
  grid().fault.clear();
  gridDim.x = blocks;
  blockDim.x = threads;
  for (unsigned i = 0; i < blocks && grid().fault.empty(); ++i) {
    blockIdx.x = grid().is_backwards ? blocks - 1 - i : i;
    run_block(threads);
  }
  return grid().fault;
}

void turn_round() { grid().is_backwards = !grid().is_backwards; }

std::byte* shared_memory() { return reinterpret_cast<std::byte*>(grid().shared.data()); }

void sync_block() { pause(State::waits_for_block); }

void sync_warp(void* own, void (*operation)(const Lanes&)) {
  Warp& warp = grid().warps[threadIdx.x / kWarp];
  if (warp.arrived > 0 && warp.operation != operation)
    grid().fault = "a warp's lanes reached different instructions";
  warp.operation = operation;
  warp.lanes[threadIdx.x % kWarp] = own;
  if (++warp.arrived < kWarp) return pause(State::waits_for_warp);
  warp.arrived = 0;
  if (grid().fault.empty()) operation(warp.lanes);
  for (unsigned lane = 0; lane < kWarp; ++lane)
    grid().threads[threadIdx.x / kWarp * kWarp + lane]->state = State::ready;
}

void start_copy(void* to, const void* from, int bytes) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % 16 != 0) {
    grid().fault = "misaligned address";
  }
  std::memset(to, 0xff, 16);
  current().copies.push_back({to, from, bytes});
}

void finish_copies() {
  for (const Copy& copy : current().copies) {
    std::memset(copy.to, 0, 16);
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  current().copies.clear();
}

}  // namespace emulator
