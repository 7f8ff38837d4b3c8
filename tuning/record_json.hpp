// A record's parts as JSON, for the files of a cache and the built-in records alike.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tuning/record.hpp"
#include "tuning/record_file.hpp"

namespace moejit::tuning {

using Json = nlohmann::ordered_json;

/// Only the fields that differ from their defaults, so that a field added later leaves older records' keys alone.
[[nodiscard]] Json describe(const Spec& spec);
[[nodiscard]] std::string describe(const codegen::Target& target);
/// Empty if this release does not know a field or a value.
[[nodiscard]] std::optional<Spec> spec_from(const Json& fields);

/// The folder that holds one for each kind of hardware.
[[nodiscard]] std::filesystem::path records_folder(const Spec& spec, const codegen::Target& target);

/// The fields from `tokens` on.
[[nodiscard]] Json to_json(const Record& record);
/// Throws Fault::unsupported if this release cannot run its config.
[[nodiscard]] Record record_from(const Json& json, const Spec& spec, const codegen::Target& target);

}  // namespace moejit::tuning
