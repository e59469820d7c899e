#include "result_pool.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include "core/workspace.hpp"

namespace tilewright::python {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kMostIdleBytes = int64_t{1} << 30;
constexpr std::size_t kMostIdleBlocks = 4;

class Block {
 public:
  explicit Block(int64_t size)
      : bytes(size),
        mapping_(mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    advise_huge_pages(data(), bytes);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(mapping_, bytes + kHugePage); }

  void* data() const {
    return static_cast<std::byte*>(mapping_) +
           (-reinterpret_cast<std::intptr_t>(mapping_) & (kHugePage - 1));
  }

  int64_t bytes;

 private:
  void* mapping_;
};

std::mutex idle_mutex;

// The newest first. It is never destroyed because results may outlive it.
std::deque<std::unique_ptr<Block>>& idle_blocks() {
  static auto* const blocks = new std::deque<std::unique_ptr<Block>>;
  return *blocks;
}

std::unique_ptr<Block> map_block(int64_t bytes) {
  try {
    return std::make_unique<Block>(bytes);
  } catch (const std::bad_alloc&) {
    empty_result_pool();  // Idle blocks count against a limit on the address space.
    return std::make_unique<Block>(bytes);
  }
}

void give_back(void* pointer) noexcept {
  std::unique_ptr<Block> block(static_cast<Block*>(pointer));
#ifdef MADV_FREE
  // The system may then take the pages if it is short. For a small block that costs too much time.
  if (block->bytes > 32 * kHugePage) madvise(block->data(), block->bytes, MADV_FREE);
#endif
  const std::lock_guard lock(idle_mutex);
  auto& idle = idle_blocks();
  idle.push_front(std::move(block));
  int64_t total = 0;
  std::size_t kept = 0;
  while (kept < std::min(idle.size(), kMostIdleBlocks) &&
         (total += idle[kept]->bytes) <= kMostIdleBytes)
    ++kept;
  idle.resize(kept);
}

// Null if none is of about that size.
std::unique_ptr<Block> take_idle_block(int64_t bytes) {
  const std::lock_guard lock(idle_mutex);
  auto& idle = idle_blocks();
  const auto fitting = std::ranges::find_if(idle, [bytes](const auto& block) {
    return block->bytes >= bytes && block->bytes <= bytes + bytes / 4;
  });
  if (fitting == idle.end()) return nullptr;
  std::unique_ptr<Block> block = std::move(*fitting);
  idle.erase(fitting);
  return block;
}

}  // namespace

void empty_result_pool() {
  const std::lock_guard lock(idle_mutex);
  idle_blocks().clear();
}

nanobind::capsule take_result_memory(int64_t bytes, void*& data) {
  release_idle_memory = empty_result_pool;
  bytes = round_up(bytes, kHugePage);
  std::unique_ptr<Block> block = take_idle_block(bytes);
  if (!block) block = map_block(bytes);
  data = block->data();
  return {block.release(), give_back};
}

}  // namespace tilewright::python
