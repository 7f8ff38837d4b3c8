// The simulator's templates/ptx/wgmma.hpp.
#pragma once

#include "ptx/thread.hpp"

#define MOEJIT_DEFINE_WGMMA(...)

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
MOEJIT_SIMULATED void start_wgmma(float* d, const WgmmaOperands& operands);

MOEJIT_SIMULATED void wgmma_commit();

struct StageDescriptors {
  u64 weights[2];
  u64 tokens;
};

template <Type T, int MostTokens>
struct Wgmma {
  template <bool Transposed>
  static void start(float* d, float* e, const StageDescriptors& stage, bool accumulate, int units) {
    for (u64 k = 0; k < 4; ++k) {
      for (int block = 0; block < 2; ++block) {
        start_wgmma(block == 0 ? d : e, {T, 16 * units, Transposed, accumulate || k > 0,
                                         stage.weights[block] + k * (Transposed ? 128 : 2), stage.tokens + 2 * k});
      }
    }
    wgmma_commit();
  }
};

MOEJIT_SIMULATED void wait_for_wgmma_groups(int pending);
template <int Pending>
void wgmma_wait() {
  wait_for_wgmma_groups(Pending);
}

inline void pin_register(float& /*value*/) {}
template <int Registers>
void grow_registers() {}
template <int Registers>
void shrink_registers() {}

}  // namespace moejit::device::ptx
