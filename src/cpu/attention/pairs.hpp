// Rows of any dtype as the bfloat16 unit takes them: rounded, and two values to a word.
#pragma once

#include "cpu/tile/rows.hpp"

TW_TARGET_BEGIN

// Rows that cannot be read in place pass through this many rows of floats.
inline constexpr int64_t kStagedRows = kLanes;

// Word i of a row holds its values 2i and 2i + 1. Zeros pad the row to a whole vector.
void load_column_pairs(const Rows& rows, FloatRows tile, FloatRows staged);

// Row i of the tile holds the rows 2i and 2i + 1. Zeros pad both axes.
void load_row_pairs(const Rows& rows, FloatRows tile, FloatRows staged);

TW_TARGET_END
