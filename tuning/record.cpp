#include "tuning/record.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include "codegen/choice.hpp"
#include "tuning/built_in.hpp"
#include "tuning/record_file.hpp"

namespace moejit::tuning {

Record default_record(const Spec& spec, const codegen::Target& target, int tokens) {
  return {.tokens = tokens, .config = codegen::default_config(spec, target, tokens)};
}

Record extended(const Record& record, const Spec& spec, const codegen::Target& target, int tokens) {
  if (tokens == record.tokens) return record;
  if (record.candidates_tried == 0 || codegen::why_illegal(spec, target, record.config, tokens)) {
    return default_record(spec, target, tokens);
  }
  return {.tokens = tokens, .config = record.config, .candidates_tried = record.candidates_tried};
}

runtime::Configs configs_of(std::span<const Record> records) {
  runtime::Configs configs;
  for (const Record& record : records) {
    if (record.lower) configs.push_back(*record.lower);
    configs.push_back({record.tokens, record.config});
  }
  return configs;
}

std::string hardware_key(const runtime::Device& device) {
  return fmt::format("{}sm-{}kb-{}bit", device.multiprocessors, device.l2_bytes / 1024, device.bus_bits);
}

Records::Records(const runtime::Compiler& compiler, const Spec& spec)
    : compiler_(compiler), spec_(spec), folder_(records_folder(spec, compiler.target())) {}

std::filesystem::path Records::file(const std::string& hardware, int tokens) const {
  return folder_ / hardware / fmt::format("{}.json", tokens);
}

Records::Contents Records::read(std::string_view bytes, const std::filesystem::path& name) const {
  try {
    if (check_record(bytes).file != name) return {Place::damaged, {}, "it describes another layer, GPU or token range"};
  } catch (const Failure& failure) {
    return {failure.fault() == Fault::unsupported ? Place::newer : Place::damaged, {}, failure.what()};
  }
  try {
    return {Place::usable, record_from(Json::parse(bytes), spec_, compiler_.target())};
  } catch (const Failure& failure) {
    return {Place::retired_config, {}, failure.what()};
  }
}

std::optional<Record> Records::find(const std::string& hardware, int tokens) const {
  const std::filesystem::path name = file(hardware, tokens);
  std::optional<Record> found;
  // One that got no time hides no measured one behind it.
  const bool measured = compiler_.store().find_file(name, [&](std::string_view bytes) {
    const auto [place, record, reason] = read(bytes, name);
    if (place == Place::usable) {
      found = record;
      return record.candidates_tried > 0;
    }
    compiler_.settings().log(LogLevel::warning,
                             fmt::format("passing over the tuning record {}: {}; {}", name.string(), reason,
                                         place == Place::newer ? "upgrade moejit" : "`moejit tune` makes a new one"));
    return false;
  });
  if (measured) return found;
  const std::optional<Record> built_in = built_in_records().find(spec_, compiler_.target(), hardware, tokens);
  return built_in ? built_in : found;
}

std::vector<Record> Records::serving(const std::string& hardware, int max_tokens) const {
  std::vector<Record> records;
  for (const int end : codegen::token_ranges(max_tokens)) {
    records.push_back(find(hardware, end).value_or(default_record(spec_, compiler_.target(), end)));
  }
  return records;
}

Records::Place Records::place(const std::string& hardware, int tokens) const {
  const std::filesystem::path name = file(hardware, tokens);
  Place place = Place::empty;
  cache::Store({.writable = compiler_.store().writable()}, discard_log).find_file(name, [&](std::string_view bytes) {
    place = read(bytes, name).place;
    return true;
  });
  return place;
}

std::string Records::text_of(const std::string& hardware, const Record& record) const {
  Json json = {{"format", record_file_format},
               {"spec", describe(spec_)},
               {"target", describe(compiler_.target())},
               {"hardware", hardware}};
  json.update(to_json(record));
  return json.dump(2) + "\n";
}

bool Records::store(const std::string& hardware, const Record& record) const {
  const std::filesystem::path name = file(hardware, record.tokens);
  const Place taken = place(hardware, record.tokens);
  if (taken == Place::newer) return false;
  // The search could not try this one's config. It may be another release's, or a merge that is yet to be resolved.
  const bool was_not_compared = taken == Place::retired_config || taken == Place::damaged;
  if (was_not_compared && !compiler_.store().set_file_aside(name)) return false;
  return compiler_.store().publish_file(name, text_of(hardware, record));
}

Record Records::offer(const std::string& hardware, const Record& record) const {
  if (place(hardware, record.tokens) == Place::retired_config) {
    store(hardware, record);
  } else {
    compiler_.store().publish_new_file(file(hardware, record.tokens), text_of(hardware, record));
  }
  if (place(hardware, record.tokens) != Place::usable) return record;
  return find(hardware, record.tokens).value_or(record);
}

std::vector<std::string> Records::hardware_keys() const {
  std::set<std::string> keys = built_in_records().hardware_keys(spec_, compiler_.target());
  for (const std::filesystem::path& layer : compiler_.store().folders()) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(layer / folder_, absent)) {
      keys.insert(entry.path().filename());
    }
  }
  return {keys.begin(), keys.end()};
}

}  // namespace moejit::tuning
