// Warpgroup tensor core instructions (sm_90a). All 128 threads of a warpgroup make each call.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

/// Starts d[0 .. N/2) = a x b (+ d) for m64nNk16, from two shared-memory descriptors. `b` is K-major; `a` is M-major
/// when `TransposeA`. Each N has its own register list, so the generator defines the ones that a kernel needs.
template <Type T, int N>
struct Wgmma;

#define MOEJIT_DEFINE_WGMMA(type, n, instruction, accumulate_operand, ...)                           \
  template <>                                                                                        \
  struct moejit::device::ptx::Wgmma<moejit::device::Type::type, n> {                                 \
    template <bool TransposeA>                                                                       \
    static MOEJIT_DEVICE void start(float* d, u64 a, u64 b, bool accumulate) {                       \
      asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " accumulate_operand ", 0;\n" instruction "\n}" \
                   : __VA_ARGS__                                                                     \
                   : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{TransposeA}));                    \
    }                                                                                                \
  };

MOEJIT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOEJIT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
MOEJIT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of an accumulator across the wgmma calls around this one.
MOEJIT_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <int Registers>
MOEJIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
MOEJIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace moejit::device::ptx
