#include "tuning/journal.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "codegen/error.hpp"
#include "tuning/record_file.hpp"

namespace moejit::tuning {
namespace {

constexpr int journal_format = 1;

void append_entry(const std::filesystem::path& file, Json entry, double seconds) {
  entry.update({{"format", journal_format}, {"at", seconds}});
  // The line break in front ends a line that a kill cut short.
  const std::string line = "\n" + entry.dump(-1, ' ', false, Json::error_handler_t::replace);
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  if (!(std::ofstream(file, std::ios::app) << line << std::flush)) {
    throw Failure(Fault::io, "cannot write {}; name a writable folder with --cache", file.string());
  }
}

void read_entry(const Json& entry, Journal::Contents& contents) {
  if (entry.at("format") != journal_format) return;
  contents.seconds = std::max(contents.seconds, entry.at("at").get<double>());
  if (entry.contains("result")) {
    contents.result = entry["result"];
  } else if (const auto config = codegen::parse_config(entry.at("config").get<std::string>())) {
    const Outcome outcome{
        {entry.at("tokens"), *config}, {entry.at("us"), entry.at("skewed_us")}, entry.at("fault"), entry.at("seconds")};
    if (!outcome.passed() || outcome.reading.us > 0) contents.outcomes.push_back(outcome);
  }
}

}  // namespace

Journal::Contents Journal::read() const {
  Contents contents;
  std::ifstream file(file_);
  for (std::string line; std::getline(file, line);) {
    try {
      read_entry(Json::parse(line), contents);
    } catch (const Json::exception&) {
      continue;
    }
  }
  return contents;
}

void Journal::add(const Outcome& outcome, double seconds) const {
  append_entry(file_,
               {{"tokens", outcome.trial.tokens},
                {"config", to_string(outcome.trial.config)},
                {"us", outcome.reading.us},
                {"skewed_us", outcome.reading.skewed_us},
                {"fault", outcome.fault},
                {"seconds", outcome.seconds}},
               seconds);
}

void Journal::finish(const std::string& result, double seconds) const {
  append_entry(file_, {{"result", result}}, seconds);
}

void Journal::remove() const {
  std::error_code ignored;
  std::filesystem::remove(file_, ignored);
  std::filesystem::remove(file_.parent_path(), ignored);  // Only if it is empty
}

}  // namespace moejit::tuning
