// The top-k op: the layer's router alone.
#pragma once

#include "ops/jobs.hpp"
#include "parts/router.hpp"

namespace moejit::device {

template <class Layer, class Shape>
MOEJIT_DEVICE void route_tokens(const TopKJob& job) {
  const int lane = Team<Shape::lanes>::lane();
  const int first_token = (ptx::block_index() * (Shape::threads / 32) + warp_index()) * (32 / Shape::lanes);
  const int own_token = first_token + lane_index() / Shape::lanes;
  // A team past the end repeats the last token, since the lanes of a warp must stay together.
  const int token = smaller(own_token, job.tokens - 1);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (first_token >= job.tokens) return;

  const bool is_padding = job.is_padding != nullptr && job.is_padding[token] != 0;
  TokenRouter<Layer, TopKJob, Shape::lanes> router(job, token);
  const int id = router.select();
  const float weight = router.weigh(id);
  if (lane >= Layer::top_k || own_token >= job.tokens) return;
  report_choice(job, token, is_padding ? -1 : id, is_padding ? 0.0F : weight, lane);
  if (job.slot_numbers.data != nullptr) {
    static_cast<int*>(job.slot_numbers.data)[token * job.slot_numbers.stride + lane] =
        job.choice_major ? lane * job.tokens + token : token * Layer::top_k + lane;
  }
}

}  // namespace moejit::device
