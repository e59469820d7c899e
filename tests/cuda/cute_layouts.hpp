// What CuTe says of the fragments. It is compiled apart, with CUDA's real headers.
#pragma once

namespace cute_says {

// The place of a lane's value: row + 16·column in A and C, and column + 8·row in B.
int place_in_a(int lane, int value);
int place_in_b(int lane, int value);
int place_in_c(int lane, int value);

// The same for the 16-bit values of ldmatrix.x4: the eight at a lane's address, and those it gets.
int place_of_source(int lane, int value);
int place_of_result(bool transposed, int lane, int value);

}  // namespace cute_says
