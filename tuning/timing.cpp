#include "tuning/timing.hpp"

#include <algorithm>
#include <cmath>

#include "codegen/spec.hpp"

namespace moejit::tuning {
namespace {

constexpr double warm_up_us = 5000;
// A graph's first replay pays for its upload, and any replay on an idle GPU for its launch. From here on neither
// matters.
constexpr double long_graph_us = 2000;

/// The rows that the local experts multiply in a call. A batched call's are half full.
double local_slots(const Spec& spec, int tokens) {
  if (spec.layout != Layout::tokens) return spec.layout == Layout::batched ? tokens / 2.0 : tokens;
  return static_cast<double>(tokens) * spec.top_k * codegen::local_experts(spec) / spec.experts;
}

double multiplications(const Spec& spec, int tokens) {
  const int matrices = (codegen::is_gated(spec) ? 2 : 1) + (spec.gemm_only ? 0 : 1);
  const auto weights = [&](int width) { return static_cast<double>(matrices) * spec.hidden * width; };
  return local_slots(spec, tokens) * weights(spec.intermediate) + tokens * weights(spec.shared_intermediate);
}

/// Dense, of 16-bit values, for one multiprocessor.
int multiplications_per_clock(const codegen::Target& target) {
  if (target.sm == 80) return 1024;
  if (target.sm == 90) return 2048;
  return target.sm / 10 == 10 ? 4096 : 512;
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

TimedGraph::TimedGraph(const runtime::Stream& stream, int calls, const std::function<void(int)>& enqueue)
    : stream_(stream), calls_(calls), graph_(stream.get(), [&] {
        for (int call = 0; call < calls; ++call) enqueue(call);
      }) {}

TimedGraph::TimedGraph(const Problem& problem, std::span<const device::Args> calls, const Launch& launch)
    : TimedGraph(problem.probe().stream(), static_cast<int>(calls.size()),
                 [&](int call) { launch(calls[call], problem.workspace().data(), problem.probe().stream().get()); }) {}

double TimedGraph::replay_us(int untimed, int replays) const {
  const std::vector<runtime::Event> marks(replays + 1);
  for (int replay = 0; replay < untimed; ++replay) graph_.launch(stream_.get());
  marks[0].record(stream_.get());
  for (int replay = 0; replay < replays; ++replay) {
    graph_.launch(stream_.get());
    marks[replay + 1].record(stream_.get());
  }
  std::vector<double> times(replays);
  for (int replay = 0; replay < replays; ++replay) times[replay] = marks[replay + 1].microseconds_since(marks[replay]);
  return median(times) / calls_;
}

double TimedGraph::measure_us() const {
  const double first_replay_us = std::max(replay_us(0, 1) * calls_, 100.0);
  return replay_us(static_cast<int>(warm_up_us / first_replay_us), 7);
}

double TimedGraph::estimate_us(double cutoff_us, bool precise) const {
  const double first_us = replay_us(0, 1);
  const bool is_long = first_us * calls_ >= long_graph_us;
  // A short graph's first replay reads high.
  if (first_us > (is_long ? 1 : 1.25) * cutoff_us) return first_us;
  if (is_long) return precise ? std::min(first_us, replay_us(0, 1)) : first_us;
  return precise ? replay_us(0, 3) : replay_us(1, 1);
}

double read_limit_us(Problem& problem, int tokens, double distinct_experts, std::optional<int> few_calls) {
  const Spec& spec = problem.spec();
  const auto bytes =
      static_cast<std::size_t>(distinct_experts * checkpoint_bytes(spec, spec.intermediate) +
                               checkpoint_bytes(spec, spec.shared_intermediate) + problem.row_bytes(tokens));

  // Smaller blocks help only while a read is too short to fill the GPU for long.
  const int shapes = bytes < (std::size_t{64} << 20) ? Probe::read_shapes : 1;
  double best_us = HUGE_VAL;
  for (int shape = 0; shape < shapes; ++shape) {
    const TimedGraph graph(problem.probe().stream(), few_calls.value_or(calls_per_graph(tokens)),
                           [&](int call) { problem.probe().read(problem.weights(), call * bytes, bytes, shape); });
    best_us = std::min(best_us, few_calls ? graph.estimate_us(HUGE_VAL, false) : graph.measure_us());
  }
  return best_us;
}

double arithmetic_limit_us(const runtime::Device& device, const Spec& spec, int tokens) {
  const bool in_bytes = codegen::is_bytewise(spec) && !spec.weight_only && device.target.has_wgmma();
  const double per_clock = (in_bytes ? 2.0 : 1.0) * multiplications_per_clock(device.target) * device.multiprocessors;
  return multiplications(spec, tokens) / (per_clock * runtime::highest_megahertz(device));
}

double rough_us(const Spec& spec, int tokens) {
  constexpr double launch_us = 3;
  constexpr double bytes_per_us = 3e6;
  constexpr double multiplications_per_us = 3.5e8;
  const double experts = codegen::local_experts(spec);
  const double used = experts * (1 - std::exp(-local_slots(spec, tokens) / experts));
  const double bytes =
      used * checkpoint_bytes(spec, spec.intermediate) + checkpoint_bytes(spec, spec.shared_intermediate);
  return launch_us + std::max(bytes / bytes_per_us, multiplications(spec, tokens) / multiplications_per_us);
}

}  // namespace moejit::tuning
