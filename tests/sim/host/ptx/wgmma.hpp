// The simulator's templates/ptx/wgmma.hpp.
#pragma once

#include "ptx/thread.hpp"

#define MOEJIT_DEFINE_WGMMA_SUMS(...)
#define MOEJIT_DEFINE_SHARED_WGMMA(...)
#define MOEJIT_DEFINE_REGISTER_WGMMA(...)
#define MOEJIT_DEFINE_BYTE_WGMMA(...)

namespace moejit::device::ptx {

struct WgmmaOperands {
  Type type;
  int n;
  bool transpose_a;
  bool accumulate;
  u64 a;
  u64 b;

  friend bool operator==(const WgmmaOperands&, const WgmmaOperands&) = default;
};
/// One instruction, 32 bytes deep. A `fragment` that is not null takes the place of the descriptor `a`.
MOEJIT_SIMULATED void start_wgmma(void* d, const u32* fragment, const WgmmaOperands& operands, int widest);

MOEJIT_SIMULATED void wgmma_commit();

template <int MostTokens>
struct WgmmaSums {
  static void declare() {}
  static void clear() {}
  WgmmaSums() { __builtin_memset(blocks, 0xFF, sizeof blocks); }  // NaNs, for what an earlier job left
  void read(float (&sums)[2][MostTokens / 2]) const { __builtin_memcpy(sums, blocks, sizeof blocks); }
  float blocks[2][MostTokens / 2];
};

template <Type T, int MostTokens, bool Transposed>
struct SharedWgmma {
  static void start(WgmmaSums<MostTokens>& sums, u64 weights0, u64 weights1, u64 tokens, bool accumulate, int units) {
    const bool along_k = Transposed && 16 * (units - 1) == MostTokens;
    const bool transposed = Transposed && !along_k;
    for (u64 k = 0; k < 4; ++k) {
      for (int block = 0; block < 2; ++block) {
        const u64 weights = (block == 0 ? weights0 : weights1) + k * (transposed ? 128 : 2);
        start_wgmma(sums.blocks[block], nullptr,
                    {T, along_k ? MostTokens : 16 * units, transposed, accumulate || k > 0, weights, tokens + 2 * k},
                    MostTokens);
      }
    }
    wgmma_commit();
  }
};

template <Type T, int MostTokens>
struct RegisterWgmma {
  static void start(WgmmaSums<MostTokens>& sums, const u32 (&a)[2][4][4], u64 tokens, bool accumulate, int units) {
    for (u64 k = 0; k < 4; ++k) {
      for (int block = 0; block < 2; ++block) {
        start_wgmma(sums.blocks[block], a[block][k], {T, 16 * units, false, accumulate || k > 0, 0, tokens + 2 * k},
                    MostTokens);
      }
    }
    wgmma_commit();
  }
};

template <Type T>
struct ByteWgmma {
  static void start(u32* d, u64 tokens, u64 weights) {
    for (u64 k = 0; k < 4; ++k) start_wgmma(d, nullptr, {T, 128, false, k > 0, tokens + 2 * k, weights + 2 * k}, 128);
    wgmma_commit();
  }
};

MOEJIT_SIMULATED void wait_for_wgmma_groups(int pending);
template <int Pending>
void wgmma_wait() {
  wait_for_wgmma_groups(Pending);
}

inline void pin_register(u32& /*value*/) {}
template <int Registers>
void grow_registers() {}
template <int Registers>
void shrink_registers() {}

}  // namespace moejit::device::ptx
