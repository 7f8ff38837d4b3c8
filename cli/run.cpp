#include <algorithm>
#include <nlohmann/json.hpp>

#include "api/prepare.hpp"
#include "cli/gpu.hpp"
#include "codegen/spec.hpp"
#include "runtime/bind.hpp"
#include "runtime/clock.hpp"
#include "runtime/shapes.hpp"
#include "tuning/check.hpp"
#include "tuning/timing.hpp"

namespace moejit::cli {
namespace {

/// A Problem's call as an engine would describe it to the C ABI.
moejit_args as_c_args(const runtime::Plan& plan, const device::Args& args, const runtime::DeviceBuffer& workspace) {
  const Spec& spec = plan.spec();
  using runtime::Shape;
  const auto typed = [&](const void* data, auto type, const Shape& shape) {
    if (data == nullptr) return moejit_tensor{};
    return moejit_contiguous(data, static_cast<int>(type), plan.device().ordinal, shape.rank, shape.axes.data());
  };
  const auto tensor = [&](const void* data, const Shape& shape) { return typed(data, spec.dtype, shape); };
  const auto table = [&](const device::Table& any, const Shape& shape) { return typed(any.data, any.type, shape); };
  const std::int64_t experts = codegen::local_experts(spec);
  const std::int64_t halves = codegen::is_gated(spec) ? 2 : 1;
  const Shape rows =
      spec.layout == Layout::batched ? Shape{experts, args.batch_rows, spec.hidden} : Shape{args.tokens, spec.hidden};

  moejit_args call{};
  call.struct_size = sizeof call;
  call.input = typed(args.input.data, spec.quantized_input ? runtime::weight_dtype(spec) : spec.dtype, rows);
  const auto with_width = [&](std::int64_t width) {
    Shape shape = rows;
    shape.axes[shape.rank - 1] = width;
    return shape;
  };
  const int width = reference::output_width(spec);
  call.output =
      tensor(args.output.data, spec.layout == Layout::tokens ? Shape{reference::output_height(spec, args.tokens), width}
                                                             : with_width(width));
  call.ids = table(args.ids, {args.tokens, spec.top_k});
  call.logits = table(args.logits, {args.tokens, spec.experts});
  const auto describe_experts = [&](bool shared, const codegen::Matrix& matrix, const void* data, const float* scales) {
    const runtime::MatrixShapes shapes = runtime::matrix_shapes(spec, matrix, shared);
    return std::pair(typed(data, runtime::weight_dtype(spec), shapes.weights),
                     typed(scales, DType::fp32, shapes.scales));
  };
  std::tie(call.gate_up, call.gate_up_scales) =
      describe_experts(false, codegen::gate_up_matrix(spec, spec.intermediate), args.gate_up, args.scales.gate_up);
  std::tie(call.down, call.down_scales) =
      describe_experts(false, codegen::down_matrix(spec, spec.intermediate), args.down, args.scales.down);
  std::tie(call.shared_gate_up, call.shared_gate_up_scales) = describe_experts(
      true, codegen::gate_up_matrix(spec, spec.shared_intermediate), args.shared_gate_up, args.shared_scales.gate_up);
  std::tie(call.shared_down, call.shared_down_scales) = describe_experts(
      true, codegen::down_matrix(spec, spec.shared_intermediate), args.shared_down, args.shared_scales.down);
  call.workspace = workspace.data();
  call.workspace_bytes = workspace.size();
  call.gate_up_bias = tensor(args.gate_up_bias, {experts, halves * spec.intermediate});
  call.down_bias = tensor(args.down_bias, {experts, spec.hidden});
  call.shared_gate = tensor(args.shared_gate, {spec.hidden});
  call.selection_bias = table(args.selection_bias, {spec.experts});
  call.expert_scales = table(args.expert_scales, {spec.experts});
  call.token_ids = table(args.token_ids, {args.tokens});
  call.hash_table = table(args.hash_table, {args.vocabulary, spec.top_k});
  call.expert_map = typed(args.expert_map, DType::int32, {spec.experts});
  call.counts = typed(args.counts, DType::int32, {experts});
  call.input_scale = typed(args.input_scale, DType::fp32, {1});
  call.activation_scale = typed(args.activation_scale, DType::fp32, {1});
  call.input_scales = table(args.input_scales, with_width(runtime::input_scale_columns(spec)));
  call.smoothing = typed(args.smoothing, DType::fp32, {experts, spec.intermediate});
  call.input_order = typed(args.input_order, DType::int32, {experts, spec.hidden});
  if (const device::SlotBlocks& blocks = args.blocks; blocks.slots != nullptr) {
    call.sorted_slots = typed(blocks.slots, DType::int32, {blocks.entries});
    call.block_experts = typed(blocks.experts, DType::int32, {codegen::ceil_div(blocks.entries, blocks.block_rows)});
    call.used_entries = typed(blocks.used, DType::int32, {1});
    call.block_rows = blocks.block_rows;
  }
  const runtime::GroupShapes groups = runtime::group_shapes(spec, args.group_terms.groups);
  call.group_scales = typed(args.group_terms.scales, runtime::group_scale_dtype(spec), groups.scales);
  call.group_zeros = typed(args.group_terms.zeros, runtime::weight_dtype(spec), groups.zeros);
  call.group_index = typed(args.group_terms.index, DType::int32, {experts, spec.hidden});
  return call;
}

/// The median time that the host spends in one call, with the checks of its tensors.
double host_us(const runtime::Plan& plan, const tuning::Problem& problem, const device::Args& args) {
  const moejit_args call = as_c_args(plan, args, problem.workspace());
  const runtime::Stream& stream = problem.probe().stream();
  std::vector<double> times(21);
  for (double& us : times) {
    const Clock::time_point start = Clock::now();
    plan.run(runtime::bind(plan.spec(), plan.max_tokens(), plan.device().ordinal, call), call.workspace, stream.get());
    us = 1e6 * seconds_since(start);
  }
  stream.synchronize();
  return tuning::median(times);
}

std::size_t output_elements(const Spec& spec, int tokens) {
  return std::size_t{1} * reference::output_height(spec, tokens) * reference::output_width(spec);
}

/// How many of `repeats` runs give other bits than the output holds now.
int count_differing_runs(const runtime::Plan& plan, const tuning::Problem& problem, const device::Args& args,
                         int repeats) {
  const runtime::Stream& stream = problem.probe().stream();
  std::vector<device::u16> first(output_elements(plan.spec(), args.tokens));
  std::vector<device::u16> again(first.size());
  const std::size_t bytes = first.size() * sizeof(device::u16);
  stream.copy(first.data(), args.output.data, bytes);
  int differing = 0;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    stream.fill(args.output.data, tuning::poison, bytes);
    plan.run(args, problem.workspace().data(), stream.get());
    stream.copy(again.data(), args.output.data, bytes);
    differing += again != first ? 1 : 0;
  }
  return differing;
}

Json run_layer(const Gpu& gpu, const std::string& name, const Spec& spec, const RunOptions& options) {
  const int tokens = options.tokens;
  const auto [plan, stats] = api::prepare_plan(spec, options.max_tokens.value_or(tokens), gpu.device, gpu.settings);
  const tuning::Probe probe = gpu.make_probe();
  tuning::Problem problem(probe, spec, problem_options(options.routing, tokens, !options.check_only));
  const tuning::Checker checker(problem, std::array{tokens});
  const tuning::Launch launch = tuning::launch_of(plan);
  std::vector<device::Args> calls = problem.calls(tokens);

  const reference::Tolerance tolerance = tuning::tolerance_of(spec, plan.config_for(calls.front().tokens));
  const tuning::CheckResult eager = checker.check(tokens, launch, tolerance);
  const runtime::Graph graph(
      probe.stream().get(), [&] { launch(calls.front(), problem.workspace().data(), probe.stream().get()); },
      CU_STREAM_CAPTURE_MODE_GLOBAL);
  graph.launch(probe.stream().get());
  const tuning::CheckResult replayed = checker.check(
      tokens, [&](const device::Args&, void*, CUstream stream) { graph.launch(stream); }, tolerance);
  const bool is_quick = output_elements(spec, tokens) <= 1 << 23;
  const int repeats = options.repeats.value_or(is_quick ? 100 : 10);
  const int differing = count_differing_runs(plan, problem, calls.front(), repeats);

  std::vector<std::string> faults;
  if (!eager.passed()) faults.push_back("eagerly, " + eager.fault);
  if (!replayed.passed()) faults.push_back("in a graph, " + replayed.fault);
  if (differing > 0) faults.push_back(fmt::format("{} of {} repeated runs gave other bits", differing, repeats));

  Json report = {{"layer", name},
                 {"spec", to_json(spec)},
                 {"tokens", calls.front().tokens},
                 {"passed", faults.empty()},
                 {"faults", faults},
                 {"error", std::max(eager.error, replayed.error)},
                 {"compared_rows", eager.compared_rows},
                 {"repeats", repeats},
                 {"config", to_string(plan.config_for(tokens))},
                 {"plan_seconds", stats.seconds},
                 {"compiled", stats.compiled},
                 {"cached", stats.cached},
                 {"tuned", stats.tuned},
                 {"workspace_bytes", plan.workspace_bytes(tokens)}};
  if (options.check_only) return report;
  const double distinct = problem.match_distinct_experts(tokens, std::nullopt);
  calls = problem.calls(tokens);
  report["distinct_experts"] = distinct;
  report["time_us"] = tuning::TimedGraph(problem, calls, launch).measure_us();
  report["read_us"] = tuning::read_limit_us(problem, tokens, distinct);
  report["host_us"] = host_us(plan, problem, calls.front());
  return report;
}

void print_layer(const Json& report, const std::string& gpu) {
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  const auto whole = [&](const char* key) { return report[key].get<std::int64_t>(); };
  const auto line = [](std::string_view label, const std::string& text) { fmt::print("  {:<11}{}\n", label, text); };
  const auto faults = report["faults"].get<std::vector<std::string>>();
  fmt::print("{}, {} tokens, on {}\n", report["layer"].get<std::string>(), whole("tokens"), gpu);
  line("check", faults.empty() ? fmt::format("passed, eagerly and in a replayed graph; {} runs gave identical bits",
                                             whole("repeats"))
                               : fmt::format("FAILED: {}", fmt::join(faults, "; ")));
  line("error", fmt::format("{:.4f} (relative L2, the worst of {} rows)", number("error"), whole("compared_rows")));
  if (report.contains("time_us")) {
    line("time", fmt::format("{:.1f} us, with {:.1f} experts in use", number("time_us"), number("distinct_experts")));
    line("read limit", fmt::format("{:.1f} us", number("read_us")));
    line("host", fmt::format("{:.1f} us a call", number("host_us")));
  }
  line("config", report["config"]);
  line("plan", fmt::format("{:.3f} s: {} kernels compiled, {} cached, {} token ranges tuned", number("plan_seconds"),
                           whole("compiled"), whole("cached"), whole("tuned")));
  line("workspace", fmt::format("{} bytes", whole("workspace_bytes")));
}

}  // namespace

int run(const RunOptions& options) {
  const models::Model model = resolve(options.model).front();
  const int max_tokens = options.max_tokens.value_or(options.tokens);
  if (options.tokens > max_tokens) {
    throw Failure(Fault::invalid_argument, "--tokens is {}; it must be at most --max-tokens, which is {}",
                  options.tokens, max_tokens);
  }
  for (const models::Layer& layer : model.layers) codegen::check_buildable(layer.spec, max_tokens);

  const Gpu gpu(options.kernels, options.first_use);
  Json layers = Json::array();
  bool passed = true;
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    layers.push_back(run_layer(gpu, layer_name(model, i), model.layers[i].spec, options));
    if (!options.json) print_layer(layers.back(), gpu.device.name);
    passed &= layers.back()["passed"].get<bool>();
  }
  if (options.json)
    print_json({{"model", model.name}, {"gpu", gpu.device.name}, {"passed", passed}, {"layers", layers}});
  return passed ? 0 : 1;
}

}  // namespace moejit::cli
