#include "tuning/choose.hpp"

#include <algorithm>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "runtime/plan.hpp"
#include "tuning/contest.hpp"

namespace moejit::tuning {

Choices choose_configs(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec, int max_tokens,
                       Search search, double budget_seconds) {
  codegen::check_buildable(spec, max_tokens);
  if (search != Search::never && !(budget_seconds > 0 && budget_seconds <= max_budget_seconds)) {
    throw Failure(Fault::invalid_argument, "the tuning budget is {} s; it must be above 0 and at most {}",
                  budget_seconds, max_budget_seconds);
  }
  if (compiler.settings().no_compile && search == Search::if_unrecorded) search = Search::never;
  const Records records(compiler, spec);
  const std::string hardware = hardware_key(device);

  Choices choices;
  std::vector<int> open_ends;
  for (const int end : codegen::token_ranges(max_tokens)) {
    const auto stored = search == Search::always ? std::nullopt : records.find(hardware, end);
    choices.records.push_back(
        stored ? *stored : Record{.tokens = end, .config = codegen::default_config(spec, compiler.target(), end)});
    if (!stored && search != Search::never) open_ends.push_back(end);
  }

  std::vector<Record> results;
  try {
    if (!open_ends.empty()) results = hold_contest(device, compiler, spec, open_ends, budget_seconds);
  } catch (const Failure& failure) {
    if (search == Search::always || failure.fault() == Fault::internal) throw;
    compiler.settings().log(LogLevel::warning, fmt::format("not tuning, so defaults are used: {}", failure.what()));
  }
  for (const Record& result : results) {
    // Ranks that start together all search. Those that end later take the first one's choice.
    // A range that got no time has learnt nothing that could replace a record.
    const bool replaces = search == Search::always && result.candidates_tried > 0;
    const auto earlier = replaces ? std::nullopt : records.find(hardware, result.tokens);
    if (!earlier && !records.store(hardware, result) && search == Search::always) {
      throw Failure(Fault::io, "cannot store {} in the cache '{}'; name a writable folder with no newer record in it",
                    records.file(hardware, result.tokens).string(), compiler.store().writable().string());
    }
    *std::ranges::find(choices.records, result.tokens, &Record::tokens) = earlier.value_or(result);
  }
  choices.searched = static_cast<int>(results.size());
  for (const Record& record : choices.records) choices.configs.push_back(record.config);
  return choices;
}

std::vector<std::vector<codegen::Config>> known_configs(const runtime::Compiler& compiler, const Spec& spec,
                                                        int max_tokens) {
  codegen::check_buildable(spec, max_tokens);
  const std::vector<int> ends = codegen::token_ranges(max_tokens);
  const Records records(compiler, spec);
  std::vector<std::vector<codegen::Config>> lists{runtime::default_configs(spec, compiler.target(), max_tokens)};
  for (const std::string& hardware : records.hardware_keys()) {
    std::vector<codegen::Config> configs = lists.front();
    for (std::size_t range = 0; range < ends.size(); ++range) {
      if (const auto record = records.find(hardware, ends[range])) configs[range] = record->config;
    }
    if (std::ranges::find(lists, configs) == lists.end()) lists.push_back(configs);
  }
  return lists;
}

}  // namespace moejit::tuning
