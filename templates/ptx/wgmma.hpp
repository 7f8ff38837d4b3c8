// Warpgroup tensor core instructions (sm_90a). All 128 threads of a warpgroup make each call.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

/// The sums of 16-bit products while wgmma adds to them: two blocks of 64 weight rows by `MostTokens`. They are PTX
/// registers that only assembly names, since the optimiser is slow over so many operands that live through loops.
///
///   declare  first of all in the kernel, where no optimisation can repeat it
///   clear    once before the first product: ptxas 12.4 serialises wgmma on registers that start undefined
///   read     after a product's last wait
template <int MostTokens>
struct WgmmaSums;

#define MOEJIT_DEFINE_WGMMA_SUMS(most_tokens, clear_text, read_text, ...)                                         \
  template <>                                                                                                     \
  struct moejit::device::ptx::WgmmaSums<most_tokens> {                                                            \
    static MOEJIT_DEVICE void declare() { asm volatile(".reg .f32 sum<" #most_tokens ">;"); }                     \
    static MOEJIT_DEVICE void clear() { asm volatile(clear_text); }                                               \
    MOEJIT_DEVICE void read(float (&sums)[2][(most_tokens) / 2]) const { asm volatile(read_text : __VA_ARGS__); } \
  };

// The token count is part of the instruction, with a register list for each, so the generator writes the text: a jump
// into a stage's instructions for each N. As one statement it compiles in half the time of a loop for each N.
//
// Every form's `start` fences, multiplies one stage, for at least `16 * units` tokens where it takes `units`, and
// commits. Tokens are K-major rows of 128 bytes, with the 128-byte swizzle. A kernel defines the one form that it uses.

/// sums[b] = weights[b] x tokens (+ sums[b]) for two blocks of 64 rows of 16-bit weights in shared memory, which are
/// M-major when transposed. There, one unit more than the most stands for K-major weights by all the tokens.
template <Type T, int MostTokens, bool Transposed>
struct SharedWgmma;

#define MOEJIT_DEFINE_SHARED_WGMMA(type, most_tokens, transposed, text)                                               \
  template <>                                                                                                         \
  struct moejit::device::ptx::SharedWgmma<moejit::device::Type::type, most_tokens, transposed> {                      \
    static MOEJIT_DEVICE void start(WgmmaSums<most_tokens>&, u64 weights0, u64 weights1, u64 tokens, bool accumulate, \
                                    int units) {                                                                      \
      asm volatile(text::"l"(tokens), "r"(units - 1), "r"(int{accumulate}), "l"(weights0), "l"(weights1) : "memory"); \
    }                                                                                                                 \
  };

/// The same with the weights in registers: a[b][j] is block b's fragment for K from 16 j, laid out as for mma.sync,
/// each warp with its own 16 rows. They must not change before the wait.
template <Type T, int MostTokens>
struct RegisterWgmma;

#define MOEJIT_FRAGMENT(a) "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3])
#define MOEJIT_FRAGMENTS(a) \
  MOEJIT_FRAGMENT((a)[0]), MOEJIT_FRAGMENT((a)[1]), MOEJIT_FRAGMENT((a)[2]), MOEJIT_FRAGMENT((a)[3])
#define MOEJIT_DEFINE_REGISTER_WGMMA(type, most_tokens, text)                                                      \
  template <>                                                                                                      \
  struct moejit::device::ptx::RegisterWgmma<moejit::device::Type::type, most_tokens> {                             \
    static MOEJIT_DEVICE void start(WgmmaSums<most_tokens>&, const u32 (&a)[2][4][4], u64 tokens, bool accumulate, \
                                    int units) {                                                                   \
      asm volatile(text::"l"(tokens), "r"(units - 1), "r"(int{accumulate}), MOEJIT_FRAGMENTS(a[0]),                \
                   MOEJIT_FRAGMENTS(a[1])                                                                          \
                   : "memory");                                                                                    \
    }                                                                                                              \
  };

/// d = tokens x weights for 64 tokens and 128 K-major weight rows, 128 deep, both e4m3 or both int8. `d` gets the bits
/// of fp32 or int32 sums.
template <Type T>
struct ByteWgmma;

#define MOEJIT_DEFINE_BYTE_WGMMA(type, text, ...)                            \
  template <>                                                                \
  struct moejit::device::ptx::ByteWgmma<moejit::device::Type::type> {        \
    static MOEJIT_DEVICE void start(u32* d, u64 tokens, u64 weights) {       \
      asm volatile(text:__VA_ARGS__ : "l"(tokens), "l"(weights) : "memory"); \
    }                                                                        \
  };

template <int Pending>
MOEJIT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of an accumulator across the wgmma calls around this one.
MOEJIT_DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int Registers>
MOEJIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
MOEJIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace moejit::device::ptx
