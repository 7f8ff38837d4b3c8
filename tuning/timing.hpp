// Timing by graph replay, with cold weights. docs/benchmark.md describes the method.
#pragma once

#include <span>

#include "tuning/problem.hpp"

namespace moejit::tuning {

[[nodiscard]] double median(std::vector<double> values);

/// One graph that holds some calls.
class TimedGraph {
 public:
  TimedGraph(const runtime::Stream& stream, int calls, const std::function<void(int call)>& enqueue);
  TimedGraph(const Problem& problem, std::span<const device::Args> calls, const Launch& launch);

  /// Microseconds a call: the median of `replays`, which follow the untimed ones without a gap.
  [[nodiscard]] double replay_us(int untimed, int replays) const;
  /// The benchmark's figure: the median of 7 replays, after warming up.
  [[nodiscard]] double measure_us() const;
  /// For a search: fewer replays, fewer still unless `precise`, and one if that is well above `cutoff_us`.
  [[nodiscard]] double estimate_us(double cutoff_us, bool precise) const;

 private:
  const runtime::Stream& stream_;
  int calls_;
  runtime::Graph graph_;
};

/// The time of a kernel that only reads as many cold bytes as the chosen experts, the input and the output hold.
/// With `few_calls` it is timed as a search times a graph of so many.
[[nodiscard]] double read_limit_us(Problem& problem, int tokens, double distinct_experts,
                                   std::optional<int> few_calls = {});

/// The time of a call's multiplications under even routing, at the tensor cores' peak rate and the GPU's highest clock.
[[nodiscard]] double arithmetic_limit_us(const runtime::Device& device, const Spec& spec, int tokens);

/// A call's time on an H100, within a factor of two or so, for planning.
[[nodiscard]] double rough_us(const Spec& spec, int tokens);

}  // namespace moejit::tuning
