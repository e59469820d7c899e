// What the files of this folder offer one another.
#pragma once

#include "cuda/queue.cuh"

namespace tilewright::cuda {

inline constexpr int kPrefillQueries = 64;
void launch_prefill(const Queue& queue, const gpu::AttentionJob& job);

int decode_queries(const gpu::AttentionJob& job);
void launch_decode(const Queue& queue, const gpu::AttentionJob& job);

}  // namespace tilewright::cuda
