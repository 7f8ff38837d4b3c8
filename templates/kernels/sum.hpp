// Adds each token's slot outputs after the stream kernels. A thread makes eight columns.
#pragma once

#include "parts/token_sum.hpp"

namespace moejit::device {

template <class Layer, class Shape>
MOEJIT_DEVICE void sum(const Params& params) {
  using Sum = TokenSum<Layer, WideSlots<Layer>>;
  const u64 index = u64{Shape::threads} * ptx::block_index() + ptx::thread_index();
  ptx::let_next_kernel_start();
  Sum mine;
  mine.look_up(params, static_cast<int>(index / Sum::parts), static_cast<int>(index % Sum::parts));
  ptx::wait_for_previous_kernel();
  mine.store(params, mine.total(params));
}

}  // namespace moejit::device
