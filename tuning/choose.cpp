#include "tuning/choose.hpp"

#include <algorithm>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "tuning/contest.hpp"
#include "tuning/search.hpp"

namespace moejit::tuning {
namespace {

/// A first use's search: in this process, on uniform routing.
std::vector<Verdict> search_here(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                                 std::span<const Record> defaults) {
  const double budget_seconds = compiler.settings().tune_seconds;
  const ContestOptions options{.reference_seconds = reference_share * budget_seconds};
  std::vector<Standing> ranges = open_standings(spec, compiler.target(), defaults, Effort::full);
  if (ranges.empty()) return {};
  const Log& log = compiler.settings().log;
  Workers workers;
  CompileQueue queue(workers, /*rank=*/0, compiler, spec);
  compile_ahead(queue, ranges, /*depth=*/2);
  const Probe probe(device, compiler);
  Contest contest(device, probe, queue, ranges, options, log);
  return search(ranges, contest, budget_seconds, [&](const Outcome& outcome) {
    if (!outcome.passed()) warn_of_failure(log, outcome);
  });
}

}  // namespace

void check_budget(double seconds) {
  if (seconds > 0 && seconds <= max_budget_seconds) return;
  throw Failure(Fault::invalid_argument, "the tuning budget is {} s; it must be above 0 and at most {}", seconds,
                max_budget_seconds);
}

Choices choose_configs(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec, int max_tokens) {
  codegen::check_buildable(spec, max_tokens);
  const runtime::Settings& settings = compiler.settings();
  if (settings.tune) check_budget(settings.tune_seconds);
  const bool may_search = settings.tune && !settings.no_compile;
  const Records records(compiler, spec);
  const std::string hardware = hardware_key(device);

  Choices choices;
  std::vector<Record> unrecorded;
  for (const int end : codegen::token_ranges(max_tokens)) {
    const std::optional<Record> stored = records.find(hardware, end);
    choices.records.push_back(stored ? *stored : default_record(spec, compiler.target(), end));
    if (!stored && may_search) unrecorded.push_back(choices.records.back());
  }

  try {
    if (!unrecorded.empty()) compiler.require_nvrtc("there is no tuning record");
    // A file that cannot be read stays as it is, so a search's result would have nowhere to go.
    std::erase_if(unrecorded, [&](const Record& range) {
      const Records::Place place = records.place(hardware, range.tokens);
      return place == Records::Place::damaged || place == Records::Place::newer;
    });
    const std::vector<Verdict> verdicts = search_here(device, compiler, spec, unrecorded);
    for (const Record& range : unrecorded) {
      *std::ranges::find(choices.records, range.tokens, &Record::tokens) =
          records.offer(hardware, record_for(verdicts, spec, compiler.target(), range.tokens));
    }
    choices.searched = static_cast<int>(unrecorded.size());
  } catch (const Failure& failure) {
    if (failure.fault() == Fault::internal) throw;
    settings.log(LogLevel::warning, fmt::format("not tuning, so defaults are used: {}", failure.what()));
  }
  choices.configs = configs_of(choices.records);
  return choices;
}

std::vector<runtime::Configs> known_configs(const runtime::Compiler& compiler, const Spec& spec, int max_tokens) {
  std::vector<runtime::Configs> lists{runtime::default_configs(spec, compiler.target(), max_tokens)};
  const Records records(compiler, spec);
  for (const std::string& hardware : records.hardware_keys()) {
    const runtime::Configs configs = configs_of(records.serving(hardware, max_tokens));
    if (std::ranges::find(lists, configs) == lists.end()) lists.push_back(configs);
  }
  return lists;
}

}  // namespace moejit::tuning
