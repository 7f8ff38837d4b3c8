// Adds up the results of two blocks that have each taken half of K.
#pragma once

#include "parts/basics.hpp"
#include "ptx/number.hpp"
#include "ptx/pair.hpp"

namespace moejit::device {

/// Lives in shared memory. Each of the first `Threads` has two values.
template <int Threads>
class PairSum {
 public:
  /// Every thread calls it, and waits for both blocks.
  MOEJIT_DEVICE void open() {
    if (ptx::thread_index() == 0) {
      ptx::init_barrier(&mailed_, 1);
      if (ptx::rank_in_pair() == 0) ptx::arrive_expecting(&mailed_, sizeof mail_);
    }
    ptx::sync_pair();
  }

  /// The first block gets the sums.
  MOEJIT_DEVICE void add(float (&values)[2]) {
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      int* place = &mail_[i][ptx::thread_index()];
      if (ptx::rank_in_pair() == 1) {
        ptx::send_to(0, place, static_cast<int>(ptx::float_bits(values[i])), &mailed_);
      } else {
        values[i] += ptx::bits_float(static_cast<u32>(ptx::receive(place, &mailed_, 0)));
      }
    }
  }

 private:
  ptx::Barrier mailed_;
  int mail_[2][Threads];
};

}  // namespace moejit::device
