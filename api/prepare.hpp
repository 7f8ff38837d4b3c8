// First use: joins tuning and the runtime, for the C ABI and the CLI alike. The CMake target is moejit_api.
#pragma once

#include "runtime/plan.hpp"

namespace moejit::api {

struct Stats {
  int compiled = 0;  ///< Distinct kernels that NVRTC compiled, tuning candidates among them
  int cached = 0;    ///< Distinct kernels read from the cache
  int tuned = 0;     ///< Token ranges that were searched now
  double seconds = 0;
};

struct Prepared {
  runtime::Plan plan;
  Stats stats;
};

/// Each range gets its stored record's config, else a search's if the settings allow one, else the default. If
/// those kernels are neither cached nor can be compiled, cached defaults serve instead, with a warning.
[[nodiscard]] Prepared prepare_plan(const Spec& spec, int max_tokens, const runtime::Device& device,
                                    const runtime::Settings& settings);

/// The flags with which `moejit build` makes just this plan's kernels.
[[nodiscard]] std::string plan_flags(const Spec& spec, int max_tokens);

}  // namespace moejit::api
