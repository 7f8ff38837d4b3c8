#include "tuning/record.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include "cache/key.hpp"
#include "codegen/choice.hpp"

namespace moejit::tuning {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t max_record_bytes = 1 << 14;

/// Only the fields that differ from their defaults, so that a field added later leaves older records' keys alone.
Json describe(const Spec& spec) {
  const auto fields_of = [](const Spec& any) {
    Json fields;
    codegen::for_each_field(any, [&]<class T>(const char* name, const T& value) {
      if constexpr (std::is_enum_v<T>) {
        fields[name] = codegen::name_of(value);
      } else {
        fields[name] = fmt::format("{}", value);
      }
    });
    return fields;
  };
  const Json defaults = fields_of(Spec{});
  Json fields = fields_of(spec);
  for (const auto& [name, value] : defaults.items()) {
    if (fields[name] == value) fields.erase(name);
  }
  return fields;
}

std::string describe(const codegen::Target& target) { return target.arch() + (target.portable ? "-portable" : ""); }

Json parse(std::string_view bytes) {
  return bytes.size() <= max_record_bytes ? Json::parse(bytes, nullptr, false) : Json();
}

bool is_newer(const Json& json) {
  return json.contains("format") && json["format"].is_number() && json["format"] > record_format;
}

double rounded(double us) { return std::round(us * 100) / 100; }

}  // namespace

std::string hardware_key(const runtime::Device& device) {
  return fmt::format("{}sm-{}kb-{}bit", device.multiprocessors, device.l2_bytes / 1024, device.bus_bits);
}

Records::Records(const runtime::Compiler& compiler, const Spec& spec)
    : compiler_(compiler),
      spec_(spec),
      folder_(fmt::format("records/{}x{}x{}-{}/{}", spec.experts, spec.hidden, spec.intermediate,
                          cache::digest_of(describe(spec).dump()).substr(0, 16), describe(compiler.target()))) {}

std::filesystem::path Records::file(const std::string& hardware, int tokens) const {
  return folder_ / hardware / fmt::format("{}.json", tokens);
}

std::optional<Record> Records::find(const std::string& hardware, int tokens) const {
  std::optional<Record> found;
  const auto why_unusable = [&](const Json& json) -> std::optional<std::string> {
    if (is_newer(json)) return fmt::format("its format is newer than {}, which this release reads", record_format);
    // Unordered, so that a tool that sorts keys does no harm.
    if (json.at("format") != record_format || nlohmann::json(json.at("spec")) != nlohmann::json(describe(spec_)) ||
        json.at("target") != describe(compiler_.target()) || json.at("hardware") != hardware ||
        json.at("tokens") != tokens) {
      return "it describes another layer, GPU or token range";
    }
    // A range that got no time says only that it is not to be searched, and must not pin an old release's default.
    const bool untried = json.value("candidates_tried", -1) == 0;
    const auto config = untried ? codegen::default_config(spec_, compiler_.target(), tokens)
                                : codegen::parse_config(json.at("config").get<std::string>());
    if (!config) return "this release does not know its config";
    if (auto reason = codegen::why_illegal(spec_, compiler_.target(), *config, tokens)) return reason;
    found = {tokens, *config, json.value("default_us", 0.0), json.value("tuned_us", 0.0),
             json.value("candidates_tried", 0)};
    return std::nullopt;
  };
  compiler_.store().find_file(file(hardware, tokens), [&](std::string_view bytes) {
    std::optional<std::string> reason;
    try {
      reason = why_unusable(parse(bytes));
    } catch (const nlohmann::json::exception&) {
      reason = "it is damaged";
    }
    if (reason) {
      compiler_.settings().log(LogLevel::warning, fmt::format("passing over the tuning record {}: {}",
                                                              file(hardware, tokens).string(), *reason));
    }
    return found.has_value();
  });
  return found;
}

bool Records::store(const std::string& hardware, const Record& record) const {
  const cache::Store& store = compiler_.store();
  const std::filesystem::path name = file(hardware, record.tokens);
  const cache::Store writable_layer({.writable = store.writable()}, discard_log);
  if (writable_layer.find_file(name, [](std::string_view bytes) { return is_newer(parse(bytes)); })) return false;
  const Json json = {{"format", record_format},
                     {"spec", describe(spec_)},
                     {"target", describe(compiler_.target())},
                     {"hardware", hardware},
                     {"tokens", record.tokens},
                     {"config", codegen::to_string(record.config)},
                     {"default_us", rounded(record.default_us)},
                     {"tuned_us", rounded(record.tuned_us)},
                     {"candidates_tried", record.candidates_tried}};
  return store.publish_file(name, json.dump(2) + "\n");
}

std::vector<std::string> Records::hardware_keys() const {
  std::vector<std::filesystem::path> layers = compiler_.settings().cache.read_only;
  if (!compiler_.store().writable().empty()) layers.push_back(compiler_.store().writable());
  std::set<std::string> keys;
  for (const std::filesystem::path& layer : layers) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(layer / folder_, absent)) {
      keys.insert(entry.path().filename());
    }
  }
  return {keys.begin(), keys.end()};
}

}  // namespace moejit::tuning
