// What each quantising tool's settings mean. All throw a Failure that names the key of a format that moejit lacks.
#pragma once

#include "models/quantization.hpp"

namespace moejit::models {

/// GPTQ, AWQ and AutoRound. `changes` is GPTQModel's override for some modules, and may be absent.
[[nodiscard]] Format gptq_format(const Node& settings, const Node& changes);
/// The object that has ModelOpt's quant_algo.
[[nodiscard]] Format modelopt_format(const Node& settings);
/// One of compressed-tensors' config_groups.
[[nodiscard]] Format config_group_format(const Node& group);
/// The format of a module that no list names.
[[nodiscard]] Format default_format(const Node& settings);
/// The same for routed experts, which may have a key of their own.
[[nodiscard]] Format default_routed_format(const Node& settings, const Node& expert_dtype);

}  // namespace moejit::models
