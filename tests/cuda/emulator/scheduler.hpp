// Runs a CUDA grid on the host, with one fiber for each thread of a block.
//
// Each warp runs as far ahead as it can, and each synchronisation reverses the order of blocks,
// warps and lanes. So a missing barrier or an order that matters gives a wrong or a changing
// result.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string>

namespace emulator {

inline constexpr int kWarp = 32;

// Returns what went wrong, or nothing.
std::string run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes,
                     const std::function<void()>& kernel);

void turn_round();

// On the heap, so that AddressSanitizer sees its ends. Every block finds it full of NaN.
std::byte* shared_memory();

void sync_block();

// Waits for the whole warp. The last lane to come calls `operation` on what all of them brought.
using Lanes = std::array<void*, kWarp>;
void sync_warp(void* own, void (*operation)(const Lanes&));

// The copy is made as late as it may be, and until then its destination is NaN.
void start_copy(void* to, const void* from, int bytes);
void finish_copies();

}  // namespace emulator
