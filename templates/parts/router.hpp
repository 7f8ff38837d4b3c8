// One warp routes one token: score, selection bias, groups, top-k, normalise, scale. Lane j ends with choice j.
#pragma once

#include "parts/layer.hpp"
#include "parts/table.hpp"
#include "parts/top_k.hpp"

namespace moejit::device {

/// Takes the caller's ids and weights where there are any. A kernel can act on the ids before it asks for the weights.
template <class Layer>
class TokenRouter {
 public:
  MOEJIT_DEVICE TokenRouter(const Args& args, int token) : args_(args), token_(token) {}

  /// Only the first `rounds` choices are found.
  [[nodiscard]] MOEJIT_DEVICE int select(int rounds = Layer::top_k) {
    if (args_.ids.data != nullptr) return load_index(args_.ids, token_, smaller(lane_index(), Layer::top_k - 1));
    logits_.load(args_.logits, token_);
    return Layer::hash_routing ? look_up() : rank(rounds);
  }

  [[nodiscard]] MOEJIT_DEVICE float weigh(int id) {
    if (args_.ids.data != nullptr) return load_float(args_.weights, token_, smaller(lane_index(), Layer::top_k - 1));
    const bool chosen = lane_index() < Layer::top_k && is_index(id, Layer::experts);
    const float logit = chosen ? load_float(args_.logits, token_, id) : 0.0F;
    float scale = Layer::routed_scale;
    if (kind == Router::gemma4 && chosen) scale *= load_float(args_.expert_scales, 0, id);
    if constexpr (kind == Router::sparsemixer) return share_among_close_logits(id, logit) * scale;
    if constexpr (softmax_sees_all && !Layer::selection_bias) prepare_softmax();
    if constexpr (score_kind == Score::softmax && !softmax_sees_all) largest_logit_ = ptx::shuffle(logit, 0);
    float weight = chosen ? score(logit) : 0.0F;
    if constexpr (normalizes) weight *= ptx::fast_reciprocal(divisor(warp_sum(weight)));
    return weight * scale;
  }

 private:
  enum class Score { softmax, sigmoid, sqrt_softplus };
  using Row = WarpRow<Layer::experts>;
  static constexpr int per_lane = Row::per_lane;
  static constexpr Router kind = Layer::router;
  static constexpr Score score_kind =
      kind == Router::sqrtsoftplus ? Score::sqrt_softplus
      : kind == Router::sigmoid_grouped || kind == Router::sigmoid_bias || kind == Router::sigmoid_on_input
          ? Score::sigmoid
          : Score::softmax;
  static constexpr bool normalizes =
      kind == Router::topk_then_softmax || (Layer::renormalize && kind != Router::sigmoid_on_input);

  /// Otherwise the best logit is the first choice, and normalising the winners cancels the softmax's own sum.
  static constexpr bool softmax_sees_all = score_kind == Score::softmax && kind != Router::sparsemixer &&
                                           (!normalizes || kind == Router::softmax_bias || Layer::hash_routing);

  [[nodiscard]] MOEJIT_DEVICE int look_up() const {
    const int word = load_index(args_.token_ids, token_, 0);
    const bool exists = lane_index() < Layer::top_k && is_index(word, args_.vocabulary);
    return exists ? load_index(args_.hash_table, word, lane_index()) : -1;
  }

  /// Every score rises with its logit, so without a bias the logits themselves can be ranked.
  [[nodiscard]] MOEJIT_DEVICE int rank(int rounds) {
    Row bias;
    if constexpr (Layer::selection_bias) bias.load(args_.selection_bias, 0);
    if constexpr (softmax_sees_all && Layer::selection_bias) prepare_softmax();
    u32 keys[per_lane];
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) {
      keys[i] = Row::exists(i) ? key_of(Layer::selection_bias ? score(logits_[i]) + bias[i] : logits_[i]) : 0;
    }
    if constexpr (Layer::top_groups < Layer::groups) {
      keep_best_groups<Layer::groups, Layer::experts / Layer::groups, Layer::top_groups,
                       kind == Router::sigmoid_grouped>(keys);
    }
    return top_k(keys, rounds, !Layer::selection_bias && logits_.type != Type::fp32);
  }

  MOEJIT_DEVICE void prepare_softmax() {
    u32 keys[per_lane];
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) keys[i] = Row::exists(i) ? key_of(logits_[i]) : 0;
    largest_logit_ = value_of(largest_key(keys));
    float sum = 0.0F;
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) sum += Row::exists(i) ? exponential(logits_[i] - largest_logit_) : 0.0F;
    softmax_scale_ = ptx::fast_reciprocal(warp_sum(sum));
  }

  [[nodiscard]] MOEJIT_DEVICE float score(float logit) const {
    if constexpr (score_kind == Score::softmax) return exponential(logit - largest_logit_) * softmax_scale_;
    if constexpr (score_kind == Score::sigmoid) return sigmoid(logit);
    return ptx::fast_sqrt(fmaxf(logit, 0.0F) + log_of_one_plus(exponential(-fabsf(logit))));
  }

  /// For x from 0 to 1: the series of 2 atanh(x / (2 + x)), to fp32's precision, without the library's branches.
  static MOEJIT_DEVICE float log_of_one_plus(float x) {
    const float s = x * ptx::fast_reciprocal(2.0F + x);
    float sum = 0.0F;
    MOEJIT_UNROLL
    for (int power = 13; power > 0; power -= 2) sum = sum * (s * s) + 2.0F / static_cast<float>(power);
    return s * sum;
  }

  static MOEJIT_DEVICE float divisor(float sum) {
    if constexpr (kind == Router::sigmoid_grouped || kind == Router::sqrtsoftplus) return sum + 1e-20F;
    if constexpr (kind == Router::softmax_bias) sum = fmaxf(sum, Layer::norm_floor);
    return sum > 0.0F ? sum : 1.0F;
  }

  /// Each winner's softmax share among the logits that had not won yet and lie within the jitter of its own.
  [[nodiscard]] MOEJIT_DEVICE float share_among_close_logits(int id, float logit) const {
    u64 removed = 0;
    float mine = 0.0F;
    MOEJIT_NO_UNROLL
    for (int round = 0; round < Layer::top_k; ++round) {
      const float best = ptx::shuffle(logit, round);
      float sum = 0.0F;
      MOEJIT_UNROLL
      for (int i = 0; i < per_lane; ++i) {
        const bool far = best - logits_[i] > 2 * Layer::jitter * fmaxf(fabsf(logits_[i]), best);
        if (Row::exists(i) && (removed >> i & 1) == 0 && !far) sum += exponential(logits_[i] - best);
      }
      const float share = ptx::fast_reciprocal(warp_sum(sum));
      if (round == lane_index()) mine = share;
      const int winner = ptx::shuffle(id, round);
      if (winner % 32 == lane_index()) removed |= u64{1} << (winner / 32);
    }
    return mine;
  }

  const Args& args_;
  int token_;
  Row logits_;
  float largest_logit_ = 0.0F;
  float softmax_scale_ = 1.0F;
};

/// For lanes below top_k.
MOEJIT_DEVICE void report_choice(const Args& args, int token, int id, float weight) {
  if (args.chosen_ids.data != nullptr) store_index(args.chosen_ids, token, lane_index(), id);
  if (args.chosen_weights.data != nullptr) {
    static_cast<float*>(args.chosen_weights.data)[token * args.chosen_weights.stride + lane_index()] = weight;
  }
}

/// -1 for an id that this rank does not hold.
template <class Layer>
MOEJIT_DEVICE int local_expert(const Args& args, int id) {
  if (!is_index(id, Layer::experts)) return -1;
  const int local = Layer::expert_map ? args.expert_map[id] : id - Layer::first_expert;
  return is_index(local, Layer::local_experts) ? local : -1;
}

/// The weight of a token's shared slices, worked out by one warp.
template <class Layer>
MOEJIT_DEVICE float shared_weight(const Args& args, int token) {
  if constexpr (!Layer::shared_gate) return 1.0F;
  constexpr int chunks = Layer::hidden / 8;
  constexpr int in_flight = smaller(4, ceil_div(chunks, 32));
  const auto* input = reinterpret_cast<const Chunk*>(args.input.data + token * args.input.stride);
  const auto* gate = reinterpret_cast<const Chunk*>(args.shared_gate);
  float sum = 0.0F;
  MOEJIT_NO_UNROLL
  for (int first = lane_index(); first < chunks; first += 32 * in_flight) {
    MOEJIT_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const bool exists = chunks % (32 * in_flight) == 0 || first + 32 * i < chunks;
      const Chunk x = exists ? input[first + 32 * i] : Chunk{};
      const Chunk w = exists ? gate[first + 32 * i] : Chunk{};
      MOEJIT_UNROLL
      for (int j = 0; j < 8; ++j) sum += element_of<Layer::dtype>(x, j) * element_of<Layer::dtype>(w, j);
    }
  }
  return sigmoid(warp_sum(sum));
}

}  // namespace moejit::device
