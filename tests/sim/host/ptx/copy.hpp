// The simulator's templates/ptx/copy.hpp.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

inline u64 l2_policy(bool /*evict_first*/) { return 0; }
inline u64 keeping_l2_policy() { return 0; }

MOEJIT_SIMULATED void copy_async(void* shared, u32 offset, const void* global, bool inside, u64 policy);
template <bool Widen>
void copy_async(void* shared, u32 offset, const void* global, bool inside, u64 policy) {
  copy_async(shared, offset, global, inside, policy);
}
template <bool Widen>
void copy_row_async(void* shared, u32 offset, const void* global, bool exists, bool inside) {
  if (exists) copy_async(shared, offset, global, inside, 0);
}
MOEJIT_SIMULATED void copy_word_async(void* shared, const void* global, bool inside);
MOEJIT_SIMULATED void commit_copies();

MOEJIT_SIMULATED void wait_for_copy_groups(int pending);
template <int Pending>
void wait_for_copies() {
  wait_for_copy_groups(Pending);
}

inline void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
}

template <class T>
T* advanced(T* pointer, u32 count, u32 bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<u64>(pointer) + u64{count} * bytes);
}

inline void store_kept_in_l2(void* global, const u32 (&words)[4]) {
  struct alignas(16) Words {
    u32 of[4];
  };
  *static_cast<Words*>(global) = {words[0], words[1], words[2], words[3]};
}
MOEJIT_SIMULATED void discard_line(void* global);

inline void keep_alive(u32 /*value*/) {}
MOEJIT_SIMULATED void prefetch_to_l2(const void* global);
inline void prefetch_run_to_l2(const void* global, int bytes) {
  prefetch_to_l2(global);
  prefetch_to_l2(static_cast<const char*>(global) + bytes - 1);
}

}  // namespace moejit::device::ptx
