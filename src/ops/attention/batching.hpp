// Reads the three ways to store a batch of sequences: padded, packed and paged.
#pragma once

#include "ops/arguments.hpp"
#include "ops/attention/problem.hpp"
#include "ops/step.hpp"

namespace tilewright {

// Checks the offsets and the page table, and stores them. If there are any, they set the batch.
void read_batching(Arguments& check, const AttentionOptions& options, Batching& batching);

// For a batch that is final.
void read_lengths(Arguments& check, const AttentionOptions& options, Batching& batching);

// These put heads before rows in a tensor that is laid out like q, or like k.
TensorView arrange_rows(const Arguments& check, std::string_view name, const TensorView& view,
                        const Batching& batching);
TensorView arrange_keys(const Arguments& check, std::string_view name, const TensorView& view,
                        const Batching& batching);

// Takes the sizes of the cache from two arranged views, which must agree.
void read_pages(const Arguments& check, const TensorView& k, const TensorView& v,
                Batching& batching);

void list_batching(Step& step, Batching& batching);

}  // namespace tilewright
