// Asynchronous 16-byte copies from global to shared memory, and L2 hints.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

/// An L2 policy. Weights that are read once are evicted first, so that they do not push out what is read again.
MOEJIT_DEVICE u64 l2_policy(bool evict_first) {
  u64 policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

/// What is written with this one is evicted last.
MOEJIT_DEVICE u64 keeping_l2_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Hides how an address was made, with a mask that changes nothing. Otherwise the compiler folds each copy's constant
/// offset into the swizzle, at a register a copy; and ptxas before 13.4 splits off the address's uniform part, which
/// beside an L2 policy it encodes as an illegal instruction.
MOEJIT_DEVICE u32 opaque_shared_address(void* shared) {
  u32 address;
  asm("and.b32 %0, %1, 0x3FFFFFF;" : "=r"(address) : "r"(shared_address(shared)));
  return address;
}

#define MOEJIT_WITH_WIDENING(before, after, ...)                    \
  if constexpr (Widen) {                                            \
    asm volatile(before ".L2::256B" after::__VA_ARGS__ : "memory"); \
  } else {                                                          \
    asm volatile(before after::__VA_ARGS__ : "memory");             \
  }

/// Copies to `offset` bytes past `shared`. Where `inside` is false it writes zeros and does not read `global`.
/// With `Widen`, L2 fetches 256 bytes at a time, which DRAM delivers 5% faster than scattered lines.
template <bool Widen>
MOEJIT_DEVICE void copy_async(void* shared, u32 offset, const void* global, bool inside, u64 policy) {
  MOEJIT_WITH_WIDENING("cp.async.cg.shared.global.L2::cache_hint", " [%0], [%1], 16, %2, %3;",
                       "r"(opaque_shared_address(shared) + offset), "l"(global), "r"(inside ? 16 : 0), "l"(policy));
}

/// The same with L2's usual policy. Unless the row `exists` it does nothing.
template <bool Widen>
MOEJIT_DEVICE void copy_row_async(void* shared, u32 offset, const void* global, bool exists, bool inside) {
  MOEJIT_WITH_WIDENING("{\n.reg .pred exists;\nsetp.ne.s32 exists, %2, 0;\n@exists cp.async.cg.shared.global",
                       " [%0], [%1], 16, %3;\n}", "r"(opaque_shared_address(shared) + offset), "l"(global),
                       "r"(int{exists}), "r"(inside ? 16 : 0));
}
#undef MOEJIT_WITH_WIDENING

/// Four bytes. Where `inside` is false it writes zero and does not read `global`. It goes through L1, so what another
/// block wrote in this launch must first have been acquired.
MOEJIT_DEVICE void copy_word_async(void* shared, const void* global, bool inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(inside ? 4 : 0)
               : "memory");
}

MOEJIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until no more than `Pending` of this thread's committed groups are in flight.
template <int Pending>
MOEJIT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// A thread must not exit with copies in flight.
MOEJIT_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Adds `count * bytes` in one instruction. Written in C++, ptxas takes three where many rows share the pointer, and
/// for many pointers holds one offset, which it adds at each use.
template <class T>
MOEJIT_DEVICE T* advanced(T* pointer, u32 count, u32 bytes) {
  asm("{\n.reg .u32 low, high;\nmov.b64 {low, high}, %0;\n"
      "mad.lo.cc.u32 low, %1, %2, low;\nmadc.hi.u32 high, %1, %2, high;\n"
      "mov.b64 %0, {low, high};\n}"
      : "+l"(pointer)
      : "r"(count), "r"(bytes));
  return pointer;
}

/// Stores 16 bytes, which L2 evicts last.
MOEJIT_DEVICE void store_kept_in_l2(void* global, const u32 (&words)[4]) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(keeping_l2_policy()));
}

/// Lets L2 drop 128 aligned bytes without writing them back. Their contents are undefined afterwards.
MOEJIT_DEVICE void discard_line(void* global) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory"); }

/// A multiple of 16 bytes, aligned to 16 (sm_90).
MOEJIT_DEVICE void prefetch_run_to_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

/// Does nothing that shows, but needs `value`, so that the loads behind it are not dropped.
MOEJIT_DEVICE void keep_alive(u32 value) {
  asm volatile("{\n.reg .pred rare;\nsetp.eq.u32 rare, %0, 1;\n@rare nanosleep.u32 0;\n}" ::"r"(value));
}

/// Fetches the line that holds `global`, which must be a valid address.
MOEJIT_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace moejit::device::ptx
