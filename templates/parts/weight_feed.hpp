// How the persistent kernel's weights reach its stages: by TMA, with any scales or zeros beside them by cp.async.
#pragma once

#include "parts/wgmma_forms.hpp"

namespace moejit::device {

/// One warp runs it. Its lanes stay together, which lets ptxas keep the whole loop in uniform registers.
template <class Layer, class Shape>
class WeightFeed {
  using Up = Gemm<Layer, true>;
  using Queue = JobQueue<Layer, Shape>;
  static constexpr bool foreign = Layer::weight_layout != WeightLayout::own;
  /// L2 fetches 256 bytes of a row for several steps. Once it is full, lines to be evicted first do not last so long.
  static constexpr bool returns_to_lines = Layer::weight_layout == WeightLayout::wna16;
  /// A step takes 128 bytes of each row, and DRAM delivers more where it is asked for two such lines at once.
  static constexpr bool pairs_steps = !is_packed(Layer::weights) && !Layer::transposed && Shape::stages > 3;
  static constexpr bool copies_terms = foreign || Up::block_scaled;

 public:
  /// On a stage's `full` barrier.
  static constexpr int arrivals = copies_terms ? 33 : 1;

  /// Memory would idle while the tokens are routed and sorted, so the first experts' weights are fetched on the chance
  /// that they are chosen.
  static MOEJIT_DEVICE void warm_l2(const Args& args) {
    constexpr int piece = 4096;
    constexpr i64 expert_bytes =
        foreign ? i64{Up::columns} * Up::depth * packing_of<Layer>.code_bits() / 8 : Up::expert_bytes;
    const i64 copied_meanwhile = Shape::permutes_k ? i64{4} * args.tokens * Up::depth : 0;
    const i64 bytes =
        smaller<i64>(Layer::local_experts * expert_bytes, (args.tokens > 32 ? 12 << 20 : 6 << 20) - copied_meanwhile);
    const int offset = (ptx::thread_index() * ptx::block_count() + ptx::block_index()) * piece;
    if (offset + piece <= bytes) ptx::prefetch_run_to_l2(static_cast<const u8*>(args.gate_up) + offset, piece);
  }

  template <class Ring>
  static MOEJIT_DEVICE void run(const Args& args, const TensorMaps& maps, Queue& queue, Ring ring, int output_stages) {
    queue.for_each([&](const Job& job, auto /*position*/) {
      WeightOrigin origin;
      const float* block_scales = nullptr;
      int blocks = 0;
      Queue::with_gemm(job, [&]<class G>(G /*gemm*/) {
        const typename G::Window window = G::window(job.tile.expert);
        origin = {&maps.maps[(window.shared ? TensorMaps::shared_gate_up : TensorMaps::gate_up) + (G::up ? 0 : 1)],
                  window.matrix,
                  window.first_column + Queue::first_column(job),
                  window.first_k,
                  G::gated,
                  Layer::transposed && !window.shared,
                  Shape::blocks_per_ticket == 2 && job.tile.shares_weights,
                  ptx::l2_policy(job.tile.is_only_reader && !returns_to_lines)};
        if constexpr (G::block_scaled) {
          const int column = Queue::first_column(job) + lane_index() / 2 * 128 / G::halves;
          block_scales = G::scale_address(args, job.tile.expert, lane_index() % G::halves, column, 0);
          blocks = block_scales != nullptr ? ceil_div(window.depth, scale_block) : 0;
        }
      });
      const int steps = Queue::steps_of(job);
      MOEJIT_NO_UNROLL
      for (int step = 0; step < steps; ++step, ring.position.advance()) {
        if (step == larger(steps - Shape::stages, 0) && ptx::elect_one()) queue.ask_for_next();
        if (pairs_steps && job.tile.is_only_reader && !origin.shared && step % 2 == 0 && step + 1 < steps)
          ring.wait_until_next_is_empty();
        auto& stage = ring.wait_until_empty();
        const int k = step * Shape::depth;
        if (ptx::elect_one()) stage.weights.fetch(origin, k, ring.filling());
        if constexpr (foreign) {
          auto& holder = ring.holder_of_terms(k);
          if (k % holder.terms_depth == 0)
            holder.template copy_terms<32>(args.group_terms, origin.matrix, job.position.weight_tile, k, origin.policy);
        } else if constexpr (Up::block_scaled) {
          if (lane_index() < Shape::rows / 64)
            ptx::copy_word_async(&stage.block_scales[0][0] + lane_index(), block_scales + step, step < blocks);
        }
        if constexpr (copies_terms) ptx::arrive_after_copies(ring.filling());
      }
      if (!Queue::is_up(job)) ring.pass_over(output_stages, arrivals);
    });
    if constexpr (copies_terms) ptx::finish_copies();
  }
};

}  // namespace moejit::device
