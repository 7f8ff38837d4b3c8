#include "tuning/tuner.hpp"

#include <deque>
#include <nlohmann/json.hpp>

#include "cache/key.hpp"
#include "codegen/choice.hpp"
#include "tuning/report.hpp"
#include "tuning/search.hpp"

namespace moejit::tuning {
namespace {

constexpr std::size_t jobs_compiled_ahead = 8;
constexpr std::size_t configs_compiled_ahead = 4;
constexpr double progress_seconds = 2;
constexpr double most_spent_earlier = 0.75;  // Of the budget, so that a resumed search has time for its finals
constexpr double search_share = 0.95;        // Of a job's time; its limits and its cubins come after
constexpr double quick_overdraft = 4;        // A quick search soon ends by itself, and sooner for small layers

/// The same search of the same kernels on the same kind of GPU gives the same name.
std::string journal_name(const runtime::Device& device, const TuneJob& job, Effort effort) {
  Json key = {describe(device.target), hardware_key(device), job.max_tokens, effort, job.expert_shares};
  for (const Spec& spec : job.specs) key.push_back(describe(spec));
  return cache::digest_of(key.dump(), runtime::headers_digest(codegen::template_headers()));
}

struct JobState {
  JobState(const runtime::Device& device, const runtime::Settings& settings, const TuneJob& given, Effort effort)
      : job(given),
        compiler(settings, device.target, runtime::driver().version),
        journal(compiler.store().writable() / "journals" / (journal_name(device, job, effort) + ".jsonl")),
        grid_journal(std::filesystem::path(journal.file()).replace_extension(".grid.jsonl")),
        earlier(journal.read()) {}

  const TuneJob& job;
  runtime::Compiler compiler;
  Journal journal;
  Journal grid_journal;
  Journal::Contents earlier;
  std::vector<Record> serving;
  std::vector<Standing> ranges;
  std::optional<CompileQueue> queue;  // From when its compiles start until it has been tuned
};

class Tuner {
 public:
  Tuner(const runtime::Device& device, const runtime::Settings& settings, const TunePlan& plan, Watch& watch)
      : device_(device), hardware_(hardware_key(device)), plan_(plan), watch_(watch) {
    double spent = 0;
    for (const TuneJob& job : plan.jobs) {
      JobState& state = states_.emplace_back(device, settings, job, plan.effort);
      refuse_newer_records(state);
      spent += state.earlier.seconds;
    }
    // What this command's own earlier children spent is on its clock already.
    spent_by_killed_run_ = std::clamp(spent - seconds_since(plan.start), 0.0, most_spent_earlier * plan.budget_seconds);
  }

  Json run() {
    states_.front().compiler.require_nvrtc("tuning compiles its candidates");
    start_compiling(0);
    const Probe probe(device_, states_.front().compiler);
    Json reports = Json::array();
    for (std::size_t index = 0; index < states_.size(); ++index) {
      for (std::size_t ahead = 0; ahead <= jobs_compiled_ahead; ++ahead) start_compiling(index + ahead);
      reports.push_back(resume_or_tune(index, probe));
      states_[index].queue.reset();
      states_[index].ranges.clear();
      states_[index].compiler.forget();
    }
    for (const JobState& state : states_) {
      state.grid_journal.remove();
      state.journal.remove();
    }
    return reports;
  }

 private:
  void refuse_newer_records(const JobState& state) const {
    for (const Spec& spec : state.job.specs) {
      const Records records(state.compiler, spec);
      for (const int tokens : codegen::token_ranges(state.job.max_tokens)) {
        if (records.place(hardware_, tokens) != Records::Place::newer) continue;
        throw Failure(
            Fault::unsupported, "{} is of a newer format than this release's {}; upgrade moejit, or name another cache",
            (state.compiler.store().writable() / records.file(hardware_, tokens)).string(), record_file_format);
      }
    }
  }

  /// Starts a job's first compiles, behind those of the jobs before it.
  void start_compiling(std::size_t index) {
    if (index >= states_.size() || states_[index].queue || !states_[index].earlier.result.empty()) return;
    JobState& state = states_[index];
    const Spec& spec = state.job.specs.front();
    state.serving = Records(state.compiler, spec).serving(hardware_, state.job.max_tokens);
    state.ranges = open_standings(spec, device_.target, state.serving, std::min(plan_.effort, Effort::full));
    resume(state.ranges, state.earlier.outcomes);
    state.queue.emplace(workers_, static_cast<int>(index), state.compiler, spec, plan_.generate);
    compile_ahead(*state.queue, state.ranges, configs_compiled_ahead);
  }

  /// Its share of what is left, so time that a job leaves goes to those after it. What it spent before a kill counts
  /// against that share.
  [[nodiscard]] double seconds_for(std::size_t index) const {
    const double left = plan_.budget_seconds - spent_by_killed_run_ - seconds_since(plan_.start);
    double weights = 0;
    for (std::size_t later = index; later < states_.size(); ++later) {
      if (states_[later].earlier.result.empty()) weights += states_[later].job.weight;
    }
    const double overdraft = plan_.effort == Effort::quick ? quick_overdraft : 1;
    const double share = std::min(overdraft * states_[index].job.weight / weights, 1.0);
    const double spent = states_[index].earlier.seconds;
    return std::max(share * (left + spent) - spent, (1 - most_spent_earlier) * share * left);
  }

  void say(std::size_t index, std::string_view text) {
    plan_.progress(fmt::format("[{}/{}] {}: {}", index + 1, states_.size(), states_[index].job.name, text));
    last_said_ = Clock::now();
  }

  Json resume_or_tune(std::size_t index, const Probe& probe) {
    JobState& state = states_[index];
    Json report = Json::parse(state.earlier.result, nullptr, false);
    if (report.is_object()) {
      say(index, "already tuned");
      return report;
    }
    if (!state.earlier.outcomes.empty())
      say(index, fmt::format("resuming after {} trials", state.earlier.outcomes.size()));
    const Clock::time_point start = Clock::now();
    const Records records(state.compiler, state.job.specs.front());
    report = {{"layer", state.job.name}, {"records", records.file(hardware_, 1).parent_path()}};
    try {
      tune_job(index, probe, report);
    } catch (const Failure& failure) {
      if (failure.fault() == Fault::io || failure.fault() == Fault::no_compiler) throw;
      report["error"] = failure.what();
    }
    const double seconds = state.earlier.seconds + seconds_since(start);
    report["seconds"] = seconds;
    // What made it fail, such as a GPU that was full, may be gone when a killed command is run again.
    if (!report.contains("error")) {
      state.journal.finish(report.dump(-1, ' ', false, Json::error_handler_t::replace), seconds);
    }
    say(index, report.contains("error") ? "failed" : fmt::format("done in {:.1f} s", seconds));
    return report;
  }

  std::vector<Verdict> search_with(const Journal& journal, std::size_t index, std::span<Standing> ranges,
                                   Contest& contest, double deadline) {
    const JobState& state = states_[index];
    watch_.note_losses_in(journal);
    std::size_t trials = 0;
    for (const Standing& range : ranges) trials += range.outcomes().size();
    return search(ranges, contest, deadline, [&](const Outcome& outcome) {
      journal.add(outcome, state.earlier.seconds + contest.seconds());
      if (!outcome.passed()) warn_of_failure(state.compiler.settings().log, outcome);
      ++trials;
      if (seconds_since(last_said_) < progress_seconds) return;
      say(index, fmt::format("{} trials, {:.0f} s of at most {:.0f}", trials, contest.seconds(), deadline));
    });
  }

  void tune_job(std::size_t index, const Probe& probe, Json& report) {
    JobState& state = states_[index];
    const TuneJob& job = state.job;
    report["ranges"] = Json::array();
    const double deadline = search_share * seconds_for(index);
    if (state.ranges.empty()) return;
    if (deadline <= 0)
      throw Failure(Fault::invalid_argument, "the budget of {} s ended before its turn; give it more",
                    plan_.budget_seconds);
    const bool quick = plan_.effort == Effort::quick;
    Contest contest(device_, probe, *state.queue, state.ranges,
                    {.reference_seconds = quick ? 0 : reference_share * deadline,
                     .precise = !quick,
                     .skewed_too = job.expert_shares.empty(),
                     .expert_shares = job.expert_shares,
                     .watch = &watch_,
                     .hang_seconds = plan_.hang_seconds},
                    state.compiler.settings().log);
    const std::vector<Verdict> verdicts = search_with(state.journal, index, state.ranges, contest, deadline);
    for (std::size_t i = 0; i < verdicts.size(); ++i) {
      const bool timed = verdicts[i].tuned.us > 0;
      report["ranges"].push_back(
          range_report(state.ranges[i], verdicts[i], timed ? contest.limit_us(state.ranges[i].tokens()) : 0));
    }
    store(state, verdicts);
    if (plan_.effort == Effort::exhaustive) compare_with_grid(index, contest, deadline, verdicts, report);
  }

  void compare_with_grid(std::size_t index, Contest& contest, double deadline, std::span<const Verdict> verdicts,
                         Json& report) {
    const JobState& state = states_[index];
    report["search_seconds"] = state.earlier.seconds + contest.seconds();
    std::vector<Standing> grid =
        open_standings(state.job.specs.front(), device_.target, state.serving, Effort::exhaustive);
    for (const Standing& range : state.ranges) resume(grid, range.outcomes());
    resume(grid, state.grid_journal.read().outcomes);
    const std::vector<Verdict> best = search_with(state.grid_journal, index, grid, contest, deadline);
    for (std::size_t i = 0; i < verdicts.size(); ++i) {
      report["ranges"][i]["exhaustive"] = comparison_report(contest, grid[i], verdicts[i], best[i], deadline);
    }
  }

  void store(JobState& state, std::span<const Verdict> verdicts) const {
    std::vector<codegen::Program> programs;
    for (const Spec& spec : state.job.specs) {
      const Records records(state.compiler, spec);
      for (const int tokens : codegen::token_ranges(state.job.max_tokens)) {
        const Record record = record_for(verdicts, spec, device_.target, tokens);
        // A range that got no time has learnt nothing that could replace a record.
        if (record.candidates_tried == 0) {
          records.offer(hardware_, record);
        } else if (!records.store(hardware_, record)) {
          throw Failure(Fault::io, "cannot store {} in the cache '{}'; name a writable folder with --cache",
                        records.file(hardware_, tokens).string(), state.compiler.store().writable().string());
        }
      }
      const runtime::Configs configs = configs_of(records.serving(hardware_, state.job.max_tokens));
      std::ranges::move(runtime::generate_ranges(spec, device_.target, state.job.max_tokens, configs),
                        std::back_inserter(programs));
    }
    state.compiler.cubins(runtime::sources_of(programs));
  }

  const runtime::Device& device_;
  std::string hardware_;
  const TunePlan& plan_;
  Watch& watch_;
  double spent_by_killed_run_ = 0;
  Clock::time_point last_said_ = Clock::now();
  std::deque<JobState> states_;
  Workers workers_;  // Last, so that no task outlives its compiler
};

}  // namespace

Json tune(const runtime::Device& device, const runtime::Settings& settings, const TunePlan& plan, Watch& watch) {
  return Tuner(device, settings, plan, watch).run();
}

}  // namespace moejit::tuning
