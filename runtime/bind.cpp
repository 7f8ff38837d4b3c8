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

constexpr std::array floats = {DType::fp32, DType::bf16, DType::fp16};
constexpr std::array integers = {DType::int32, DType::int64};
constexpr std::array only_fp32 = {DType::fp32};
constexpr std::array only_int32 = {DType::int32};

bool is_given(const moejit_tensor& tensor) { return tensor.rank != 0 || tensor.data != nullptr; }

/// Whether the tensor is needed. One that would be ignored is refused, since its caller expects other arithmetic.
bool expect(bool needed, const moejit_tensor& tensor, std::string_view name, std::string_view only_with) {
  if (!needed && is_given(tensor)) {
    throw Failure(Fault::invalid_argument, "{} is given, but is used only with {}; leave it out", name, only_with);
  }
  return needed;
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

bool is_same_view(const moejit_tensor& a, const moejit_tensor& b) {
  const Sizes shape = shape_of(a);
  bool same = a.data == b.data && a.dtype == b.dtype && a.device == b.device && std::ranges::equal(shape, shape_of(b));
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    same &= shape[axis] == 1 || a.strides[axis] == b.strides[axis];
  return same;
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
    bind_shared_expert();
    bind_activation_scales();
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

  device::Rows rows(std::string_view name, const moejit_tensor& tensor, bool written) {
    const device::Table admitted = per_row(
        tensor, spec_.hidden, {.name = name, .dtypes = {&spec_.dtype, 1}, .vectorized = true, .written = written});
    return {.data = static_cast<device::u16*>(admitted.data), .stride = admitted.stride};
  }

  device::Table lookup(std::string_view name, const moejit_tensor& tensor, const Shape& shape, DTypes dtypes) {
    return check_.admit(tensor, {.name = name, .shape = shape.sizes(), .dtypes = dtypes});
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
      args_.input = rows("input", given_.input, false);
      return;
    }
    const device::Table bytes =
        per_row(given_.input, spec_.hidden, {.name = "input", .dtypes = {&weight_dtype_, 1}, .vectorized = true});
    args_.input = {.data = static_cast<device::u16*>(bytes.data), .stride = bytes.stride / 2};
  }

  void bind_output() {
    args_.output = rows("output", given_.output, true);
    const bool sums = spec_.layout == Layout::tokens;
    if (!expect(sums && is_given(given_.residual), given_.residual, "residual", "the tokens layout")) return;
    args_.residual =
        is_same_view(given_.residual, given_.output) ? args_.output : rows("residual", given_.residual, false);
  }

  struct Named {
    std::string_view name;
    const moejit_tensor& tensor;
  };

  std::pair<const void*, const float*> gemm(const codegen::Matrix& matrix, bool shared, Named weights, Named scales) {
    const bool exists = !shared || spec_.shared_intermediate > 0;
    if (!expect(exists, weights.tensor, weights.name, "the spec's shared_intermediate")) {
      expect(false, scales.tensor, scales.name, "the spec's shared_intermediate");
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
    std::tie(args_.down, args_.scales.down) =
        gemm(codegen::down_matrix(spec_, width), false, {"down", given_.down}, {"down_scales", given_.down_scales});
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
    args_.activation_scale = static_scale("activation_scale", given_.activation_scale);
    if (expect(spec_.quantized_input && !spec_.static_scales, given_.input_scales, "input_scales",
               "the spec's quantized_input, without static_scales")) {
      args_.input_scales = table("input_scales", given_.input_scales, input_scale_columns(spec_), only_fp32);
    }
    if (expect(spec_.smoothing, given_.smoothing, "smoothing", "the spec's smoothing")) {
      args_.smoothing = dense<float>("smoothing", given_.smoothing, {experts_, spec_.intermediate}, DType::fp32);
    }
  }

  void bind_choice() {
    const bool chooses = spec_.layout == Layout::tokens;
    const bool supplied = chooses && !is_given(given_.logits) && (is_given(given_.ids) || is_given(given_.weights));
    const bool routes = chooses && !supplied;
    if (expect(routes, given_.logits, "logits", "the tokens layout")) {
      args_.logits = table("logits", given_.logits, spec_.experts, floats);
    }
    if (expect(supplied, given_.ids, "ids", "the tokens layout, in place of logits")) {
      args_.ids = table("ids", given_.ids, spec_.top_k, integers);
    }
    if (expect(supplied || (!chooses && is_given(given_.weights)), given_.weights, "weights",
               "ids, in place of logits")) {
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
    if (expect(spec_.expert_map, given_.expert_map, "expert_map", "the spec's expert_map")) {
      args_.expert_map = static_cast<int*>(lookup("expert_map", given_.expert_map, {spec_.experts}, only_int32).data);
    }
    if (expect(spec_.layout != Layout::tokens, given_.counts, "counts", "the sorted and batched layouts")) {
      args_.counts = static_cast<int*>(lookup("counts", given_.counts, {experts_}, only_int32).data);
    }
  }

  const Spec& spec_;
  const moejit_args& given_;
  const std::int64_t experts_ = codegen::local_experts(spec_);
  const std::int64_t parts_ = codegen::is_gated(spec_) ? 2 : 1;
  const DType weight_dtype_ = weight_dtype(spec_);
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
  if (codegen::is_packed(spec)) shapes.weights = each(codegen::weight_bytes(spec, matrix));
  if (spec.weights == WeightFormat::fp8_block) {
    shapes.scales = each(std::int64_t{matrix.halves} * codegen::ceil_div(matrix.columns, device::scale_block),
                         codegen::ceil_div<std::int64_t>(depth, device::scale_block));
  }
  return shapes;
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
