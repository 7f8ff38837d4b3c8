// A model's MoE layers, from its config.json or a built-in preset.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moejit/spec.hpp"

namespace moejit::models {

inline constexpr int max_config_bytes = 64 << 20;
inline constexpr int max_layers = 1024;

/// A shared expert that the model has and the Spec does not.
struct LeftOut {
  bool gated = false;
  std::string note;
};

/// All of a model's layers that have one Spec.
struct Layer {
  Spec spec;
  std::vector<int> indices;                    ///< Empty when the model does not say how many layers it has
  std::map<std::string, std::string> sources;  ///< For a Spec field, the key or flag that its value came from
  std::vector<std::string> notes;              ///< What else the reader should know
  std::optional<LeftOut> left_out{};
};

struct Model {
  std::string name;
  std::string model_type;
  std::vector<Layer> layers;  ///< Distinct, and never empty
};

/// Where it is ignored, the model is read as if it had been dequantised.
enum class Quantization { read, ignored };

/// `path` is a config.json or its folder. The Specs are as the file has them: see codegen::check_spec.
[[nodiscard]] Model read_model(const std::filesystem::path& path, Quantization quantization = Quantization::read);
/// A preset's name, in any letter case, or else a path.
[[nodiscard]] Model find_model(const std::string& preset_or_path);
[[nodiscard]] std::vector<std::string> preset_names();

[[nodiscard]] std::string lower_case(std::string text);

/// Empty if a plan can be made.
[[nodiscard]] std::optional<std::string> why_refused(const Spec& spec);

/// Takes any shared expert out of the Spec, and notes why.
void leave_out_shared_expert(Layer& layer, std::string_view reason);
/// Does so if the shared expert is all that stands in the way of a plan.
void leave_out_refused_shared_expert(Layer& layer);

/// Joins the layers whose Specs are equal.
[[nodiscard]] std::vector<Layer> distinct(std::vector<Layer> layers);

/// One of tp x ep ranks, whose outputs sum to the whole layer's.
struct Shard {
  int tp = 1;
  int ep = 1;
  int tp_rank = 0;
  int ep_rank = 0;
};

/// Throws a Failure that names the key and the splits that work.
[[nodiscard]] Layer shard(Layer layer, const Shard& rank);

}  // namespace moejit::models
