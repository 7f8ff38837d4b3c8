// The options that commands share. A command is a plain function over a struct; only main.cpp knows the parser.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "models/model.hpp"
#include "runtime/settings.hpp"

namespace moejit::cli {

struct ModelOptions {
  std::vector<std::string> names;             ///< Presets, config files or their folders; none for flags alone
  std::map<std::string, std::string> fields;  ///< The flags that were given, by Spec field: {"top_k", "8"}
  models::Shard shard;
  bool names_tp_rank = false;
  bool names_ep_rank = false;
};

/// "--top-k" for "top_k".
[[nodiscard]] std::string flag_of(std::string_view field);

/// Each named model, or the one that the flags make, with the flags and the shard applied and every Spec checked.
/// Never empty.
[[nodiscard]] std::vector<models::Model> resolve(const ModelOptions& options);

/// The same, but where no rank is named the layers are those of every rank.
[[nodiscard]] std::vector<models::Model> resolve_every_rank(const ModelOptions& options);

/// The default Spec with the flags over it, neither sharded nor checked.
[[nodiscard]] Spec unchecked_spec(const ModelOptions& options);

/// Every field by name, as `describe --json` prints it.
[[nodiscard]] nlohmann::ordered_json to_json(const Spec& spec);
/// Writes a command's `--json` report to standard output.
void print_json(const nlohmann::ordered_json& report);

struct KernelOptions {
  std::string cache;        ///< --cache; empty for the default folder
  bool no_compile = false;  ///< --no-compile
  bool portable = false;    ///< --portable
};

/// The environment's settings, with the flags over them.
[[nodiscard]] runtime::Settings settings_of(const KernelOptions& options);

}  // namespace moejit::cli
