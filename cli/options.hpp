// The options that commands share.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/output.hpp"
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

/// Each named model, or the one that the flags make, with the flags and the shard applied and every Spec checked.
/// Never empty.
[[nodiscard]] std::vector<models::Model> resolve(const ModelOptions& options);

/// The same, but where no rank is named the layers are those of every rank.
[[nodiscard]] std::vector<models::Model> resolve_every_rank(const ModelOptions& options);

/// The default Spec with the flags over it, neither sharded nor checked.
[[nodiscard]] Spec unchecked_spec(const ModelOptions& options);

/// The model's name, with a number after it where the model has several distinct layers.
[[nodiscard]] std::string layer_name(const models::Model& model, std::size_t layer);

struct KernelOptions {
  std::string cache;        ///< --cache; empty for the default folder
  bool no_compile = false;  ///< --no-compile
  bool portable = false;    ///< --portable
};

/// The environment's settings, with the flags over them and warnings sent to standard error.
[[nodiscard]] runtime::Settings settings_of(const KernelOptions& options);

}  // namespace moejit::cli
