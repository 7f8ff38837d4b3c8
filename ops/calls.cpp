#include "ops/calls.hpp"

#include <cmath>

#include "codegen/spec.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::ops {
namespace {

using codegen::ceil_div;
using device::Divisor;
using device::Table;
using runtime::expect;
using runtime::floats;
using runtime::integers;
using runtime::is_given;
using runtime::only_fp32;
using runtime::only_int32;
using runtime::within;
using DTypes = std::span<const DType>;
using Sizes = std::initializer_list<std::int64_t>;

constexpr std::array only_uint8 = {DType::uint8};
constexpr std::array any_integers = {DType::int32, DType::int64, DType::int8, DType::uint8};

/// The length of a tensor's first axis.
int rows_of(std::string_view name, const moejit_tensor& tensor, std::int64_t most) {
  if (tensor.rank == 0) throw Failure(Fault::invalid_argument, "{} is missing (its rank is 0); the op needs it", name);
  if (tensor.shape[0] >= 0 && tensor.shape[0] <= most) return static_cast<int>(tensor.shape[0]);
  throw Failure(Fault::invalid_argument, "{} has length {}; it must be from 0 to {}, so split the call", name,
                tensor.shape[0], most);
}

/// The tensors of one call.
class Tensors : public runtime::TensorCheck {
 public:
  Tensors(const Setup& setup, Kind kind) : TensorCheck(setup.device) {
    if (setup.kind == kind) return;
    throw Failure(Fault::invalid_argument, "the op is of kind {}; this call needs one of kind {}",
                  codegen::name_of(setup.kind), codegen::name_of(kind));
  }

  Table input(std::string_view name, const moejit_tensor& tensor, Sizes shape, DTypes dtypes) {
    return admit(tensor, {.name = name, .shape = shape, .dtypes = dtypes});
  }
  Table optional(std::string_view name, const moejit_tensor& tensor, Sizes shape, DTypes dtypes) {
    return is_given(tensor) ? input(name, tensor, shape, dtypes) : Table{};
  }
  Table output(std::string_view name, const moejit_tensor& tensor, Sizes shape, DTypes dtypes) {
    return admit(tensor, {.name = name, .shape = shape, .dtypes = dtypes, .written = true});
  }
  int* output_list(std::string_view name, const moejit_tensor& tensor, int length) {
    return static_cast<int*>(output(name, tensor, {length}, only_int32).data);
  }
  const int* expert_map(const moejit_tensor& tensor, int length) {
    return static_cast<const int*>(input("expert_map", tensor, {length}, only_int32).data);
  }
};

/// What align and token index share on the way in.
template <class Args>
device::SortJob sort_job(const Setup& setup, const Args& args, Tensors& tensors) {
  const int columns = args.ids.rank > 1 ? within("the width of ids", args.ids.shape[1], 1, max_slots) : 1;
  const std::array<std::int64_t, 2> shape{rows_of("ids", args.ids, max_slots / columns), columns};
  device::SortJob job{};
  job.slots = static_cast<int>(shape[0]) * columns;
  job.ids = tensors.admit(args.ids, {.name = "ids",
                                     .shape = std::span(shape).first(args.ids.rank > 1 ? 2 : 1),
                                     .dtypes = any_integers,
                                     .contiguous = true});
  if (expect(setup.spec.expert_map, args.expert_map, "expert_map", "a spec that has expert_map")) {
    job.expert_map = tensors.expert_map(args.expert_map, setup.spec.experts);
  }
  if (const std::size_t needed = workspace_bytes(setup, job.slots); needed > 0) {
    tensors.admit_workspace(args.workspace, args.workspace_bytes, needed, static_cast<int>(shape[0]));
    job.chunk_counts = static_cast<int*>(args.workspace);
  }
  return job;
}

Call<device::SortJob> sort_call(const Setup& setup, device::SortJob job) {
  const Shape& shape = setup.shapes[0];
  const int warps = shape.threads / 32;
  const int steps = std::max(ceil_div(job.slots, shape.most_blocks * shape.threads), 1);
  int blocks = ceil_div(job.slots, steps * shape.threads);
  int chunk_blocks = ceil_div(blocks, shape.chunks);
  if (job.chunk_counts == nullptr) {
    // Blocks without slots of their own help with the padding.
    const int helpful =
        std::max(ceil_div(codegen::local_experts(setup.spec), warps), ceil_div(job.entry_count, 4 * shape.threads));
    chunk_blocks = blocks = std::max(blocks, std::min(helpful, shape.most_blocks / 2));
  }
  job.warp_slots = 32 * steps;
  job.chunk_blocks = Divisor(chunk_blocks);
  job.chunk_slots = chunk_blocks * steps * shape.threads;
  return {job,
          {{{1, static_cast<unsigned>(job.chunk_counts == nullptr ? 0 : shape.chunks)},
            {0, static_cast<unsigned>(blocks)}}}};
}

Call<device::RowJob> row_call(const Setup& setup, const device::RowJob& job) {
  const Shape& widest = setup.shapes[0];
  const auto is_aligned = [&](const Table& table) {
    return reinterpret_cast<std::uintptr_t>(table.data) % widest.piece_bytes == 0 &&
           table.stride % widest.elements == 0;
  };
  const int kernel = is_aligned(job.input) && is_aligned(job.output) && is_aligned(job.residual) ? 0 : 1;
  const Shape& shape = setup.shapes[kernel];
  const std::int64_t warps = std::int64_t{job.output_rows} * ceil_div(shape.pieces, 32 * shape.depth);
  within("the number of warps that the output needs", warps, 0, std::numeric_limits<int>::max());
  return {job, {{{kernel, static_cast<unsigned>(ceil_div<std::int64_t>(warps, shape.threads / 32))}}}};
}

void bind_selection(const Spec& spec, const moejit_top_k_args& args, Tensors& tensors, device::TopKJob& job) {
  const bool takes_bias = codegen::uses_selection_bias(spec);
  const moejit_tensor& bias = args.selection_bias;
  constexpr std::string_view biased_routers = "sigmoid_grouped, sigmoid_bias, sqrtsoftplus and softmax_bias";
  expect(takes_bias, bias, "selection_bias", biased_routers);
  if (args.activated != 0 && !takes_bias) {
    throw Failure(Fault::invalid_argument, "activated is set, but is used only with {}; clear it", biased_routers);
  }
  job.activated = args.activated != 0;
  job.bias_includes_scores = args.bias_includes_scores != 0;
  if (bias.rank == 2 || job.bias_includes_scores) {
    job.selection_bias = tensors.input("selection_bias", bias, {job.tokens, spec.experts}, floats);
  } else {
    job.selection_bias = tensors.optional("selection_bias", bias, {spec.experts}, floats);
    job.selection_bias.stride = 0;
  }
  expect(spec.hash_routing, args.token_ids, "token_ids", "hash_routing");
  if (expect(spec.hash_routing, args.hash_table, "hash_table", "hash_routing")) {
    job.vocabulary = rows_of("hash_table", args.hash_table, std::numeric_limits<int>::max());
    job.hash_table = tensors.input("hash_table", args.hash_table, {job.vocabulary, spec.top_k}, integers);
    job.token_ids = tensors.input("token_ids", args.token_ids, {job.tokens}, integers);
    job.token_ids.stride = 1;
  }
}

}  // namespace

std::size_t workspace_bytes(const Setup& setup, std::int64_t slots) {
  const Shape& shape = setup.shapes[0];
  if (within("slots", slots, 0, max_slots) <= shape.most) return 0;
  return sizeof(int) * shape.chunks * codegen::local_experts(setup.spec);
}

Call<device::TopKJob> call_for(const Setup& setup, const moejit_top_k_args& args) {
  const Spec& spec = setup.spec;
  Tensors tensors(setup, Kind::top_k);
  device::TopKJob job{};
  job.tokens = rows_of("logits", args.logits, max_slots / spec.top_k);
  job.logits = tensors.input("logits", args.logits, {job.tokens, spec.experts}, floats);
  job.chosen_ids = tensors.output("ids", args.ids, {job.tokens, spec.top_k}, integers);
  job.chosen_weights = tensors.output("weights", args.weights, {job.tokens, spec.top_k}, only_fp32);
  if (is_given(args.slot_numbers)) {
    job.slot_numbers = tensors.output("slot_numbers", args.slot_numbers, {job.tokens, spec.top_k}, only_int32);
  }
  job.choice_major = args.choice_major != 0;
  job.is_padding =
      static_cast<device::u8*>(tensors.optional("is_padding", args.is_padding, {job.tokens}, only_uint8).data);
  bind_selection(spec, args, tensors, job);
  if (expect(spec.router == Router::gemma4, args.expert_scales, "expert_scales", "the gemma4 router")) {
    job.expert_scales = tensors.input("expert_scales", args.expert_scales, {spec.experts}, floats);
  }
  job.norm_epsilon = args.norm_epsilon;
  const bool normalizes = spec.renormalize || spec.router == Router::topk_then_softmax;
  if (job.norm_epsilon != 0 && (normalizes || !std::isnormal(job.norm_epsilon) || job.norm_epsilon < 0)) {
    throw Failure(Fault::invalid_argument,
                  "norm_epsilon is {}; it must be 0, or else positive and for a router that does not renormalize",
                  job.norm_epsilon);
  }
  tensors.check_overlaps();
  const bool is_long = job.tokens > setup.shapes[0].most;
  const int kernel = is_long && (job.logits.type != device::Type::fp32 || setup.shapes.back().takes_fp32)
                         ? static_cast<int>(setup.shapes.size()) - 1
                         : 0;
  const Shape& shape = setup.shapes[kernel];
  return {job, {{{kernel, static_cast<unsigned>(ceil_div(job.tokens, shape.threads / shape.lanes))}}}};
}

Call<device::SortJob> call_for(const Setup& setup, const moejit_align_args& args) {
  Tensors tensors(setup, Kind::align);
  device::SortJob job = sort_job(setup, args, tensors);
  const int rows = within("block_rows", args.block_rows, 1, max_block_rows);
  job.block_rows = Divisor(rows);
  job.entry_count = rows_of("sorted_slots", args.sorted_slots, 2 * max_slots - 1);
  job.block_count = rows_of("block_experts", args.block_experts, 2 * max_slots - 1);
  const int most_blocks = (job.slots + std::min(job.slots, codegen::local_experts(setup.spec)) * (rows - 1)) / rows;
  if (job.entry_count < most_blocks * rows || job.block_count < most_blocks) {
    throw Failure(Fault::invalid_argument,
                  "sorted_slots and block_experts have lengths {} and {}; {} slots in blocks of {} may need {} and {}",
                  job.entry_count, job.block_count, job.slots, rows, most_blocks * rows, most_blocks);
  }
  job.entries = tensors.output_list("sorted_slots", args.sorted_slots, job.entry_count);
  job.block_experts = tensors.output_list("block_experts", args.block_experts, job.block_count);
  job.used = tensors.output_list("used_entries", args.used_entries, 1);
  if (is_given(args.kept_slots)) job.kept_slots = tensors.output_list("kept_slots", args.kept_slots, job.slots);
  job.tail_expert = args.tail_expert;
  job.padding = args.token_numbers != 0 ? 0 : job.slots;
  if (args.token_numbers != 0 && args.ids.rank == 2)
    job.slots_per_number = Divisor(static_cast<int>(args.ids.shape[1]));
  tensors.check_overlaps();
  return sort_call(setup, job);
}

Call<device::SortJob> call_for(const Setup& setup, const moejit_token_index_args& args) {
  Tensors tensors(setup, Kind::token_index);
  device::SortJob job = sort_job(setup, args, tensors);
  job.entry_count = job.slots;
  job.entries = tensors.output_list("row_slots", args.row_slots, job.slots);
  job.padding = -1;
  job.slot_rows = tensors.output_list("slot_rows", args.slot_rows, job.slots);
  job.counts = tensors.output_list("counts", args.counts, codegen::local_experts(setup.spec));
  if (is_given(args.used_rows)) job.used = tensors.output_list("used_rows", args.used_rows, 1);
  tensors.check_overlaps();
  return sort_call(setup, job);
}

Call<device::RowJob> call_for(const Setup& setup, const moejit_expand_args& args) {
  const Spec& spec = setup.spec;
  Tensors tensors(setup, Kind::expand);
  device::RowJob job{};
  job.input_rows = rows_of("input", args.input, max_slots / spec.top_k);
  job.output_rows = rows_of("output", args.output, max_slots);
  job.input = tensors.input("input", args.input, {job.input_rows, spec.hidden}, {&spec.dtype, 1});
  job.indices = tensors.input("row_slots", args.row_slots, {job.output_rows}, integers);
  job.output = tensors.output("output", args.output, {job.output_rows, spec.hidden}, {&spec.dtype, 1});
  tensors.check_overlaps();
  return row_call(setup, job);
}

Call<device::RowJob> call_for(const Setup& setup, const moejit_activation_args& args) {
  const Spec& spec = setup.spec;
  Tensors tensors(setup, Kind::activation);
  device::RowJob job{};
  job.output_rows = rows_of("input", args.input, max_slots);
  job.input = tensors.input("input", args.input,
                            {job.output_rows, (codegen::is_gated(spec) ? 2 : 1) * spec.intermediate}, {&spec.dtype, 1});
  job.output = tensors.output("output", args.output, {job.output_rows, spec.intermediate}, {&spec.dtype, 1});
  tensors.check_overlaps();
  return row_call(setup, job);
}

Call<device::RowJob> call_for(const Setup& setup, const moejit_sum_args& args) {
  const Spec& spec = setup.spec;
  const DTypes dtype{&spec.dtype, 1};
  Tensors tensors(setup, Kind::sum);
  device::RowJob job{};
  const int tokens = job.output_rows = rows_of("output", args.output, max_slots / spec.top_k);
  job.output = tensors.output("output", args.output, {tokens, spec.hidden}, dtype);
  if (is_given(args.slot_rows)) {
    job.input_rows = rows_of("input", args.input, max_slots);
    job.input = tensors.input("input", args.input, {job.input_rows, spec.hidden}, dtype);
  } else {
    job.input_rows = tokens * spec.top_k;
    job.input = tensors.input("input", args.input, {tokens, spec.top_k, spec.hidden}, dtype);
  }
  job.indices = tensors.optional("slot_rows", args.slot_rows, {tokens, spec.top_k}, integers);
  job.weights = tensors.optional("weights", args.weights, {tokens, spec.top_k}, floats);
  job.mask = tensors.optional("mask", args.mask, {tokens, spec.top_k}, only_uint8);
  job.ids = tensors.optional("ids", args.ids, {tokens, spec.top_k}, integers);
  if (expect(is_given(args.ids), args.expert_map, "expert_map", "ids") && is_given(args.expert_map)) {
    job.mapped_experts = within("the length of expert_map", args.expert_map.shape[0], 1, max_slots);
    job.expert_map = tensors.expert_map(args.expert_map, job.mapped_experts);
  }
  job.residual = runtime::is_same_view(args.residual, args.output)
                     ? job.output
                     : tensors.optional("residual", args.residual, {tokens, spec.hidden}, dtype);
  job.scale = args.scale;
  tensors.check_overlaps();
  return row_call(setup, job);
}

}  // namespace moejit::ops
