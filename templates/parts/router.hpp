// A team of lanes routes one token: score, selection bias, groups, top-k, normalise, scale.
// Lane j ends with choice j.
#pragma once

#include "parts/layer.hpp"
#include "parts/table.hpp"
#include "parts/top_k.hpp"

namespace moejit::device {

/// Takes the caller's ids and weights where there are any. A kernel can act on the ids before it asks for the weights.
/// `Call` is Args or, for the stand-alone op, a TopKJob. `Lanes` is at least top_k and the number of groups.
template <class Layer, class Call = Args, int Lanes = 32>
class TokenRouter {
 public:
  MOEJIT_DEVICE TokenRouter(const Call& args, int token) : args_(args), token_(token) {}

  /// Only the first `rounds` choices are found.
  [[nodiscard]] MOEJIT_DEVICE int select(int rounds = Layer::top_k) {
    if constexpr (in_layer) {
      if (args_.ids.data != nullptr) return load_index(args_.ids, token_, smaller(Team::lane(), Layer::top_k - 1));
    }
    logits_.load(args_.logits, token_);
    return Layer::hash_routing ? look_up() : rank(rounds);
  }

  [[nodiscard]] MOEJIT_DEVICE float weigh(int id) {
    if constexpr (in_layer) {
      if (args_.ids.data != nullptr) return load_float(args_.weights, token_, smaller(Team::lane(), Layer::top_k - 1));
    }
    const bool chosen = Team::lane() < Layer::top_k && is_index(id, Layer::experts);
    const float logit = chosen ? load_float(args_.logits, token_, id) : 0.0F;
    float scale = Layer::routed_scale;
    if (kind == Router::gemma4 && chosen) scale *= load_float(args_.expert_scales, 0, id);
    if constexpr (kind == Router::sparsemixer) return with_epsilon(share_among_close_logits(id, logit)) * scale;
    if constexpr (softmax_sees_all && !Layer::selection_bias) prepare_softmax();
    if constexpr (score_kind == Score::softmax && !softmax_sees_all) largest_logit_ = Team::shuffle(logit, 0);
    float weight = chosen ? score(logit) : 0.0F;
    if constexpr (normalizes) weight *= ptx::fast_reciprocal(divisor(sum_of_choices(weight)));
    return with_epsilon(weight) * scale;
  }

 private:
  enum class Score { softmax, sigmoid, sqrt_softplus };
  using Team = device::Team<Lanes>;
  using Row = TeamRow<Layer::experts, Lanes>;
  static constexpr bool in_layer = requires(Call call) { call.gate_up; };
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
    const bool exists = Team::lane() < Layer::top_k && is_index(word, args_.vocabulary);
    return exists ? load_index(args_.hash_table, word, Team::lane()) : -1;
  }

  /// Every score rises with its logit, so without a bias the logits themselves can be ranked.
  [[nodiscard]] MOEJIT_DEVICE int rank(int rounds) {
    constexpr bool grouped = Layer::top_groups < Layer::groups;
    const bool biased = Layer::selection_bias && (in_layer || args_.selection_bias.data != nullptr);
    Row bias{};
    if (biased) bias.load(args_.selection_bias, in_layer ? 0 : token_);
    if constexpr (softmax_sees_all && Layer::selection_bias) prepare_softmax();
    u32 keys[per_lane];
    const bool by_logits = !Layer::selection_bias || (!biased && !grouped);
    if (by_logits) {
      make_keys(keys, [&](int i) { return logits_[i]; });
    } else if (bias_includes_scores()) {
      make_keys(keys, [&](int i) { return bias[i]; });
    } else {
      make_keys(keys, [&](int i) { return score(logits_[i]) + bias[i]; });
    }
    if constexpr (grouped) {
      keep_best_groups<Lanes, Layer::groups, Layer::experts / Layer::groups, Layer::top_groups,
                       kind == Router::sigmoid_grouped>(keys);
    }
    constexpr int unrolled_rounds = in_layer ? 1 : Layer::top_k + 1;
    return top_k<Lanes, unrolled_rounds>(keys, rounds, by_logits && logits_.type != Type::fp32);
  }

  template <class Value>
  static MOEJIT_DEVICE void make_keys(u32 (&keys)[per_lane], Value value) {
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) keys[i] = Row::exists(i) ? key_of(value(i)) : 0;
  }

  [[nodiscard]] MOEJIT_DEVICE bool bias_includes_scores() const {
    if constexpr (!in_layer) return args_.bias_includes_scores;
    return false;
  }

  static MOEJIT_DEVICE float sum_of_choices(float weight) { return Team::template sum<Layer::top_k>(weight); }

  [[nodiscard]] MOEJIT_DEVICE float with_epsilon(float weight) const {
    if constexpr (!in_layer && !normalizes) {
      if (args_.norm_epsilon != 0.0F) weight *= ptx::fast_reciprocal(sum_of_choices(weight) + args_.norm_epsilon);
    }
    return weight;
  }

  MOEJIT_DEVICE void prepare_softmax() {
    u32 keys[per_lane];
    make_keys(keys, [&](int i) { return logits_[i]; });
    largest_logit_ = value_of(largest_key<Lanes>(keys));
    softmax_scale_ = ptx::fast_reciprocal(Row::sum([&](int i) { return exponential(logits_[i] - largest_logit_); }));
  }

  [[nodiscard]] MOEJIT_DEVICE float score(float logit) const {
    if constexpr (!in_layer && Layer::selection_bias) {
      if (args_.activated) return logit;
    }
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
      const float best = Team::shuffle(logit, round);
      const float share = ptx::fast_reciprocal(Row::sum([&](int i) {
        const bool far = best - logits_[i] > 2 * Layer::jitter * fmaxf(fabsf(logits_[i]), best);
        return (removed >> i & 1) == 0 && !far ? exponential(logits_[i] - best) : 0.0F;
      }));
      if (round == Team::lane()) mine = share;
      const int winner = Team::shuffle(id, round);
      if (winner % Lanes == Team::lane()) removed |= u64{1} << (winner / Lanes);
    }
    return mine;
  }

  const Call& args_;
  int token_;
  Row logits_;
  float largest_logit_ = 0.0F;
  float softmax_scale_ = 1.0F;
};

/// For lanes below top_k.
template <class Call>
MOEJIT_DEVICE void report_choice(const Call& args, int token, int id, float weight, int lane = lane_index()) {
  if (args.chosen_ids.data != nullptr) store_index(args.chosen_ids, token, lane, id);
  if (args.chosen_weights.data != nullptr) {
    static_cast<float*>(args.chosen_weights.data)[token * args.chosen_weights.stride + lane] = weight;
  }
}

/// -1 for an id that this rank does not hold.
template <class Layer, class Call>
MOEJIT_DEVICE int local_expert(const Call& args, int id) {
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
  return sigmoid(Team<32>::sum(sum));
}

}  // namespace moejit::device
