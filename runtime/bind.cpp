#include "runtime/bind.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "codegen/launch.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "runtime/bind_weights.hpp"
#include "runtime/shapes.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::runtime {
namespace {

using Sizes = std::span<const std::int64_t>;
using DTypes = std::span<const DType>;

constexpr int max_block_rows = 1 << 16;
constexpr int max_entries = 1 << 30;

/// One value for each row may come with or without a last axis of size 1.
moejit_tensor as_column(moejit_tensor tensor, int row_axes) {
  if (tensor.rank == row_axes) tensor.shape[tensor.rank++] = 1;
  return tensor;
}

class Binder {
 public:
  Binder(const Spec& spec, int device, const moejit_args& given) : spec_(spec), given_(given), check_(device) {}

  device::Args bind(int max_tokens) {
    count_rows(max_tokens);
    bind_input();
    // With no tokens nothing is read, and callers pass null pointers for the rest.
    if (args_.tokens == 0) return {};
    bind_output();
    bind_weights(spec_, given_, check_, args_);
    bind_input_scales();
    bind_blocks();
    bind_choice();
    bind_sharding();
    check_.admit_workspace(given_.workspace, given_.workspace_bytes, codegen::workspace_bytes(spec_, args_.tokens),
                           args_.tokens);
    check_.check_overlaps();
    return args_;
  }

 private:
  void count_rows(int max_tokens) {
    const bool batched = spec_.layout == Layout::batched;
    row_axes_ = batched ? 2 : 1;
    if (given_.input.rank != row_axes_ + 1) {
      throw Failure(Fault::invalid_argument, "input has rank {}; in the {} layout its shape must be [{}, {}]",
                    given_.input.rank, codegen::name_of(spec_.layout), batched ? "experts, rows" : "tokens",
                    spec_.hidden);
    }
    const std::int64_t rows = given_.input.shape[row_axes_ - 1];
    check_token_count(rows, max_tokens);
    const std::int64_t tokens = batched ? experts_ * rows : rows;
    check_token_count(tokens, max_tokens);
    args_.tokens = static_cast<int>(tokens);
    args_.batch_rows = batched ? static_cast<int>(rows) : 0;
  }

  /// The input's leading axes, then `width`.
  device::Table per_row(const moejit_tensor& tensor, std::int64_t width, Wanted wanted) {
    const std::array<std::int64_t, 3> shape = {experts_, given_.input.shape[row_axes_ - 1], width};
    wanted.shape = Sizes(shape).last(row_axes_ + 1);
    return check_.admit(tensor, wanted);
  }

  device::Table table(std::string_view name, const moejit_tensor& tensor, std::int64_t width, DTypes dtypes,
                      bool written = false) {
    return per_row(width == 1 ? as_column(tensor, row_axes_) : tensor, width,
                   {.name = name, .dtypes = dtypes, .written = written});
  }

  static device::Rows as_rows(const device::Table& table) {
    return {.data = static_cast<device::u16*>(table.data), .stride = table.stride};
  }

  device::Rows rows(std::string_view name, const moejit_tensor& tensor) {
    return as_rows(per_row(tensor, spec_.hidden, {.name = name, .dtypes = {&spec_.dtype, 1}, .vectorized = true}));
  }

  device::Table lookup(std::string_view name, const moejit_tensor& tensor, const Shape& shape, DTypes dtypes) {
    return check_.admit(tensor, {.name = name, .shape = shape.sizes(), .dtypes = dtypes});
  }

  const int* indices(std::string_view name, const moejit_tensor& tensor, std::int64_t count) {
    return static_cast<const int*>(lookup(name, tensor, {count}, only_int32).data);
  }

  void bind_input() {
    if (!spec_.quantized_input) {
      args_.input = rows("input", given_.input);
      return;
    }
    const device::Table bytes =
        per_row(given_.input, spec_.hidden, {.name = "input", .dtypes = {&weight_dtype_, 1}, .vectorized = true});
    args_.input = {.data = static_cast<device::u16*>(bytes.data), .stride = bytes.stride / 2};
  }

  void bind_output() {
    Wanted wanted{.name = "output", .dtypes = {&spec_.dtype, 1}, .vectorized = true, .written = true};
    const auto admit_as = [&](const Shape& shape) {
      wanted.shape = shape.sizes();
      args_.output = as_rows(check_.admit(given_.output, wanted));
    };
    if (expect(spec_.gemm_only && spec_.layout == Layout::sorted && is_given(given_.output_rows), given_.output_rows,
               "output_rows", "gemm_only in the sorted layout")) {
      args_.output_rows = indices("output_rows", given_.output_rows, args_.tokens);
      args_.output_height = static_cast<int>(std::clamp<std::int64_t>(given_.output.shape[0], 0, max_entries));
      admit_as({args_.output_height, spec_.intermediate});
    } else if (spec_.gemm_only && spec_.layout == Layout::tokens) {
      admit_as(given_.output.rank == 3 ? Shape{args_.tokens, spec_.top_k, spec_.intermediate}
                                       : Shape{std::int64_t{args_.tokens} * spec_.top_k, spec_.intermediate});
    } else {
      args_.output = as_rows(per_row(given_.output, spec_.gemm_only ? spec_.intermediate : spec_.hidden, wanted));
    }
    if (expect(routed_ && is_given(given_.residual), given_.residual, "residual", with_router_)) {
      args_.residual = is_same_view(given_.residual, given_.output) ? args_.output : rows("residual", given_.residual);
    }
  }

  void bind_input_scales() {
    if (expect(spec_.quantized_input && !spec_.static_scales, given_.input_scales, "input_scales",
               "the spec's quantized_input, without static_scales")) {
      args_.input_scales = table("input_scales", given_.input_scales, input_scale_columns(spec_), only_fp32);
    }
  }

  void bind_blocks() {
    const bool listed = expect(spec_.gemm_only && spec_.layout == Layout::tokens && is_given(given_.sorted_slots),
                               given_.sorted_slots, "sorted_slots", "gemm_only in the tokens layout");
    if (!expect(listed, given_.block_experts, "block_experts", "sorted_slots")) {
      expect(false, given_.used_entries, "used_entries", "sorted_slots");
      return;
    }
    const std::int64_t entries = given_.sorted_slots.shape[0];
    within("the length of sorted_slots", entries, 1, max_entries);
    within("block_rows", given_.block_rows, 1, max_block_rows);
    const std::int64_t blocks = std::clamp<std::int64_t>(
        given_.block_experts.shape[0], codegen::ceil_div<std::int64_t>(entries, given_.block_rows), max_entries);
    args_.blocks = {.slots = indices("sorted_slots", given_.sorted_slots, entries),
                    .experts = indices("block_experts", given_.block_experts, blocks),
                    .used = is_given(given_.used_entries) ? indices("used_entries", given_.used_entries, 1) : nullptr,
                    .entries = static_cast<int>(entries),
                    .block_rows = given_.block_rows};
  }

  void bind_choice() {
    const bool routes = routed_ && (is_given(given_.logits) || (!is_given(given_.ids) && !is_given(given_.weights)));
    const bool supplied = spec_.layout == Layout::tokens && !routes && args_.blocks.slots == nullptr;
    if (expect(routes, given_.logits, "logits", with_router_)) {
      args_.logits = table("logits", given_.logits, spec_.experts, floats);
    }
    if (expect(supplied, given_.ids, "ids", "the tokens layout, in place of logits or sorted_slots")) {
      args_.ids = table("ids", given_.ids, spec_.top_k, integers);
    }
    if (expect(routed_ ? supplied : is_given(given_.weights), given_.weights, "weights", "ids, in place of logits")) {
      args_.weights = table("weights", given_.weights, spec_.top_k, floats);
    }
    bind_router(routes);
  }

  void bind_router(bool routes) {
    if (expect(routes && codegen::uses_selection_bias(spec_), given_.selection_bias, "selection_bias",
               "logits and a router that has a bias")) {
      args_.selection_bias = lookup("selection_bias", given_.selection_bias, {spec_.experts}, floats);
    }
    if (expect(routes && spec_.router == Router::gemma4, given_.expert_scales, "expert_scales",
               "logits and the gemma4 router")) {
      args_.expert_scales = lookup("expert_scales", given_.expert_scales, {spec_.experts}, floats);
    }
    const bool hashes = routes && spec_.hash_routing;
    if (expect(hashes, given_.token_ids, "token_ids", "logits and the spec's hash_routing")) {
      args_.token_ids = table("token_ids", given_.token_ids, 1, integers);
    }
    if (expect(hashes, given_.hash_table, "hash_table", "logits and the spec's hash_routing")) {
      args_.vocabulary =
          static_cast<int>(std::clamp<std::int64_t>(given_.hash_table.shape[0], 1, std::numeric_limits<int>::max()));
      args_.hash_table = lookup("hash_table", given_.hash_table, {args_.vocabulary, spec_.top_k}, integers);
    }
    if (expect(routes && is_given(given_.chosen_ids), given_.chosen_ids, "chosen_ids", "logits")) {
      args_.chosen_ids = table("chosen_ids", given_.chosen_ids, spec_.top_k, integers, true);
    }
    if (expect(routes && is_given(given_.chosen_weights), given_.chosen_weights, "chosen_weights", "logits")) {
      args_.chosen_weights = table("chosen_weights", given_.chosen_weights, spec_.top_k, only_fp32, true);
    }
  }

  void bind_sharding() {
    const bool listed = args_.blocks.slots != nullptr;
    if (expect(spec_.expert_map && !listed, given_.expert_map, "expert_map",
               listed ? "ids, since block_experts are local already" : "the spec's expert_map")) {
      args_.expert_map = indices("expert_map", given_.expert_map, spec_.experts);
    }
    if (expect(spec_.layout != Layout::tokens, given_.counts, "counts", "the sorted and batched layouts")) {
      args_.counts = indices("counts", given_.counts, experts_);
    }
  }

  const Spec& spec_;
  const moejit_args& given_;
  const std::int64_t experts_ = codegen::local_experts(spec_);
  const DType weight_dtype_ = weight_dtype(spec_);
  const bool routed_ = spec_.layout == Layout::tokens && !spec_.gemm_only;  // It may route, and it sums
  const std::string_view with_router_ = spec_.gemm_only ? whole_layer : "the tokens layout";
  int row_axes_ = 1;
  TensorCheck check_;
  device::Args args_{};
};

}  // namespace

void check_token_count(std::int64_t tokens, int max_tokens) {
  if (tokens >= 0 && tokens <= max_tokens) return;
  throw Failure(Fault::invalid_argument,
                "the token count is {}; this plan serves 0 to {}, so split the batch or raise max_tokens", tokens,
                max_tokens);
}

device::Args bind(const Spec& spec, int max_tokens, int device, const moejit_args& args) {
  return Binder(spec, device, args).bind(max_tokens);
}

}  // namespace moejit::runtime
