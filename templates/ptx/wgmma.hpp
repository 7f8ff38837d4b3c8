// Warpgroup tensor core instructions (sm_90a). All 128 threads of a warpgroup make each call.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

/// Shared-memory descriptors of one stage: two blocks of 64 weight rows, and the tokens, all 64 deep.
struct StageDescriptors {
  u64 weights[2];  // M-major when transposed, else K-major
  u64 tokens;      // K-major
};

/// `start` fences, starts sums[b] = weights[b] x tokens (+ sums[b]) for at least `16 * units` tokens, and commits.
///
/// The token count is part of the instruction, with a register list for each, so the generator writes the text: a jump
/// into eight m64nNk16 instructions for each N. As one statement it compiles in half the time of a loop for each N.
/// Its operands after the sums are the three descriptors, accumulate, units - 1, transpose, and the weights' K step.
template <Type T, int MostTokens>
struct Wgmma;

#define MOEJIT_DEFINE_WGMMA(type, most_tokens, text, ...)                                                            \
  template <>                                                                                                        \
  struct moejit::device::ptx::Wgmma<moejit::device::Type::type, most_tokens> {                                       \
    template <bool Transposed>                                                                                       \
    static MOEJIT_DEVICE void start(float* d, float* e, const StageDescriptors& stage, bool accumulate, int units) { \
      asm volatile(text:__VA_ARGS__                                                                                  \
                   : "l"(stage.weights[0]), "l"(stage.weights[1]), "l"(stage.tokens), "r"(int{accumulate}),          \
                     "r"(units - 1), "n"(int{Transposed}), "n"(Transposed ? 128 : 2)                                 \
                   : "memory");                                                                                      \
    }                                                                                                                \
  };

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
