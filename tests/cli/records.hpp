#pragma once

#include <fmt/format.h>

#include <string>

namespace moejit {

/// A record of format 1 for the layer 8 x 128 x 128, top 2, on the stand-in's GPU.
inline std::string record_text(std::string_view config, int tokens = 1, int tried = 5) {
  return fmt::format(R"({{
  "format": 1,
  "spec": {{"experts": "8", "top_k": "2", "hidden": "128", "intermediate": "128"}},
  "target": "sm_90a",
  "hardware": "132sm-51200kb-5120bit",
  "tokens": {},
  "config": "{}",
  "default_us": 9.5,
  "tuned_us": 8.25,
  "candidates_tried": {}
}}
)",
                     tokens, config, tried);
}

/// Legal for that layer, and not its default at 1 token.
inline constexpr std::string_view tuned_config = "stream:t32:128x64s3w4:128x64s3w4";

}  // namespace moejit
