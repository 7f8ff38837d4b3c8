// The simulator's templates/ptx/mma.hpp.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

MOEJIT_SIMULATED void load_four_matrices(u32* m, const void* shared_row, bool transpose);
template <bool Transpose>
void load_matrices(u32 (&m)[4], const void* shared_row) {
  load_four_matrices(m, shared_row, Transpose);
}

MOEJIT_SIMULATED void store_four_matrices(void* shared_row, const u32* m, bool transpose);
template <bool Transpose>
void store_matrices(void* shared_row, const u32 (&m)[4]) {
  store_four_matrices(shared_row, m, Transpose);
}

MOEJIT_SIMULATED void multiply_fragments(Type type, float* d, const u32* a, u32 b0, u32 b1);
template <Type T>
void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  multiply_fragments(T, d, a, b0, b1);
}

}  // namespace moejit::device::ptx
