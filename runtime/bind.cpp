#include "runtime/bind.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include "codegen/launch.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::runtime {
namespace {

using Sizes = std::span<const std::int64_t>;
using DTypes = std::span<const DType>;

constexpr int max_block_rows = 1 << 16;
constexpr int max_entries = 1 << 30;
constexpr std::string_view whole_layer = "a whole layer, not gemm_only";

void check_range(std::string_view what, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  throw Failure(Fault::invalid_argument, "{} is {}; it must be from {} to {}", what, value, least, most);
}

/// One value for each row may come with or without a last axis of size 1.
moejit_tensor as_column(moejit_tensor tensor, int row_axes) {
  if (tensor.rank == row_axes) tensor.shape[tensor.rank++] = 1;
  return tensor;
}

/// Without its axes of size 1, but for one that keeps a single value from looking absent.
moejit_tensor squeezed(const moejit_tensor& tensor) {
  moejit_tensor result = tensor;
  const Sizes shape = shape_of(tensor);
  result.rank = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 && (result.rank > 0 || axis + 1 < shape.size())) continue;
    result.shape[result.rank] = shape[axis];
    result.strides[result.rank++] = tensor.strides[axis];
  }
  return result;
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
    bind_experts();
    bind_group_terms();
    bind_shared_expert();
    bind_activation_scales();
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

  /// Engines differ in the axes of size 1 that they keep, and those do not change where a value lies.
  template <class T>
  const T* dense(std::string_view name, const moejit_tensor& tensor, const Shape& shape, DType dtype,
                 bool vectorized = true) {
    const moejit_tensor bare = squeezed(tensor);
    const moejit_tensor wanted = squeezed(moejit_contiguous(nullptr, 0, 0, shape.rank, shape.axes.data()));
    const bool fits = std::ranges::equal(shape_of(bare), shape_of(wanted));
    return static_cast<const T*>(check_
                                     .admit(fits ? bare : tensor, {.name = name,
                                                                   .shape = fits ? shape_of(wanted) : shape.sizes(),
                                                                   .dtypes = {&dtype, 1},
                                                                   .contiguous = true,
                                                                   .vectorized = vectorized})
                                     .data);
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

  struct Named {
    std::string_view name;
    const moejit_tensor& tensor;
  };

  /// A matrix without elements is not part of this spec.
  std::pair<const void*, const float*> gemm(const codegen::Matrix& matrix, bool shared, Named weights, Named scales) {
    const std::string_view only_with = spec_.gemm_only ? whole_layer : "the spec's shared_intermediate";
    if (!expect(matrix.columns > 0 && matrix.depth > 0, weights.tensor, weights.name, only_with)) {
      expect(false, scales.tensor, scales.name, only_with);
      return {};
    }
    const MatrixShapes shapes = matrix_shapes(spec_, matrix, shared);
    const void* data = dense<void>(weights.name, weights.tensor, shapes.weights, weight_dtype_);
    if (!expect(codegen::scale_count(spec_, matrix) > 0, scales.tensor, scales.name,
                "FP8, int8_w8a8 and nvfp4 weights")) {
      return {data, nullptr};
    }
    const bool by_row = spec_.weights == WeightFormat::fp8_channel || spec_.weights == WeightFormat::int8_w8a8;
    return {data, dense<float>(scales.name, scales.tensor, shapes.scales, DType::fp32, by_row)};
  }

  void bind_experts() {
    const int width = spec_.intermediate;
    std::tie(args_.gate_up, args_.scales.gate_up) =
        gemm(codegen::gate_up_matrix(spec_, width), false, {"gate_up", given_.gate_up},
             {"gate_up_scales", given_.gate_up_scales});
    std::tie(args_.down, args_.scales.down) = gemm(codegen::down_matrix(spec_, spec_.gemm_only ? 0 : width), false,
                                                   {"down", given_.down}, {"down_scales", given_.down_scales});
    if (expect(spec_.gate_up_bias, given_.gate_up_bias, "gate_up_bias", "the spec's gate_up_bias")) {
      args_.gate_up_bias =
          dense<device::u16>("gate_up_bias", given_.gate_up_bias, {experts_, parts_ * width}, spec_.dtype);
    }
    if (expect(spec_.down_bias, given_.down_bias, "down_bias", "the spec's down_bias")) {
      args_.down_bias = dense<device::u16>("down_bias", given_.down_bias, {experts_, spec_.hidden}, spec_.dtype);
    }
    if (expect(spec_.act_order, given_.input_order, "input_order", "the spec's act_order")) {
      args_.input_order = dense<int>("input_order", given_.input_order, {experts_, spec_.hidden}, DType::int32);
    }
  }

  void bind_group_terms() {
    const bool foreign = spec_.weight_layout != WeightLayout::own;
    expect(foreign, given_.group_scales, "group_scales", "the marlin and wna16 weight layouts");
    expect(foreign && spec_.zero_points, given_.group_zeros, "group_zeros",
           "the spec's zero_points, in the marlin and wna16 weight layouts");
    expect(spec_.indexed_groups, given_.group_index, "group_index", "the spec's indexed_groups");
    if (!foreign) return;
    device::GroupTerms& terms = args_.group_terms;
    terms.groups = group_count(spec_);
    if (spec_.indexed_groups) {
      terms.index = dense<int>("group_index", given_.group_index, {experts_, spec_.hidden}, DType::int32);
      if (given_.group_scales.rank == 3) {
        check_range("the number of groups in group_scales", given_.group_scales.shape[1], 1, codegen::max_width);
        terms.groups = static_cast<int>(given_.group_scales.shape[1]);
      }
    }
    const GroupShapes shapes = group_shapes(spec_, terms.groups);
    terms.scales = dense<device::u16>("group_scales", given_.group_scales, shapes.scales, group_scale_dtype(spec_));
    if (spec_.zero_points) terms.zeros = dense<void>("group_zeros", given_.group_zeros, shapes.zeros, weight_dtype_);
  }

  void bind_shared_expert() {
    const int width = spec_.shared_intermediate;
    std::tie(args_.shared_gate_up, args_.shared_scales.gate_up) =
        gemm(codegen::gate_up_matrix(spec_, width), true, {"shared_gate_up", given_.shared_gate_up},
             {"shared_gate_up_scales", given_.shared_gate_up_scales});
    std::tie(args_.shared_down, args_.shared_scales.down) =
        gemm(codegen::down_matrix(spec_, width), true, {"shared_down", given_.shared_down},
             {"shared_down_scales", given_.shared_down_scales});
    if (expect(spec_.shared_gate, given_.shared_gate, "shared_gate", "the spec's shared_gate")) {
      args_.shared_gate = dense<device::u16>("shared_gate", given_.shared_gate, {spec_.hidden}, spec_.dtype);
    }
  }

  void bind_activation_scales() {
    const auto static_scale = [&](std::string_view name, const moejit_tensor& tensor) -> const float* {
      if (!expect(spec_.static_scales, tensor, name, "the spec's static_scales")) return nullptr;
      return dense<float>(name, tensor, {1}, DType::fp32, false);
    };
    args_.input_scale = static_scale("input_scale", given_.input_scale);
    if (expect(!spec_.gemm_only, given_.activation_scale, "activation_scale", whole_layer)) {
      args_.activation_scale = static_scale("activation_scale", given_.activation_scale);
    }
    if (expect(spec_.quantized_input && !spec_.static_scales, given_.input_scales, "input_scales",
               "the spec's quantized_input, without static_scales")) {
      args_.input_scales = table("input_scales", given_.input_scales, input_scale_columns(spec_), only_fp32);
    }
    if (expect(spec_.smoothing, given_.smoothing, "smoothing", "the spec's smoothing")) {
      args_.smoothing = dense<float>("smoothing", given_.smoothing, {experts_, spec_.intermediate}, DType::fp32);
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
    check_range("the length of sorted_slots", entries, 1, max_entries);
    check_range("block_rows", given_.block_rows, 1, max_block_rows);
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
  const std::int64_t parts_ = codegen::is_gated(spec_) ? 2 : 1;
  const DType weight_dtype_ = weight_dtype(spec_);
  const bool routed_ = spec_.layout == Layout::tokens && !spec_.gemm_only;  // It may route, and it sums
  const std::string_view with_router_ = spec_.gemm_only ? whole_layer : "the tokens layout";
  int row_axes_ = 1;
  TensorCheck check_;
  device::Args args_{};
};

}  // namespace

MatrixShapes matrix_shapes(const Spec& spec, const codegen::Matrix& matrix, bool shared) {
  const std::int64_t experts = codegen::local_experts(spec);
  const auto each = [&](auto... sizes) { return shared ? Shape{sizes...} : Shape{experts, sizes...}; };
  const std::int64_t rows = std::int64_t{matrix.halves} * matrix.columns;
  const std::int64_t depth = matrix.depth;
  const std::int64_t scales = codegen::scale_count(spec, matrix);
  MatrixShapes shapes{spec.transposed && !shared ? each(depth, rows) : each(rows, depth), each(scales)};
  if (codegen::is_packed(spec)) {
    const int bits = codegen::packing_of(spec).code_bits();
    switch (spec.weight_layout) {
      case WeightLayout::own: shapes.weights = each(codegen::weight_bytes(spec, matrix)); break;
      case WeightLayout::marlin: shapes.weights = each(depth / 16, rows * bits / 2); break;
      case WeightLayout::wna16: shapes.weights = each(rows, depth * bits / 8); break;
    }
  }
  if (spec.weights == WeightFormat::fp8_block) {
    shapes.scales = each(std::int64_t{matrix.halves} * codegen::ceil_div(matrix.columns, device::scale_block),
                         codegen::ceil_div<std::int64_t>(depth, device::scale_block));
  }
  return shapes;
}

GroupShapes group_shapes(const Spec& spec, std::int64_t groups) {
  const std::int64_t experts = codegen::local_experts(spec);
  const std::int64_t columns = spec.intermediate;
  const std::int64_t bits = columns * codegen::packing_of(spec).code_bits();
  if (spec.weight_layout == WeightLayout::marlin) return {{experts, groups, columns}, {experts, groups, bits / 32}};
  return {{experts, columns, groups}, {experts, bits / 8, groups}};
}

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
