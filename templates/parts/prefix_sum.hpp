#pragma once

#include "parts/basics.hpp"

namespace moejit::device {

/// One warp's exclusive prefix sum of `Count` sizes, which stops growing at `most`. Returns the total.
template <int Count, class SizeOf>
MOEJIT_DEVICE int prefix_sum(int* starts, int most, SizeOf size_of) {
  constexpr int per_lane = ceil_div(Count, 32);
  const int first = lane_index() * per_lane;
  int sizes[per_lane];
  int end = 0;
  MOEJIT_UNROLL
  for (int i = 0; i < per_lane; ++i) {
    sizes[i] = first + i < Count ? size_of(first + i) : 0;
    end = smaller(end + sizes[i], most);
  }
  MOEJIT_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = ptx::shuffle(end, larger(lane_index() - distance, 0));
    if (lane_index() >= distance) end = smaller(end + before, most);
  }
  int start = ptx::shuffle(end, larger(lane_index() - 1, 0));
  if (lane_index() == 0) start = 0;
  MOEJIT_UNROLL
  for (int i = 0; i < per_lane; ++i) {
    if (first + i < Count) starts[first + i] = start;
    start = smaller(start + sizes[i], most);
  }
  return ptx::shuffle(end, 31);
}

}  // namespace moejit::device
