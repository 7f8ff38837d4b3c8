// The whole layer for up to 8 tokens in two launches. Every block routes for itself, so there is no sort and no sum.
// An up block makes a few columns of one expert's activations; a down block makes a few output columns, over all the
// chosen experts. Within a block each warp streams its own pieces of K, and the warps' sums meet only at the end.
// Paired down blocks take half of the pieces each. A GEMM alone is the up kernel by itself.
#pragma once

#include "parts/activation.hpp"
#include "parts/few_choices.hpp"
#include "parts/pair_sum.hpp"
#include "parts/warp_mma.hpp"

namespace moejit::device {

template <class G, class Shape>
class FewGemm {
 public:
  MOEJIT_DEVICE explicit FewGemm(const Params& params)
      : params_(params),
        args_(params.args),
        shared_(shared_as<Shared, Shape::shared_bytes>()),
        weight_tile_(ptx::block_index() / Shape::sharers % weight_tiles),
        policy_(ptx::l2_policy(true)) {
    warm_parameters(params);
  }

  /// Each slot has its blocks. Where slots share an expert, the first one's blocks work for them all.
  MOEJIT_DEVICE void up() {
    const int slot = ptx::block_index() / weight_tiles;
    if constexpr (Layer::gemm_only) {
      choices().list_slots(args_);
    } else {
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
      TokenRouter<Layer> router(args_, warp_index());
      const int id =
          choices().select(args_, router, args_.tokens == 1 ? smaller(slot + 1, Layer::top_k) : Layer::top_k);
      if constexpr (G::weighted) choices().weigh(args_, router, id);
    }
    ptx::sync_block();
    expert_ = choices().slot_experts[slot];
    if (Layer::gemm_only && expert_ < 0) {
      const Output mine = my_output();
      if (mine.exists && mine.token == 0) store_pair(output_row(slot) + mine.column, {0.0F, 0.0F});
    }
    if (!choices().is_first_with(expert_, slot)) return;

    pieces_ = pieces_per_expert;
    MOEJIT_UNROLL
    for (int stage = 0; stage < stages; ++stage) {
      copy_weights(first_piece() + stage * all_warps, stage);
      if (stage == 0 && Shape::tokens > 1) {
        const int token = lane_index() % Shape::tokens;
        served_tokens_ = ptx::ballot(token < args_.tokens && choices().use_of(expert_, token).slot >= 0);
      }
      copy_tokens(first_piece() + stage * all_warps, stage);
    }
    const Output mine = my_output();
    const SortedRow use = mine.exists ? choices().use_of(expert_, mine.token) : SortedRow{-1, 0.0F};
    // The bias and the scales are first touched at the end, so that nothing waits for them.
    const bool has_bias = mine.exists && G::has_bias(expert_, mine.column);
    u16 bias[2][2] = {};
    float scales[2][2] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < 2 * G::halves; ++i) {
      if (has_bias) bias[i / 2][i % 2] = *G::bias_address(args_, expert_, i / 2, mine.column + i % 2);
      if (G::row_scaled && mine.exists) {
        if (const float* scale = G::scale_address(args_, expert_, i / 2, mine.column + i % 2, 0))
          scales[i / 2][i % 2] = *scale;
      }
    }
    const float smoothing[2] = {G::smoothing(args_, expert_, mine.column),
                                G::smoothing(args_, expert_, mine.column + 1)};
    multiply();

    if (use.slot < 0) return;
    float results[2];
    with_storage<G>(expert_, [&](auto storage) {
      MOEJIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const auto half = [&](int which) {
          const u32 row = Weights::template row_of<decltype(storage)>(which, mine.column % tile_columns + i);
          const float scale = G::row_scaled ? G::scale_gain * scales[which][i] : 1.0F;
          return total(mine.token, row) * scale * G::factor(expert_, use.weight) +
                 (G::biased ? ptx::widen<Layer::dtype>(bias[which][i]) : 0.0F);
        };
        results[i] = activate<Layer>(half(0), G::gated ? half(1) : 0.0F) * smoothing[i];
      }
    });
    if constexpr (Layer::gemm_only) {
      store_slots(mine, results);
    } else {
      store_pair(params_.scratch.activations + i64{use.slot} * G::columns + mine.column, results);
    }
  }

  /// It starts after the up kernel's wait, so it may route and fetch weights while that kernel still runs.
  MOEJIT_DEVICE void down() {
    ptx::let_next_kernel_start();
    // A spare block holds its SM's room, or the next launch would crowd there.
    if (ptx::block_index() >= Shape::sharers * weight_tiles) return ptx::wait_for_previous_kernel();
    TokenRouter<Layer> router(args_, warp_index());
    const int id = choices().select(args_, router, Layer::top_k);
    if constexpr (paired) {
      shared_.pair_sum.open();
    } else {
      ptx::sync_block();
    }
    if (warp_index() == 0) choices().list_distinct_experts(args_);
    ptx::sync_block();
    pieces_ = choices().expert_count * pieces_per_expert;
    // Only a few warps have weights to work out; the others set memory going meanwhile.
    choices().weigh(args_, router, id);
    MOEJIT_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) copy_weights(first_piece() + stage * all_warps, stage);
    ptx::sync_block();
    MOEJIT_NO_UNROLL
    for (int i = ptx::thread_index(); i < choices().expert_count * Shape::tokens; i += Shape::threads) {
      const int token = i % Shape::tokens;
      const int index = i / Shape::tokens;
      shared_.uses[index][token] =
          token < args_.tokens ? choices().use_of(choices().experts[index], token) : SortedRow{-1, 0.0F};
    }
    ptx::sync_block();
    const Output mine = my_output();
    const bool finishes = mine.exists && rank() == 0;
    const Addends addends = finishes ? load_addends(mine) : Addends{};

    ptx::wait_for_previous_kernel();
    MOEJIT_UNROLL
    for (int stage = 0; stage < stages; ++stage) copy_tokens(first_piece() + stage * all_warps, stage);
    float results[2] = {sum_of(addends, 0), sum_of(addends, 1)};
    multiply();

    if (mine.token >= Shape::tokens) return;
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) results[i] += total(mine.token, mine.column % tile_columns + i);
    if constexpr (paired) shared_.pair_sum.add(results);
    if (finishes) store_pair(args_.output.data + mine.token * args_.output.stride + mine.column, results);
  }

 private:
  using Layer = typename G::Layer;
  using Choices = FewChoices<G, Shape>;
  using Weights = WeightTile<G, Shape::rows, Shape::depth, 8, G::block_scaled || (G::row_scaled && !G::up)>;
  static constexpr int warps = Shape::threads / 32;
  static constexpr bool paired = Shape::sharers == 2;
  static constexpr int all_warps = Shape::sharers * warps;
  static constexpr int stages = Shape::stages;
  static constexpr int most_experts = Choices::most_experts;
  static constexpr int weight_tiles = G::weight_tiles(Shape::rows);
  static constexpr int tile_columns = Shape::rows / G::halves;
  static constexpr int pieces_per_expert = ceil_div(G::depth, Shape::depth);
  static_assert(Shape::tokens <= smaller(warps, 8) && Shape::tokens * tile_columns / 2 <= Shape::threads);

  struct Stage {
    Weights weights;
    SharedTile<Shape::tokens, Shape::depth> tokens;
  };
  struct Shared {
    union {
      Stage ring[stages];
      float sums[8][Shape::rows + 4];  // Padded against bank conflicts
    } of_warp[warps];
    SortedRow uses[most_experts][Shape::tokens];
    Choices choices;
    OneOf<paired, PairSum<Shape::tokens * tile_columns / 2>, u8> pair_sum;
  };

  /// The two adjacent columns that a thread finishes.
  struct Output {
    int token;
    int column;
    bool exists;
  };
  [[nodiscard]] MOEJIT_DEVICE Output my_output() const {
    const int token = ptx::thread_index() / (tile_columns / 2);
    const int column = weight_tile_ * tile_columns + 2 * (ptx::thread_index() % (tile_columns / 2));
    return {token, column, token < args_.tokens && column < G::columns};
  }

  [[nodiscard]] MOEJIT_DEVICE u16* output_row(int slot) const { return args_.output.data + slot * args_.output.stride; }

  /// A token may have chosen this expert more than once.
  MOEJIT_DEVICE void store_slots(const Output& mine, const float (&results)[2]) const {
    MOEJIT_UNROLL
    for (int choice = 0; choice < Layer::top_k; ++choice) {
      const int slot = mine.token * Layer::top_k + choice;
      const float weight = choices().slot_weights[slot];
      if (choices().slot_experts[slot] == expert_)
        store_pair(output_row(slot) + mine.column, {weight * results[0], weight * results[1]});
    }
  }

  static MOEJIT_DEVICE int rank() { return paired ? ptx::rank_in_pair() : 0; }
  static MOEJIT_DEVICE int first_piece() { return rank() * warps + warp_index(); }
  static MOEJIT_DEVICE int first_k_of(int piece) { return (G::up ? piece : piece % pieces_per_expert) * Shape::depth; }
  [[nodiscard]] MOEJIT_DEVICE int expert_at(int index) const { return G::up ? expert_ : choices().experts[index]; }

  [[nodiscard]] MOEJIT_DEVICE Choices& choices() const { return shared_.choices; }
  MOEJIT_DEVICE Stage& my_stage(int stage) { return shared_.of_warp[warp_index()].ring[stage]; }

  MOEJIT_DEVICE void copy_weights(int piece, int stage) {
    if (piece >= pieces_) return;
    const int expert = expert_at(piece / pieces_per_expert);
    with_storage<G>(expert, [&](auto storage) {
      my_stage(stage).weights.template fill<32>(storage, args_, expert, weight_tile_, first_k_of(piece), policy_);
    });
  }

  MOEJIT_DEVICE void copy_tokens(int piece, int stage) {
    if (piece < pieces_) {
      const RowGather<Shape::tokens, Shape::depth, 32, G::depth> gather(source_rows<G>(params_, false), [&](int token) {
        if constexpr (G::up) return (served_tokens_ >> token & 1) != 0 ? token : -1;
        return shared_.uses[piece / pieces_per_expert][token].slot;
      });
      gather.copy(my_stage(stage).tokens, first_k_of(piece));
    }
    ptx::commit_copies();
  }

  /// Leaves each warp's sums in shared memory.
  MOEJIT_DEVICE void multiply() {
    const auto token_of_sum = [](int i) { return 2 * (lane_index() % 4) + i % 2; };
    float totals[Shape::rows / 16][4] = {};
    const WarpMma<G> mma(args_);
    int stage = 0;
    MOEJIT_NO_UNROLL
    for (int piece = first_piece(); piece < pieces_; piece += all_warps) {
      const int index = G::up ? 0 : piece / pieces_per_expert;
      const int expert = expert_at(index);
      float sums[Shape::rows / 16][4] = {};
      ptx::wait_for_copies<stages - 1>();
      ptx::sync_warp();
      with_storage<G>(expert, [&](auto storage) {
        mma.multiply(storage, sums, my_stage(stage).weights, 0, my_stage(stage).tokens, 0, 8, [] {});
      });
      ptx::sync_warp();
      if constexpr (stages * all_warps < most_experts * pieces_per_expert) {
        copy_weights(piece + stages * all_warps, stage);
        copy_tokens(piece + stages * all_warps, stage);
      } else {
        ptx::commit_copies();
      }
      stage = stage + 1 == stages ? 0 : stage + 1;

      // The column of a token that did not choose this expert holds stale bits, so it is skipped, not scaled by zero.
      MOEJIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const SortedRow use = shared_.uses[index][token_of_sum(i) % Shape::tokens];
        const float factor = G::up ? 1.0F : G::factor(expert, use.weight);
        MOEJIT_UNROLL
        for (int m = 0; m < Shape::rows / 16; ++m) totals[m][i] += G::up || use.slot >= 0 ? factor * sums[m][i] : 0.0F;
      }
    }

    MOEJIT_UNROLL
    for (int m = 0; m < Shape::rows / 16; ++m) {
      MOEJIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        shared_.of_warp[warp_index()].sums[token_of_sum(i)][16 * m + i / 2 * 8 + lane_index() / 4] = totals[m][i];
      }
    }
    ptx::sync_block();
  }

  [[nodiscard]] MOEJIT_DEVICE float total(int token, u32 row) const {
    float sum = 0.0F;
    MOEJIT_UNROLL
    for (int warp = 0; warp < warps; ++warp) sum += shared_.of_warp[warp].sums[token][row];
    return G::sum_gain * sum;
  }

  /// Pairs of columns. They are loaded before the wait, and added up while the activations are on their way.
  struct Addends {
    u32 residual;
    u32 biases[Layer::top_k];
    float factors[Layer::top_k];
  };

  [[nodiscard]] MOEJIT_DEVICE Addends load_addends(const Output& mine) const {
    const auto pair_at = [](const u16* address) { return *reinterpret_cast<const u32*>(address); };
    const Rows& residual = args_.residual;
    Addends addends{};
    if (residual.data != nullptr)
      addends.residual = pair_at(residual.data + mine.token * residual.stride + mine.column);
    MOEJIT_UNROLL
    for (int choice = 0; G::biased && choice < Layer::top_k; ++choice) {
      const int slot = mine.token * Layer::slots_per_token + choice;
      const int expert = choices().slot_experts[slot];
      addends.biases[choice] = expert >= 0 ? pair_at(G::bias_address(args_, expert, 0, mine.column)) : 0;
      addends.factors[choice] = expert >= 0 ? G::factor(expert, choices().slot_weights[slot]) : 0.0F;
    }
    return addends;
  }

  static MOEJIT_DEVICE float sum_of(const Addends& addends, int which) {
    float sum = element_of<Layer::dtype>(addends.residual, which);
    MOEJIT_UNROLL
    for (int choice = 0; G::biased && choice < Layer::top_k; ++choice) {
      sum += addends.factors[choice] * element_of<Layer::dtype>(addends.biases[choice], which);
    }
    return sum;
  }

  static MOEJIT_DEVICE void store_pair(u16* destination, const float (&pair)[2]) {
    *reinterpret_cast<u32*>(destination) = ptx::pack<Layer::dtype>(pair[0], pair[1]);
  }

  const Params& params_;
  const Args& args_;
  Shared& shared_;
  int weight_tile_;
  u64 policy_;
  int expert_ = 0;
  u32 served_tokens_ = 1;
  int pieces_ = 0;
};

template <class Layer, class Shape>
MOEJIT_DEVICE void few_up(const Params& params) {
  FewGemm<Gemm<Layer, true>, Shape>(params).up();
}

template <class Layer, class Shape>
MOEJIT_DEVICE void few_down(const Params& params) {
  FewGemm<Gemm<Layer, false>, Shape>(params).down();
}

}  // namespace moejit::device
