#include "runtime/bind_weights.hpp"

#include <algorithm>
#include <tuple>

#include "codegen/launch.hpp"
#include "runtime/shapes.hpp"

namespace moejit::runtime {
namespace {

/// Without its axes of size 1, but for one that keeps a single value from looking absent.
moejit_tensor squeezed(const moejit_tensor& tensor) {
  moejit_tensor result = tensor;
  const auto shape = shape_of(tensor);
  result.rank = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 && (result.rank > 0 || axis + 1 < shape.size())) continue;
    result.shape[result.rank] = shape[axis];
    result.strides[result.rank++] = tensor.strides[axis];
  }
  return result;
}

class WeightBinder {
 public:
  WeightBinder(const Spec& spec, const moejit_args& given, TensorCheck& check, device::Args& args)
      : spec_(spec), given_(given), check_(check), args_(args) {}

  void bind() {
    bind_experts();
    bind_group_terms();
    bind_shared_expert();
    bind_activation_scales();
  }

 private:
  /// Engines differ in the axes of size 1 that they keep, and those do not change where a value lies.
  template <class T>
  const T* dense(std::string_view name, const moejit_tensor& tensor, const Shape& shape, DType dtype,
                 bool vectorized = true) {
    const auto admit = [&](const moejit_tensor& view, std::span<const std::int64_t> sizes) {
      const Wanted wanted{
          .name = name, .shape = sizes, .dtypes = {&dtype, 1}, .contiguous = true, .vectorized = vectorized};
      return static_cast<const T*>(check_.admit(view, wanted).data);
    };
    if (!std::ranges::equal(shape_of(tensor), shape.sizes())) {
      const moejit_tensor bare = squeezed(tensor);
      const moejit_tensor bare_shape = squeezed(moejit_contiguous(nullptr, 0, 0, shape.rank, shape.axes.data()));
      if (std::ranges::equal(shape_of(bare), shape_of(bare_shape))) return admit(bare, shape_of(bare));
    }
    return admit(tensor, shape.sizes());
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
        terms.groups =
            within("the number of groups in group_scales", given_.group_scales.shape[1], 1, codegen::max_width);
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
    if (expect(spec_.smoothing, given_.smoothing, "smoothing", "the spec's smoothing")) {
      args_.smoothing = dense<float>("smoothing", given_.smoothing, {experts_, spec_.intermediate}, DType::fp32);
    }
  }

  const Spec& spec_;
  const moejit_args& given_;
  TensorCheck& check_;
  device::Args& args_;
  const std::int64_t experts_ = codegen::local_experts(spec_);
  const std::int64_t parts_ = codegen::is_gated(spec_) ? 2 : 1;
  const DType weight_dtype_ = weight_dtype(spec_);
};

}  // namespace

void bind_weights(const Spec& spec, const moejit_args& given, TensorCheck& check, device::Args& args) {
  WeightBinder(spec, given, check, args).bind();
}

}  // namespace moejit::runtime
