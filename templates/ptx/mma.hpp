// Warp-level tensor core instructions. In a matrix load or store, lane 8 * i + r gives the address of row r of matrix
// i.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

template <bool Transpose>
MOEJIT_DEVICE void load_matrices(u32 (&m)[4], const void* shared_row) {
#define MOEJIT_LDMATRIX(suffix)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                             \
               : "r"(shared_address(shared_row))                                            \
               : "memory")
  if constexpr (Transpose) {
    MOEJIT_LDMATRIX(".trans");
  } else {
    MOEJIT_LDMATRIX("");
  }
#undef MOEJIT_LDMATRIX
}

template <bool Transpose>
MOEJIT_DEVICE void store_matrices(void* shared_row, const u32 (&m)[4]) {
#if MOEJIT_SM90_PTX
#define MOEJIT_STMATRIX(suffix)                                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared_row)), \
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])                               \
               : "memory")
  if constexpr (Transpose) {
    MOEJIT_STMATRIX(".trans");
  } else {
    MOEJIT_STMATRIX("");
  }
#undef MOEJIT_STMATRIX
#else
  static_assert(Transpose);
  const int lane = thread_index() % 32;
  MOEJIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    u32 turned;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(m[i]));
    const u32 address = shuffle(shared_address(shared_row), 8 * i + lane / 4) + 4 * (lane % 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(turned) : "memory");
  }
#endif
}

/// d[0..3] += a x b, in the m16n8k16 fragment layouts.
template <Type T>
MOEJIT_DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MOEJIT_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (T == Type::bf16) {
    MOEJIT_MMA("bf16");
  } else {
    MOEJIT_MMA("f16");
  }
#undef MOEJIT_MMA
}

}  // namespace moejit::device::ptx
