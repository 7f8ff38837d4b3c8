// Selection by one team of lanes. Floats become integer keys, because a warp finds an integer maximum in one
// instruction.
#pragma once

#include "parts/team.hpp"

namespace moejit::device {

/// Keys order as their floats do. NaN ranks with -inf and -0 with +0. Key 0 is below them all, and marks what may not
/// be chosen.
MOEJIT_DEVICE u32 key_of(float value) {
  const u32 bits = ptx::float_bits(fmaxf(value + 0.0F, ptx::bits_float(0xFF800000)));
  return bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | 0x80000000);
}

MOEJIT_DEVICE float value_of(u32 key) { return ptx::bits_float((key & 0x80000000) != 0 ? key ^ 0x80000000 : ~key); }

template <int Lanes, int N>
MOEJIT_DEVICE u32 largest_key(const u32 (&keys)[N]) {
  u32 best = 0;
  MOEJIT_UNROLL
  for (int i = 0; i < N; ++i) best = larger(best, keys[i]);
  return Team<Lanes>::max(best);
}

// keys[i] belongs to index Lanes * i + lane, and lane r gets the r-th best index, ties to the lower one.

/// Two reductions a round.
template <int Lanes, int N>
MOEJIT_DEVICE int top_k_by_whole_keys(u32 (&keys)[N], int rounds) {
  const int lane = Team<Lanes>::lane();
  int mine = 0;
  MOEJIT_NO_UNROLL
  for (int round = 0; round < rounds; ++round) {
    u32 best = keys[0];
    int best_index = lane;
    MOEJIT_UNROLL
    for (int i = 1; i < N; ++i) {
      if (keys[i] > best) best_index = Lanes * i + lane;
      best = larger(best, keys[i]);
    }
    const int winner =
        static_cast<int>(~Team<Lanes>::max(best == Team<Lanes>::max(best) ? ~static_cast<u32>(best_index) : 0));
    MOEJIT_UNROLL
    for (int i = 0; i < N; ++i) keys[i] = winner - lane == Lanes * i ? 0 : keys[i];
    if (round == lane) mine = winner;
  }
  return mine;
}

/// With the index in place of a key's low bits, a round is one reduction. The keys of 16-bit floats lose nothing by it.
/// Others are ranked one round further, and again by whole keys if two neighbours differed only in the lost bits.
template <int Lanes, int Unrolled, int N>
MOEJIT_DEVICE int top_k(u32 (&keys)[N], int rounds, bool short_floats) {
  constexpr u32 index_mask = N * Lanes <= 64 ? 63 : N * Lanes <= 256 ? 255 : N * Lanes <= 512 ? 511 : 2047;
  const int lane = Team<Lanes>::lane();
  u32 tagged[N];
  MOEJIT_UNROLL
  for (int i = 0; i < N; ++i) tagged[i] = (keys[i] | index_mask) - (Lanes * i + lane);
  u32 winner = 0;
  u32 mine = index_mask;
  bool doubtful = false;
  MOEJIT_UNROLL_BY(Unrolled)
  for (int round = 0; round < rounds + (short_floats && Unrolled == 1 ? 0 : 1); ++round) {
    if (Unrolled > 1 && round == rounds && short_floats) break;
    // Subtracting the last winner wraps the keys below it round to the top, in order.
    u32 wrapped[N];
    MOEJIT_UNROLL
    for (int i = 0; i < N; ++i) wrapped[i] = tagged[i] - winner;
    const u32 next = winner + largest_key<Lanes>(wrapped);
    doubtful |= (next ^ winner) <= index_mask;
    winner = next;
    if (round == lane) mine = winner;
  }
  if constexpr (Lanes < 32) doubtful = ptx::ballot(doubtful) != 0;
  if (doubtful && !short_floats) return top_k_by_whole_keys<Lanes>(keys, rounds);
  return static_cast<int>(~mine & index_mask);
}

/// Clears the keys outside the best `Kept` of `Groups` runs of `Size` indices. A group's score is its best value, or
/// the sum of its best two.
template <int Lanes, int Groups, int Size, int Kept, bool SumOfTwo, int N>
MOEJIT_DEVICE void keep_best_groups(u32 (&keys)[N]) {
  const int lane = Team<Lanes>::lane();
  u32 scores[Groups];
  u32 mine = 0;
  MOEJIT_UNROLL
  for (int group = 0; group < Groups; ++group) {
    u32 first = 0;
    u32 second = 0;
    MOEJIT_UNROLL
    for (int i = group * Size / Lanes; i <= ((group + 1) * Size - 1) / Lanes; ++i) {
      const u32 key = static_cast<u32>(Lanes * i + lane - group * Size) < Size ? keys[i] : 0;
      second = larger(second, smaller(first, key));
      first = larger(first, key);
    }
    scores[group] = Team<Lanes>::max(first);
    if constexpr (SumOfTwo) {
      const bool is_best = first == scores[group];
      const bool tied = ptx::count_bits(Team<Lanes>::ballot(is_best)) > 1;
      const u32 runner_up = Team<Lanes>::max(is_best ? second : first);
      scores[group] = key_of(value_of(scores[group]) + value_of(tied ? scores[group] : runner_up));
    }
    if (lane == group) mine = scores[group];
  }
  int rank = 0;
  MOEJIT_UNROLL
  for (int group = 0; group < Groups; ++group) rank += scores[group] > mine || (scores[group] == mine && group < lane);
  const u32 kept = Team<Lanes>::ballot(rank < Kept);
  MOEJIT_UNROLL
  for (int i = 0; i < N; ++i) {
    if ((kept >> (static_cast<u32>(Lanes * i + lane) / Size % 32) & 1) == 0) keys[i] = 0;
  }
}

}  // namespace moejit::device
