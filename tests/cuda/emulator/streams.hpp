// The emulated cards and their streams.
//
// Work is queued, and runs only when something waits for it. A stream is a card and any pointer.
// None waits for another unless an event says so, as with cudaStreamNonBlocking. So a missing wait
// gives a wrong result.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <string>

namespace emulator {

// The compute capability of each card, times ten. The second is too old for the back end.
inline std::array<int, 3> cards{80, 75, 90};

// The card whose context is the thread's current one, or null.
inline thread_local const int* context = nullptr;
// Those that have been given a context.
inline std::set<int> cards_in_use;  // NOLINT(bugprone-throwing-static-initialization)

void use_card(int card);
// A thread without a context gets one on card 0, as in CUDA.
int current_card();

// A place in a stream.
struct Mark {
  int card;
  const void* stream;
  std::int64_t items;
};

// These are for the current card.
void enqueue(const void* stream, std::function<void()> work);
Mark end_of(const void* stream);
void run_all_streams();

void run_until(const Mark& mark);

}  // namespace emulator
