#include <algorithm>

#include "codegen/spec.hpp"
#include "python/binding/call.hpp"
#include "python/binding/kept.hpp"

namespace moejit::binding {
namespace {

/// Each further plan is tuned too, so they grow in few, large steps.
constexpr std::int64_t plan_growth = 16;

std::mutex options_mutex;
Options process_options;

void configure(std::optional<std::int64_t> max_tokens, std::optional<bool> tune, std::optional<double> tune_seconds,
               std::optional<bool> no_compile, std::optional<bool> portable, std::optional<std::string> cache_dir,
               std::optional<std::string> cache_path, std::optional<std::int64_t> cache_limit) {
  const std::scoped_lock lock(options_mutex);
  Options& options = process_options;
  const std::int64_t tokens = max_tokens.value_or(options.max_tokens);
  require(tokens >= 1 && tokens <= codegen::max_plan_tokens, "max_tokens is {}; it must be from 1 to {}", tokens,
          codegen::max_plan_tokens);
  require(cache_limit.value_or(0) >= 0, "cache_limit is {}; give a number of bytes", cache_limit.value_or(0));
  options.max_tokens = static_cast<int>(tokens);
  options.tune_seconds = tune_seconds.value_or(options.tune_seconds);
  options.portable = portable.value_or(options.portable);
  if (tune) options.tune = tune;
  if (no_compile) options.no_compile = no_compile;
  if (cache_dir) options.cache_dir = std::move(cache_dir);
  if (cache_path) options.cache_path = std::move(cache_path);
  if (cache_limit) options.cache_limit = *cache_limit;
}

/// The smallest that serves `tokens`.
const Plan& kept_plan(const Spec& spec, int device, int tokens) {
  static Kept<SpecKey, Plan> plans;
  const SpecKey key(spec, device, tokens);
  const auto serves = [&](const SpecKey& found) { return found.fields == key.fields && found.device == device; };
  return plans.get(key, serves, [&] {
    require(tokens <= codegen::max_plan_tokens, "the token count is {}; the limit is {}, so split the batch", tokens,
            codegen::max_plan_tokens);
    Options options = options_for(device);
    while (options.max_tokens < tokens) {
      options.max_tokens = narrow(std::min<std::int64_t>(plan_growth * options.max_tokens, codegen::max_plan_tokens));
    }
    return std::pair(SpecKey(spec, device, options.max_tokens), Plan(spec, options));
  });
}

void complete_widths(Spec& spec, const Args& args) {
  if (codegen::is_packed(spec)) {
    require(spec.intermediate > 0, "intermediate is not given; packed weights do not show it, so pass it");
    return;
  }
  if (spec.intermediate == 0) spec.intermediate = axis_size("down", args.down, 3, spec.transposed ? 1 : 2);
  if (spec.shared_intermediate == 0 && is_given(args.shared_down)) {
    spec.shared_intermediate = axis_size("shared_down", args.shared_down, 2, 1);
  }
  // The plan checks this too, but only after seconds of compiling and tuning for a layer that does not exist.
  const std::int64_t rows = std::int64_t{codegen::is_gated(spec) ? 2 : 1} * spec.intermediate;
  std::array<std::int64_t, 3> wanted = {args.gate_up.shape[0], rows, spec.hidden};
  if (spec.transposed) std::swap(wanted[1], wanted[2]);
  require(std::ranges::equal(shape_of(args.gate_up), wanted),
          "gate_up has shape {}; with this input, down and activation it must be {}", shape_of(args.gate_up), wanted);
}

void complete_routing(Spec& spec, const Args& args) {
  if (spec.top_k == 0 && spec.layout != Layout::tokens) spec.top_k = 1;
  if (spec.top_k == 0) {
    require(is_given(args.ids), "there are no ids and top_k is not given; pass ids and weights, or top_k and logits");
    spec.top_k = axis_size("ids", args.ids, 2, 1);
  }
  const int held = narrow(args.gate_up.shape[0]);
  if (spec.experts == 0) {
    spec.experts =
        narrow(is_given(args.expert_map) ? args.expert_map.shape[0] : std::int64_t{spec.first_expert} + held);
    // A rank may hold fewer experts than a token chooses. Ids past its own are skipped either way.
    if (is_given(args.ids) && !is_given(args.expert_map)) spec.experts = std::max(spec.experts, spec.top_k);
  }
  if (spec.local_experts == 0 && held != spec.experts) spec.local_experts = held;
}

}  // namespace

Options options_for(int device) {
  const std::scoped_lock lock(options_mutex);
  Options options = process_options;
  options.device = device;
  return options;
}

const Op& kept_op(OpKind kind, const Spec& spec, int device) {
  static Kept<SpecKey, Op> ops;
  return ops.get({spec, device, static_cast<int>(kind)}, [&] { return Op(kind, spec, options_for(device)); });
}

void run_plan(const Spec& spec, Args& args) {
  const int device = args.input.device;
  const int tokens = narrow(args.input.shape[0] * (spec.layout == Layout::batched ? args.input.shape[1] : 1));
  const Plan& plan = kept_plan(spec, device, tokens);
  args.workspace_bytes = plan.workspace_bytes(tokens);
  const Workspace workspace = allocate_workspace(device, args.workspace_bytes);
  args.workspace = workspace.get();
  plan.run(args, current_stream(device));
}

void run_layer(Spec spec, Args& args) {
  const int rank = spec.layout == Layout::batched ? 3 : 2;
  if (spec.hidden == 0) spec.hidden = axis_size("input", args.input, rank, rank - 1);
  spec.dtype = dtype_of(args.output);
  require(spec.dtype != DType::e4m3 && spec.dtype != DType::int8,
          "the output would have 8 bits; with an 8-bit input, pass a bf16 or fp16 tensor as `out`");
  if (!spec.gemm_only) complete_widths(spec, args);
  complete_routing(spec, args);
  spec.quantized_input |= dtype_of(args.input) == DType::e4m3 || dtype_of(args.input) == DType::int8;
  spec.gate_up_bias |= is_given(args.gate_up_bias);
  spec.down_bias |= is_given(args.down_bias);
  spec.shared_gate |= is_given(args.shared_gate);
  spec.hash_routing |= is_given(args.hash_table);
  spec.expert_map |= is_given(args.expert_map);
  spec.static_scales |= is_given(args.input_scale) || is_given(args.activation_scale);
  spec.smoothing |= is_given(args.smoothing);
  spec.act_order |= is_given(args.input_order);
  run_plan(spec, args);
}

TorchTensor run_into_new(const Spec& spec, Args& args, const TorchTensor& input, ScalarType dtype) {
  args.input = describe(input);
  TorchTensor output = allocate(args.input.device, shape_of(args.input), dtype);
  args.output = describe(output);
  run_layer(spec, args);
  return output;
}

TorchTensor run_experts(const Spec& spec, Args& args, const TorchTensor& input, const TorchTensor& weights,
                        const TorchTensor& ids) {
  args.weights = describe(weights);
  args.ids = describe(ids);
  return run_into_new(spec, args, input, input.element_size() == 1 ? ScalarType::BFloat16 : input.scalar_type());
}

void run_top_k(Spec spec, TopKArgs& args, const TorchTensor& logits, const TorchTensor& weights,
               const TorchTensor& ids) {
  args.logits = describe(logits);
  args.weights = describe(weights);
  args.ids = describe(ids);
  spec.experts = axis_size("logits", args.logits, 2, 1);
  spec.top_k = axis_size("weights", args.weights, 2, 1);
  args.slot_numbers = viewed(args.slot_numbers, {args.logits.shape[0], spec.top_k});
  run_op(OpKind::top_k, spec, args, args.logits.device);
}

void run_align(const Spec& spec, AlignArgs& args, const TorchTensor& ids, std::int64_t block_rows,
               const TorchTensor& sorted_slots, const TorchTensor& block_experts, const TorchTensor& used_entries) {
  args.block_rows = narrow(block_rows);
  args.sorted_slots = describe(sorted_slots);
  args.block_experts = describe(block_experts);
  args.used_entries = describe(used_entries);
  run_sort(OpKind::align, spec, args, ids);
}

void run_sum(SumArgs& args, const TorchTensor& input, const TorchTensor& output) {
  args.input = describe(input);
  args.output = describe(output);
  const Spec spec{.top_k = axis_size("input", args.input, 3, 1),
                  .hidden = axis_size("input", args.input, 3, 2),
                  .dtype = dtype_of(args.input)};
  for (Tensor* per_slot : {&args.weights, &args.mask, &args.ids}) {
    *per_slot = viewed(*per_slot, {args.input.shape[0], spec.top_k});
  }
  run_op(OpKind::sum, spec, args, args.input.device);
}

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "configure(int? max_tokens, bool? tune, float? tune_seconds, bool? no_compile, bool? portable, str? cache_dir, "
      "str? cache_path, int? cache_limit) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("configure", TORCH_BOX(&configure));
}

}  // namespace moejit::binding
