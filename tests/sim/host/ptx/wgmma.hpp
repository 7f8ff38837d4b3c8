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

template <Type T, int N>
struct Wgmma {
  template <bool TransposeA>
  static void start(float* d, u64 a, u64 b, bool accumulate) {
    start_wgmma(d, {T, N, TransposeA, accumulate, a, b});
  }
};

inline void wgmma_fence() {}
MOEJIT_SIMULATED void wgmma_commit();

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
