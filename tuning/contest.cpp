#include "tuning/contest.hpp"

#include <atomic>
#include <thread>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "tuning/check.hpp"
#include "tuning/timing.hpp"

namespace moejit::tuning {
namespace {

using Clock = runtime::Compiler::Clock;

constexpr int most_timed_tokens = 16384;  // Beyond it every expert has many full tiles, and the ranking stays put
constexpr double graph_us = 3000;         // A graph with slow calls gets only enough of them to last this long
constexpr std::size_t candidates_per_wave = 16;

struct Candidate {
  codegen::Program program;
  std::vector<runtime::Compiler::Attempt> attempts{};
  std::size_t turn = 0;  // Its place in the order of compiling
  std::optional<runtime::LoadedProgram> loaded{};
};

struct Range {
  int end = 0;
  int timed_tokens = 0;
  std::vector<Candidate> candidates{};
  std::size_t timed_calls = 0;
  std::string first_fault{};
};

std::vector<Range> make_ranges(const Spec& spec, const codegen::Target& target, std::span<const int> ends) {
  std::vector<Range> ranges;
  for (const int end : ends) {
    Range& range = ranges.emplace_back(Range{.end = end, .timed_tokens = std::min(end, most_timed_tokens)});
    // No call in the batched layout has fewer rows than experts.
    if (spec.layout == Layout::batched && end < codegen::local_experts(spec)) continue;
    for (const codegen::Config& config : codegen::candidate_configs(spec, target, end)) {
      range.candidates.push_back({.program = codegen::generate(spec, target, config, end)});
    }
  }
  return ranges;
}

/// Compiles every range's first candidate, then every range's second, and so on, until it is destroyed.
class CompileQueue {
 public:
  CompileQueue(runtime::Compiler& compiler, std::vector<Range>& ranges, Clock::time_point deadline) {
    for (std::size_t rank = 0, before = 1; before != order_.size(); ++rank) {
      before = order_.size();
      for (Range& range : ranges) {
        if (rank >= range.candidates.size()) continue;
        range.candidates[rank].turn = order_.size();
        order_.push_back(&range.candidates[rank]);
      }
    }
    thread_ = std::jthread([this, &compiler, deadline](const std::stop_token& stop) {
      while (done_ < order_.size() && !stop.stop_requested() && Clock::now() < deadline) {
        compile_wave(compiler, deadline);
      }
    });
  }

  [[nodiscard]] bool has_reached(const Candidate& candidate) const { return candidate.turn < done_; }

 private:
  void compile_wave(runtime::Compiler& compiler, Clock::time_point deadline) {
    const auto wave = std::span(order_).subspan(done_, std::min(candidates_per_wave, order_.size() - done_));
    std::vector<codegen::Program> programs;
    for (const Candidate* candidate : wave) programs.push_back(candidate->program);
    const auto attempts = compiler.attempt(runtime::sources_of(programs), deadline);
    auto next = attempts.begin();
    for (Candidate* candidate : wave) {
      candidate->attempts.assign(next, next + std::ssize(candidate->program.kernels));
      next += std::ssize(candidate->attempts);
    }
    done_ += wave.size();
  }

  std::vector<Candidate*> order_;
  std::atomic<std::size_t> done_ = 0;
  std::jthread thread_;  // Last, so that it is joined first
};

}  // namespace

runtime::LoadedProgram load_attempt(const runtime::Device& device, const codegen::Program& program,
                                    std::span<const runtime::Compiler::Attempt> attempts) {
  std::vector<runtime::SharedCubin> cubins;
  for (const auto& [cubin, error] : attempts) {
    if (error) std::rethrow_exception(error);
    if (!cubin) throw Failure(Fault::compile, "the budget ended before its turn to compile");
    cubins.push_back(cubin);
  }
  return runtime::load_programs(device, {&program, 1}, cubins).front();
}

Record record_of(int range_end, const codegen::Config& config, const Verdict& verdict, std::string_view fault) {
  if (verdict.best_us > 0) return {range_end, config, verdict.default_us, verdict.best_us, verdict.tried};
  if (fault.empty()) return {.tokens = range_end, .config = config};
  throw Failure(Fault::internal, "none of the {} configs tried for up to {} tokens passed its check; the first was {}",
                verdict.tried, range_end, fault);
}

std::vector<Record> hold_contest(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                                 std::span<const int> range_ends, double budget_seconds) {
  using Seconds = std::chrono::duration<double>;
  const Clock::time_point start = Clock::now();
  std::vector<Range> ranges = make_ranges(spec, compiler.target(), range_ends);
  std::vector<Record> records;
  std::vector<int> candidate_counts;
  std::vector<int> token_counts;
  for (const Range& range : ranges) {
    records.push_back({.tokens = range.end, .config = codegen::default_config(spec, compiler.target(), range.end)});
    candidate_counts.push_back(static_cast<int>(range.candidates.size()));
    if (!range.candidates.empty()) token_counts.push_back(range.timed_tokens);
  }
  if (token_counts.empty()) return records;

  // Making the problem and running the reference overlap the first compiles.
  const CompileQueue queue(compiler, ranges, start + duration_cast<Clock::duration>(Seconds(budget_seconds)));
  const Probe probe(device, compiler);
  Problem problem(probe, spec, {.max_tokens = std::ranges::max(token_counts), .timed = true});
  const Checker checker(problem, token_counts, quick_check);

  const auto check = [&](Trial trial) {
    Range& range = ranges[trial.range];
    Candidate& candidate = range.candidates[trial.rank];
    // Neither a late turn nor a missing compiler says anything against the candidate.
    bool judged = std::ranges::all_of(candidate.attempts, [](const auto& one) { return one.cubin || one.error; });
    std::string fault;
    try {
      candidate.loaded = load_attempt(device, candidate.program, candidate.attempts);
      fault =
          checker.check(range.timed_tokens, launch_of(*candidate.loaded), tolerance_of(spec, candidate.program.config))
              .fault;
    } catch (const Failure& failure) {
      fault = failure.what();
      judged &= failure.fault() != Fault::no_compiler;
    }
    if (fault.empty()) return true;
    const std::string name =
        fmt::format("config {} at {} tokens", codegen::to_string(candidate.program.config), range.timed_tokens);
    // A kernel that faults takes the context with it, and then no other candidate can be judged.
    runtime::check(runtime::driver().cuStreamSynchronize(probe.stream().get()), "running " + name);
    compiler.settings().log(LogLevel::warning, fmt::format("tuning drops {}: {}", name, fault));
    if (judged && range.first_fault.empty()) range.first_fault = fmt::format("{}: {}", name, fault);
    return false;
  };
  const auto time = [&](Trial trial, double cutoff_us) {
    Range& range = ranges[trial.range];
    const Launch launch = launch_of(*range.candidates[trial.rank].loaded);
    const std::vector<device::Args> calls = problem.calls(range.timed_tokens);
    if (range.timed_calls == 0) {
      const double call_us = std::max(TimedGraph(problem, {calls.data(), 1}, launch).replay_us(0, 1), 1.0);
      range.timed_calls = std::min(static_cast<std::size_t>(graph_us / call_us) + 1, calls.size());
    }
    return TimedGraph(problem, {calls.data(), range.timed_calls}, launch).estimate_us(cutoff_us);
  };
  const Trials trials{
      .is_ready = [&](Trial trial) { return queue.has_reached(ranges[trial.range].candidates[trial.rank]); },
      .check = check,
      .time = time,
      .wait = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); },
      .seconds = [&] { return Seconds(Clock::now() - start).count(); }};

  const std::vector<Verdict> verdicts = search(candidate_counts, trials, budget_seconds);
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const Verdict& verdict = verdicts[i];
    if (verdict.tried == 0) continue;
    records[i] =
        record_of(ranges[i].end, ranges[i].candidates[verdict.rank].program.config, verdict, ranges[i].first_fault);
  }
  return records;
}

}  // namespace moejit::tuning
