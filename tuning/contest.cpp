#include "tuning/contest.hpp"

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "tuning/timing.hpp"

namespace moejit::tuning {
namespace {

constexpr double graph_us = 500;  // Long enough to stream many times L2's size, and to dwarf the graph's launch
constexpr std::size_t most_loaded_kernels = 1024;
constexpr double hang_factor = 1000;  // A trial makes up to ten calls, and a poor config is many times the limit

// The reference's pace on a server's cores, and how many rows it is given at each token count.
constexpr double reference_weights_per_second = 1e9;
constexpr double reference_rows = 8;

double row_products(const Spec& spec) {
  return static_cast<double>(codegen::expert_elements(spec, spec.top_k * spec.intermediate + spec.shared_intermediate));
}

/// It reads a weight once for all token counts in the tokens layout, and once for each in the others.
double reference_seconds(const Spec& spec, std::size_t token_counts) {
  const double all =
      static_cast<double>(codegen::expert_elements(spec, spec.intermediate)) * codegen::local_experts(spec);
  const double sampled = reference_rows * row_products(spec) * static_cast<double>(token_counts);
  return (spec.layout == Layout::tokens ? std::min(all, sampled) : sampled) / reference_weights_per_second;
}

}  // namespace

void compile_ahead(CompileQueue& queue, std::span<const Standing> ranges, std::size_t depth) {
  for (std::size_t place = 0; place < depth; ++place) {
    for (const Standing& range : ranges) {
      if (place < range.queue().size()) queue.is_ready({range.tokens(), range.queue()[place]});
    }
  }
}

Contest::Contest(const runtime::Device& device, const Probe& probe, CompileQueue& queue,
                 std::span<const Standing> ranges, ContestOptions options, const Log& log)
    : device_(device),
      queue_(queue),
      options_(std::move(options)),
      problem_(probe, queue.spec(),
               {.max_tokens = ranges.back().tokens(), .timed = true, .expert_shares = options_.expert_shares}) {
  const Spec& spec = queue.spec();
  if (reference_seconds(spec, ranges.size()) <= options_.reference_seconds) {
    std::vector<int> counts;
    std::ranges::transform(ranges, std::back_inserter(counts), &Standing::tokens);
    const auto reference =
        std::make_shared<const Standard>(Standard{Checker(problem_, counts, reference_rows * row_products(spec)), {}});
    for (const int tokens : counts) standards_[tokens] = reference;
  }
  if (!options_.skewed_too) return;
  try {
    skewed_.emplace(
        probe, spec,
        ProblemOptions{.max_tokens = ranges.back().tokens(), .timed = true, .skewed = true, .weights_from = &problem_});
  } catch (const Failure& failure) {
    log(LogLevel::warning, fmt::format("timing uniform routing alone: {}", failure.what()));
  }
}

runtime::LoadedProgram Contest::load(const Trial& trial) {
  const auto [program, attempts] = queue_.take(trial);
  if (kernels_.size() > most_loaded_kernels) kernels_ = {};
  return kernels_.load(device_, program, runtime::cubins_of(attempts));
}

void Contest::watched(const Trial& trial, const std::function<void()>& work) {
  Watch* watch = options_.watch;
  if (watch == nullptr) return work();
  watch->begin(trial, options_.hang_seconds + hang_factor * 1e-6 * rough_us(problem_.spec(), trial.tokens));
  try {
    work();
  } catch (const Failure& failure) {
    watch->lose(failure.what());
  }
  watch->end();
}

const Contest::Standard& Contest::standard_for(const Trial& trial, const codegen::Config& trusted) {
  const Spec& spec = problem_.spec();
  std::shared_ptr<const Standard>& standard = standards_[trial.tokens];
  if (standard && (!standard->config || standard->config == trusted)) return *standard;
  // Only the default, which would serve untried, may vouch for itself.
  if (trusted == trial.config && trusted != codegen::default_config(spec, queue_.target(), trial.tokens)) {
    standard = std::make_shared<const Standard>(Standard{Checker(problem_, std::array{trial.tokens}, 0), {}});
    return *standard;
  }
  const runtime::LoadedProgram program = load({trial.tokens, trusted});
  watched({trial.tokens, trusted}, [&] {
    standard = std::make_shared<const Standard>(Standard{Checker(problem_, trial.tokens, launch_of(program)), trusted});
  });
  return *standard;
}

std::string Contest::fault_of(const Trial& trial, const Standard& standard) {
  reference::Tolerance tolerance = tolerance_of(problem_.spec(), trial.config);
  if (standard.config) {
    // Each side has rounding errors of its own.
    const reference::Tolerance other = tolerance_of(problem_.spec(), *standard.config);
    tolerance.row = std::hypot(tolerance.row, other.row);
    tolerance.output = std::hypot(tolerance.output, other.output);
  }
  const runtime::LoadedProgram program = load(trial);
  return standard.checker.check(trial.tokens, launch_of(program), tolerance).fault;
}

std::string Contest::check(const Trial& trial, const codegen::Config& trusted) {
  try {
    std::ignore = load(trial);
  } catch (const Failure& failure) {
    if (failure.fault() == Fault::no_compiler) throw;
    return failure.what();
  }
  const Standard& standard = standard_for(trial, trusted);
  std::string fault;
  watched(trial, [&] {
    fault = fault_of(trial, standard);
    // A stray write may have spoilt the weights, and then every later config would seem wrong.
    if (!fault.empty() && trusted != trial.config && !fault_of({trial.tokens, trusted}, standard).empty()) {
      throw Failure(Fault::cuda, "it wrote to memory that is not its own, and {}", fault);
    }
  });
  return fault;
}

std::size_t Contest::calls_timed(int tokens) const {
  const double calls = std::ceil(graph_us / rough_us(problem_.spec(), tokens));
  return std::min(static_cast<int>(calls), calls_per_graph(tokens));
}

double Contest::time_on(Problem& problem, const Launch& launch, int tokens, int round, double cutoff_us) const {
  std::vector<device::Args> calls = problem.calls(tokens);
  const std::size_t count = calls_timed(tokens);
  std::ranges::rotate(calls, calls.begin() + static_cast<std::ptrdiff_t>(round * count % calls.size()));
  return TimedGraph(problem, {calls.data(), count}, launch).estimate_us(cutoff_us, options_.precise);
}

Reading Contest::time(const Trial& trial, int round, double cutoff_us) {
  const runtime::LoadedProgram program = load(trial);
  Reading reading;
  watched(trial, [&] {
    reading.us = time_on(problem_, launch_of(program), trial.tokens, round, cutoff_us);
    if (skewed_ && reading.us <= cutoff_us) {
      reading.skewed_us = time_on(*skewed_, launch_of(program), trial.tokens, round, HUGE_VAL);
    }
  });
  return reading;
}

double Contest::limit_us(int tokens) {
  const std::size_t calls = calls_timed(tokens);
  const double read_us =
      read_limit_us(problem_, tokens, problem_.distinct_experts(tokens, calls), static_cast<int>(calls));
  return std::max(read_us, arithmetic_limit_us(device_, problem_.spec(), tokens));
}

}  // namespace moejit::tuning
