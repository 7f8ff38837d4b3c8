// What every op needs: PyTorch's tensors, stream and allocator on one side, and the kept plans on the other.
#pragma once

#include <fmt/ranges.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <span>

#include "codegen/error.hpp"
#include "moejit/ops.hpp"

namespace moejit::binding {

using TorchTensor = torch::stable::Tensor;
using MaybeTensor = std::optional<TorchTensor>;
using torch::headeronly::ScalarType;

template <class... Values>
void require(bool holds, fmt::format_string<Values...> message, Values&&... values) {
  if (!holds) throw Failure(Fault::invalid_argument, message, std::forward<Values>(values)...);
}

/// Refuses a value that would wrap.
[[nodiscard]] std::int32_t narrow(std::int64_t value);

/// Refuses a tensor that is not on a GPU. A single value gets one axis.
[[nodiscard]] Tensor describe(const TorchTensor& tensor);
[[nodiscard]] Tensor describe(const MaybeTensor& tensor);

[[nodiscard]] inline DType dtype_of(const Tensor& tensor) { return static_cast<DType>(tensor.dtype); }
[[nodiscard]] inline bool is_given(const Tensor& tensor) { return tensor.rank > 0; }
[[nodiscard]] std::span<const std::int64_t> shape_of(const Tensor& tensor);

/// The size of one axis of a tensor that must have this rank.
[[nodiscard]] std::int32_t axis_size(std::string_view name, const Tensor& tensor, int rank, int axis);

/// The same memory in another shape, where that only merges axes or only splits them. Else the tensor as it is, for the
/// library to judge.
[[nodiscard]] Tensor viewed(const Tensor& tensor, std::initializer_list<std::int64_t> shape);

/// Without the rows from `rows` on.
[[nodiscard]] Tensor first_rows(Tensor tensor, std::int64_t rows);

/// From PyTorch's allocator, on the current stream.
[[nodiscard]] TorchTensor allocate(int device, std::span<const std::int64_t> shape, ScalarType dtype);
[[nodiscard]] inline TorchTensor allocate(int device, std::initializer_list<std::int64_t> shape, ScalarType dtype) {
  return allocate(device, std::span(shape), dtype);
}

/// The same memory without a tensor, which is quicker. It is freed before the kernels have run, and that is safe
/// because the allocator hands it on only in this stream's order.
using Workspace = std::unique_ptr<void, AOTITorchError (*)(void*)>;
[[nodiscard]] Workspace allocate_workspace(int device, std::size_t bytes);

[[nodiscard]] CUstream_st* current_stream(int device);

/// The process's options, for a plan on this GPU.
[[nodiscard]] Options options_for(int device);

/// Made at its first use and kept until the process ends, since a graph may hold its kernels.
[[nodiscard]] const Op& kept_op(OpKind kind, const Spec& spec, int device);

/// Adds a workspace to `args`, and queues the kept plan for this Spec and as many rows as the input has.
void run_plan(const Spec& spec, Args& args);

/// The same for a whole layer, whose Spec first gets the sizes and flags that follow from the tensors.
void run_layer(Spec spec, Args& args);

/// The same into a new tensor of the input's shape.
[[nodiscard]] TorchTensor run_into_new(const Spec& spec, Args& args, const TorchTensor& input, ScalarType dtype);

/// The same with a given choice of experts. The result has the input's dtype, or bf16 for an 8-bit input.
[[nodiscard]] TorchTensor run_experts(const Spec& spec, Args& args, const TorchTensor& input,
                                      const TorchTensor& weights, const TorchTensor& ids);

template <class OpArgs>
void run_op(OpKind kind, const Spec& spec, const OpArgs& args, int device) {
  kept_op(kind, spec, device).run(args, current_stream(device));
}

/// For the two sorts, which need a workspace.
template <class SortArgs>
void run_sort(OpKind kind, const Spec& spec, SortArgs& args, const TorchTensor& ids) {
  // The library has no 16-bit integers.
  const TorchTensor wide = ids.scalar_type() == ScalarType::Short ? torch::stable::to(ids, ScalarType::Int) : ids;
  args.ids = describe(wide);
  const int device = args.ids.device;
  const Op& op = kept_op(kind, spec, device);
  args.workspace_bytes = op.workspace_bytes(ids.numel());
  const Workspace workspace = allocate_workspace(device, args.workspace_bytes);
  args.workspace = workspace.get();
  op.run(args, current_stream(device));
}

/// Fills in the Spec's sizes and the three tensors that every top-k has.
void run_top_k(Spec spec, TopKArgs& args, const TorchTensor& logits, const TorchTensor& weights,
               const TorchTensor& ids);

/// Fills in the tensors that every align has.
void run_align(const Spec& spec, AlignArgs& args, const TorchTensor& ids, std::int64_t block_rows,
               const TorchTensor& sorted_slots, const TorchTensor& block_experts, const TorchTensor& used_entries);

/// Fills in the Spec, the input and the output.
void run_sum(SumArgs& args, const TorchTensor& input, const TorchTensor& output);

/// Scales as fp32 [experts, width], from that or from one value for each expert (`by_expert`) or for each column. Only
/// scales that are not in that form already are copied.
[[nodiscard]] MaybeTensor spread_scales(std::string_view name, const MaybeTensor& scales, std::int64_t experts,
                                        std::int64_t width, bool by_expert);

}  // namespace moejit::binding
