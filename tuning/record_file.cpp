#include "tuning/record_file.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cache/key.hpp"
#include "codegen/spec.hpp"
#include "runtime/spec_text.hpp"

namespace moejit::tuning {
namespace {

constexpr int deepest_nesting = 8;

/// False for text that `field_text` would not write.
template <class T>
bool read_field(const std::string& text, T& value) {
  if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(std::ranges::find(codegen::names<T>, text) - codegen::names<T>.begin());
    return codegen::is_known(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = text == "true";
  } else {
    std::from_chars(text.data(), text.data() + text.size(), value);
  }
  return runtime::field_text(value) == text;
}

void require_sound(bool holds, std::string_view fault) {
  if (!holds) throw Failure(Fault::invalid_argument, "it is damaged: {}", fault);
}

Json parse_record(std::string_view bytes) {
  if (bytes.size() > max_record_bytes) {
    throw Failure(Fault::invalid_argument, "it has {} bytes, and a record has at most {}", bytes.size(),
                  max_record_bytes);
  }
  try {
    return Json::parse(bytes, [](int depth, Json::parse_event_t, const Json&) {
      require_sound(depth <= deepest_nesting, "it nests too deeply");
      return true;
    });
  } catch (const Json::parse_error& error) {
    require_sound(bytes.find("<<<<<<<") == std::string_view::npos, "it has a merge conflict; keep one side of it");
    require_sound(error.byte <= bytes.size(), "its JSON is cut short");
    throw Failure(Fault::invalid_argument, "it is damaged: its JSON goes wrong on line {}",
                  1 + std::ranges::count(bytes.substr(0, error.byte - 1), '\n'));
  } catch (const Json::out_of_range&) {
    throw Failure(Fault::invalid_argument, "it is damaged: a number is too large");
  }
}

const Json& member(const Json& json, const char* key, bool (Json::*has_type)() const noexcept) {
  require_sound(json.contains(key) && (json[key].*has_type)(),
                fmt::format("'{}' is missing or of the wrong type", key));
  return json[key];
}

int count_member(const Json& json, const char* key, int most) {
  const Json& count = member(json, key, &Json::is_number_unsigned);
  require_sound(count.get<std::uint64_t>() <= static_cast<unsigned>(most), fmt::format("'{}' is above {}", key, most));
  return count.get<int>();
}

std::string text_member(const Json& json, const char* key) { return member(json, key, &Json::is_string); }

/// It becomes part of a path.
std::string word_member(const Json& json, const char* key) {
  std::string word = text_member(json, key);
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_';
  };
  require_sound(!word.empty() && word.size() <= 64 && std::ranges::all_of(word, is_plain),
                fmt::format("'{}' is not a plain word", key));
  return word;
}

/// A tool may have sorted the keys. Fields of later releases come last, as they do in a Spec.
Json in_spec_order(const Json& fields) {
  Json ordered = Json::object();
  const Spec spec;
  codegen::for_each_field(spec, [&](const char* name, const auto&) {
    if (fields.contains(name)) ordered[name] = fields[name];
  });
  ordered.update(fields);
  return ordered;
}

std::filesystem::path folder_of(const Json& fields, const codegen::Target& target) {
  const auto size = [&](const char* key) { return fields.contains(key) ? word_member(fields, key) : "0"; };
  return fmt::format("records/{}x{}x{}-{}/{}", size("experts"), size("hidden"), size("intermediate"),
                     cache::digest_of(fields.dump()).substr(0, 16), describe(target));
}

codegen::Config runnable_config(const Json& json, const Spec& spec, const codegen::Target& target, int tokens) {
  const auto config = codegen::parse_config(json.at("config").get<std::string>());
  const auto reason =
      config ? codegen::why_illegal(spec, target, *config, tokens) : "this release does not know its config";
  if (reason) throw Failure(Fault::unsupported, "{}", *reason);
  return *config;
}

}  // namespace

Json describe(const Spec& spec) {
  Json fields = Json::object();
  for (const auto& [name, text] : runtime::changed_fields(spec)) fields[name] = text;
  return fields;
}

std::string describe(const codegen::Target& target) { return target.arch() + (target.portable ? "-portable" : ""); }

std::optional<Spec> spec_from(const Json& fields) {
  Spec spec;
  std::size_t known = 0;
  codegen::for_each_field(spec, [&](const char* name, auto& value) {
    if (fields.contains(name) && read_field(text_member(fields, name), value)) ++known;
  });
  return known == fields.size() ? std::optional(spec) : std::nullopt;
}

std::filesystem::path records_folder(const Spec& spec, const codegen::Target& target) {
  return folder_of(describe(spec), target);
}

Json to_json(const Record& record) {
  const auto rounded = [](double us) { return std::round(us * 100) / 100; };
  Json json = {{"tokens", record.tokens},
               {"config", to_string(record.config)},
               {"default_us", rounded(record.default_us)},
               {"tuned_us", rounded(record.tuned_us)},
               {"candidates_tried", record.candidates_tried}};
  if (record.lower) json["lower"] = {{"tokens", record.lower->tokens}, {"config", to_string(record.lower->config)}};
  return json;
}

Record record_from(const Json& json, const Spec& spec, const codegen::Target& target) {
  const int tokens = json.at("tokens");
  // A range that got no time says only that it is not to be searched, and must not pin an old release's default.
  if (json.value("candidates_tried", -1) == 0) return default_record(spec, target, tokens);
  Record record{tokens, runnable_config(json, spec, target, tokens), json.value("default_us", 0.0),
                json.value("tuned_us", 0.0), json.value("candidates_tried", 1)};
  if (json.contains("lower")) {
    record.lower = {json["lower"].at("tokens"), runnable_config(json["lower"], spec, target, tokens)};
  }
  return record;
}

RecordSubject check_record(std::string_view bytes) {
  const Json json = parse_record(bytes);
  const Json& format = member(json, "format", &Json::is_number);
  if (format > record_file_format) {
    throw Failure(Fault::unsupported, "its format is {}, which is newer than the {} that this release reads",
                  format.dump(), record_file_format);
  }
  require_sound(format == record_file_format, fmt::format("there is no format {}", format.dump()));

  RecordSubject subject;
  const Json fields = in_spec_order(member(json, "spec", &Json::is_object));
  require_sound(std::ranges::all_of(fields, &Json::is_string), "a value in 'spec' is not text");
  subject.spec = spec_from(fields);

  const std::string target = word_member(json, "target");
  try {
    subject.target = codegen::parse_target(target.substr(0, target.find('-')), target.ends_with("-portable"));
  } catch (const Failure& failure) {
    require_sound(false, failure.what());
  }
  require_sound(describe(subject.target) == target, fmt::format("there is no target {}", target));

  subject.tokens = count_member(json, "tokens", codegen::max_plan_tokens);
  require_sound(std::has_single_bit(static_cast<unsigned>(subject.tokens)), "'tokens' is not a power of two");
  subject.file =
      folder_of(fields, subject.target) / word_member(json, "hardware") / fmt::format("{}.json", subject.tokens);
  subject.tried = !json.contains("candidates_tried") || count_member(json, "candidates_tried", INT_MAX) > 0;

  text_member(json, "config");
  for (const char* time : {"default_us", "tuned_us"}) {
    if (json.contains(time)) member(json, time, &Json::is_number);
  }
  if (json.contains("lower")) {
    text_member(json["lower"], "config");
    require_sound(count_member(json["lower"], "tokens", subject.tokens - 1) > subject.tokens / 2,
                  "'lower' ends before its range starts");
  }
  return subject;
}

bool is_usable_record(std::string_view bytes) {
  try {
    const RecordSubject subject = check_record(bytes);
    if (!subject.spec) return false;
    codegen::check_buildable(*subject.spec, subject.tokens);
    std::ignore = record_from(Json::parse(bytes), *subject.spec, subject.target);
    return true;
  } catch (const Failure&) {
    return false;
  }
}

}  // namespace moejit::tuning
