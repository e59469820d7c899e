#include "core/workspace.hpp"

#include <sys/mman.h>

#include <new>

namespace tilewright {
namespace {

// A rare huge call must not pin its memory for the life of the thread.
constexpr int64_t kLargestKeptBuffer = int64_t{32} << 20;

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const int64_t lead = round_up(address, kHugePage) - address;
  madvise(static_cast<std::byte*>(data) + lead, round_down(bytes - lead, kHugePage), MADV_HUGEPAGE);
#endif
}

HostBuffer::HostBuffer(int64_t bytes) : size_(round_up(bytes + 1, kCacheLine)) {
  const auto allocate = [this] {
    data_.reset(static_cast<std::byte*>(std::aligned_alloc(kCacheLine, size_)));
  };
  allocate();
  if (const auto release = release_idle_memory.load(); !data_ && release != nullptr) {
    release();
    allocate();
  }
  if (!data_) throw std::bad_alloc();
  advise_huge_pages(data_.get(), size_);
}

Scratch::Scratch(Context& context, int64_t bytes) : state_(context.state()) {
  if (state_.buffers_in_use == state_.buffers.size()) state_.buffers.emplace_back();
  HostBuffer& buffer = state_.buffers[state_.buffers_in_use];
  if (buffer.size() <= bytes) {
    buffer = HostBuffer();  // Both at once may not fit.
    buffer = HostBuffer(bytes);
  }
  data_ = buffer.data();
  ++state_.buffers_in_use;
}

Scratch::~Scratch() {
  HostBuffer& buffer = state_.buffers[--state_.buffers_in_use];
  if (buffer.size() > kLargestKeptBuffer) buffer = HostBuffer();
}

}  // namespace tilewright
