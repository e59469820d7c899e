// Buffers, and the pool that tensors come from. Only device.cpp includes this.
#pragma once

#include <bit>
#include <map>

#include "vulkan/adapter.hpp"
#include "vulkan/memory_types.hpp"

namespace tilewright::vulkan {

struct Buffer {
  Buffer(const Adapter& adapter, const vk::raii::Device& device, int64_t bytes, Place place)
      : handle(device, {{}, static_cast<vk::DeviceSize>(bytes), kUsage}) {
    const std::uint32_t flags = allocate(adapter, device, place);
    handle.bindMemory(*memory, 0);
    address = device.getBufferAddress({*handle});
    if (place == Place::device || (flags & kMappable) != kMappable) return;
    mapped = static_cast<std::byte*>(memory.mapMemory(0, VK_WHOLE_SIZE));
    is_cached = (flags & kHostCached) != 0;
  }

  static constexpr auto kUsage =
      vk::BufferUsageFlagBits::eStorageBuffer | vk::BufferUsageFlagBits::eShaderDeviceAddress |
      vk::BufferUsageFlagBits::eTransferSrc | vk::BufferUsageFlagBits::eTransferDst;
  vk::raii::DeviceMemory memory = nullptr;
  vk::raii::Buffer handle;
  gpu::Address address = 0;
  std::byte* mapped = nullptr;
  bool is_cached = false;  // The host reads other mapped memory very slowly.

 private:
  // From the best type that has room. Returns that type's flags.
  std::uint32_t allocate(const Adapter& adapter, const vk::raii::Device& device, Place place) {
    const vk::MemoryRequirements needs = handle.getMemoryRequirements();
    const auto all = adapter.physical.getMemoryProperties();
    std::vector<std::uint32_t> types(all.memoryTypeCount);
    for (std::uint32_t i = 0; i < types.size(); ++i) {
      const bool fits = (needs.memoryTypeBits >> i & 1U) != 0 &&
                        needs.size <= all.memoryHeaps[all.memoryTypes[i].heapIndex].size;
      if (fits) types[i] = static_cast<std::uint32_t>(all.memoryTypes[i].propertyFlags);
    }
    const vk::MemoryAllocateFlagsInfo addressable(vk::MemoryAllocateFlagBits::eDeviceAddress);
    for (const std::uint32_t type : rank_memory_types(types, place)) {
      try {
        memory = {device, vk::MemoryAllocateInfo(needs.size, type).setPNext(&addressable)};
        return types[type];
      } catch (const vk::OutOfDeviceMemoryError&) {
        continue;
      }
    }
    throw std::bad_alloc();
  }
};

// Drivers allow few allocations and make them slowly. So small blocks are cut from slabs, and freed
// blocks wait for the next request of their size.
class Pool {
 public:
  Pool(const Adapter& adapter, const vk::raii::Device& device)
      : adapter_(adapter), device_(device) {}

  void* take(int64_t bytes) {
    if (bytes > adapter_.largest_buffer) throw std::bad_alloc();
    // At most an eighth is wasted.
    const auto step = static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
    bytes = std::min(round_up(bytes, std::max(step, kAlignment)), adapter_.largest_buffer);
    gpu::Address address = 0;
    if (const auto idle = idle_.find(bytes); idle != idle_.end()) {
      address = idle->second;
      idle_.erase(idle);
      idle_bytes_ -= bytes > kLargestInSlab ? bytes : 0;
    } else if (bytes > kLargestInSlab) {
      address = add_buffer(bytes);
    } else {
      if (slab_left_ < bytes) {
        slab_next_ = add_buffer(kSlabBytes);
        slab_left_ = kSlabBytes;
      }
      address = std::exchange(slab_next_, slab_next_ + bytes);
      slab_left_ -= bytes;
    }
    sizes_[address] = bytes;
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  void give_back(void* memory) {
    const auto block = sizes_.extract(reinterpret_cast<gpu::Address>(memory));
    idle_.emplace(block.mapped(), block.key());
    idle_bytes_ += block.mapped() > kLargestInSlab ? block.mapped() : 0;
  }

  bool has_too_much_idle() const { return idle_bytes_ > kMostIdleBytes; }

  // No recorded work may be left.
  void free_idle() {
    const auto first_large = idle_.upper_bound(kLargestInSlab);
    for (auto idle = first_large; idle != idle_.end(); ++idle) buffers_.erase(idle->second);
    idle_.erase(first_large, idle_.end());
    idle_bytes_ = 0;
  }

  // The buffer that holds an address, and the offset within it.
  std::pair<const Buffer&, int64_t> locate(const void* memory) const {
    const auto address = reinterpret_cast<gpu::Address>(memory);
    const auto after = buffers_.upper_bound(address);
    if (after == buffers_.begin())
      fail<ValueError>("vulkan", "a view must lie in a Tensor of its device");
    const Buffer& buffer = std::prev(after)->second;
    return {buffer, static_cast<int64_t>(address - buffer.address)};
  }

 private:
  static constexpr int64_t kAlignment = 256;
  static constexpr int64_t kLargestInSlab = 1 << 20;
  static constexpr int64_t kSlabBytes = 16 << 20;
  static constexpr int64_t kMostIdleBytes = int64_t{1} << 30;

  gpu::Address add_buffer(int64_t bytes) {
    constexpr int64_t kOutsideThePool = 2;  // For jobs and staging.
    if (std::ssize(buffers_) + kOutsideThePool >= adapter_.most_buffers) throw std::bad_alloc();
    Buffer buffer(adapter_, device_, bytes, adapter_.shares_memory ? Place::shared : Place::device);
    const gpu::Address address = buffer.address;
    buffers_.emplace(address, std::move(buffer));
    return address;
  }

  const Adapter& adapter_;
  const vk::raii::Device& device_;
  std::map<gpu::Address, Buffer> buffers_;
  std::map<gpu::Address, int64_t> sizes_;  // Of the blocks in use.
  std::multimap<int64_t, gpu::Address> idle_;
  int64_t idle_bytes_ = 0;  // In whole buffers.
  gpu::Address slab_next_ = 0;
  int64_t slab_left_ = 0;
};

}  // namespace tilewright::vulkan
