// Tuning results on disk. Each token range has a file of its own, so writers never have to merge.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "codegen/config.hpp"
#include "runtime/compiler.hpp"
#include "runtime/device.hpp"

namespace moejit::tuning {

inline constexpr int record_format = 1;

struct Record {
  int tokens = 0;  ///< The upper end of the range
  codegen::Config config{};
  double default_us = 0;  ///< 0 for a time that was not measured
  double tuned_us = 0;
  int candidates_tried = 0;

  friend bool operator==(const Record&, const Record&) = default;
};

/// What decides a GPU's speed, such as "132sm-51200kb-5120bit". Its name does not: one chip is sold under several.
[[nodiscard]] std::string hardware_key(const runtime::Device& device);

/// The records of one spec, for the target and in the cache of one compiler, which must outlive this.
class Records {
 public:
  Records(const runtime::Compiler& compiler, const Spec& spec);

  /// Passes over, with a warning, a record that is damaged, is of a newer format or has a config that cannot run.
  [[nodiscard]] std::optional<Record> find(const std::string& hardware, int tokens) const;
  /// False if the cache cannot be written, or a record of a newer format is in the way.
  bool store(const std::string& hardware, const Record& record) const;
  /// The hardware keys that have a folder in any layer, sorted.
  [[nodiscard]] std::vector<std::string> hardware_keys() const;

  /// Relative to the cache's folder.
  [[nodiscard]] std::filesystem::path file(const std::string& hardware, int tokens) const;

 private:
  const runtime::Compiler& compiler_;
  Spec spec_;
  std::filesystem::path folder_;
};

}  // namespace moejit::tuning
