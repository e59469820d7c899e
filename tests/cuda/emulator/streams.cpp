#include "streams.hpp"

#include <deque>
#include <map>

namespace emulator {
namespace {

struct Stream {
  std::deque<std::function<void()>> waiting;
  std::int64_t started = 0;
};

auto& streams() {
  static auto& all = *new std::map<std::pair<int, const void*>, Stream>;
  return all;
}

}  // namespace

void use_card(int card) {
  context = &cards.at(card);
  cards_in_use.insert(card);
}

int current_card() {
  if (context == nullptr) use_card(0);
  return static_cast<int>(context - cards.data());
}

void enqueue(const void* stream, std::function<void()> work) {
  streams()[{current_card(), stream}].waiting.push_back(std::move(work));
}

Mark end_of(const void* stream) {
  const Stream& own = streams()[{current_card(), stream}];
  return {current_card(), stream, own.started + std::ssize(own.waiting)};
}

void run_until(const Mark& mark) {
  Stream& stream = streams()[{mark.card, mark.stream}];
  while (stream.started < mark.items) {
    const std::function<void()> work = std::move(stream.waiting.front());
    stream.waiting.pop_front();
    ++stream.started;
    work();
  }
}

void run_all_streams() {
  for (const auto& [name, stream] : streams()) {
    if (name.first == current_card()) run_until(end_of(name.second));
  }
}

}  // namespace emulator
