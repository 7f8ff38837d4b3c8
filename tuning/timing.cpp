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

}  // namespace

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
  std::ranges::sort(times);
  return times[replays / 2] / calls_;
}

double TimedGraph::measure_us() const {
  const double first_replay_us = std::max(replay_us(0, 1) * calls_, 100.0);
  return replay_us(static_cast<int>(warm_up_us / first_replay_us), 7);
}

double TimedGraph::estimate_us(double cutoff_us) const {
  const double first_us = replay_us(0, 1);
  if (first_us * calls_ < long_graph_us) return replay_us(1, 5);
  if (first_us > cutoff_us) return first_us;
  return replay_us(0, first_us * calls_ < 4 * long_graph_us ? 3 : 1);
}

double read_limit_us(Problem& problem, int tokens, double distinct_experts) {
  const Spec& spec = problem.spec();
  const auto rows = std::ranges::count(problem.live_rows(tokens), true);
  const double row_bytes = spec.hidden * (spec.quantized_input ? 3.0 : 4.0);
  const auto bytes = static_cast<std::size_t>(distinct_experts * checkpoint_bytes(spec, spec.intermediate) +
                                              checkpoint_bytes(spec, spec.shared_intermediate) +
                                              static_cast<double>(rows) * row_bytes);

  // Smaller blocks help only while a read is too short to fill the GPU for long.
  const int shapes = bytes < (std::size_t{64} << 20) ? Probe::read_shapes : 1;
  double best_us = HUGE_VAL;
  for (int shape = 0; shape < shapes; ++shape) {
    const TimedGraph graph(problem.probe().stream(), calls_per_graph(tokens),
                           [&](int call) { problem.probe().read(problem.weights(), call * bytes, bytes, shape); });
    best_us = std::min(best_us, graph.measure_us());
  }
  return best_us;
}

}  // namespace moejit::tuning
