// What turns a tile's sums into results: scale, bias, activation and routing weight.
#pragma once

#include "parts/activation.hpp"
#include "parts/gemm.hpp"

namespace moejit::device {

/// Those of one output column.
template <class G>
class ColumnTerms {
 public:
  MOEJIT_DEVICE void load(const Args& args, int expert, int column) {
    smoothing_ = G::smoothing(args, expert, column);
    MOEJIT_UNROLL
    for (int half = 0; half < G::halves; ++half) {
      bias_[half] = G::bias(args, expert, half, column);
      if constexpr (G::row_scaled) {
        const float* scale = G::scale_address(args, expert, half, column, 0);
        scales_[half] = scale != nullptr ? G::scale_gain * *scale : 0.0F;
      }
    }
  }

  /// That lane's.
  [[nodiscard]] MOEJIT_DEVICE ColumnTerms shuffled(int lane) const {
    ColumnTerms other = *this;
    if constexpr (G::up && Layer::smoothing) other.smoothing_ = ptx::shuffle(smoothing_, lane);
    MOEJIT_UNROLL
    for (int half = 0; half < G::halves; ++half) {
      if constexpr (G::biased) other.bias_[half] = ptx::shuffle(bias_[half], lane);
      if constexpr (G::row_scaled) other.scales_[half] = ptx::shuffle(scales_[half], lane);
    }
    return other;
  }

  /// For a slot with this routing weight. Without a gate, `up_sum` is ignored.
  [[nodiscard]] MOEJIT_DEVICE float finish(int expert, float weight, float sum, float up_sum) const {
    const float factor = G::factor(expert, weight);
    float sums[2] = {sum, up_sum};
    MOEJIT_UNROLL
    for (int half = 0; half < G::halves; ++half) {
      if (G::row_scaled) sums[half] *= scales_[half];
      if (G::up || G::biased) sums[half] *= G::up ? G::sum_gain * factor : G::sum_gain;
      if (G::biased) sums[half] += bias_[half];
    }
    if (!G::up) return sums[0] * (G::biased ? factor : G::sum_gain * factor);
    return activate<Layer>(sums[0], sums[1]) * smoothing_ * (Layer::gemm_only ? weight : 1.0F);
  }

 private:
  using Layer = typename G::Layer;

  float bias_[G::halves];
  float scales_[G::halves];
  float smoothing_;
};

}  // namespace moejit::device
