// The records that ship inside the library. records/regenerate.py measures them.
#pragma once

#include <set>

#include "tuning/record.hpp"

namespace moejit::tuning {

/// The spec with its defaults in the fields that leave the kernels' speed alone: constants, and where ids come from.
[[nodiscard]] Spec speed_class(Spec spec);

/// Layers that were tuned up to some token count. Each lists only the ranges in which the default was beaten.
class RecordTable {
 public:
  /// JSON, with a layer on each line.
  explicit RecordTable(std::string_view lines);

  /// Empty unless the table has a layer of this speed class. A config that this release lacks gives the default.
  [[nodiscard]] std::optional<Record> find(const Spec& spec, const codegen::Target& target, const std::string& hardware,
                                           int tokens) const;
  [[nodiscard]] std::set<std::string> hardware_keys(const Spec& spec, const codegen::Target& target) const;

 private:
  struct Layer {
    Spec spec;
    std::string target;
    std::string hardware;
    int max_tokens;
    std::map<int, std::string> ranges;  // Each as its JSON text
  };

  std::vector<Layer> layers_;
};

/// The text of records/*.jsonl.
[[nodiscard]] std::string_view built_in_text();
[[nodiscard]] const RecordTable& built_in_records();

}  // namespace moejit::tuning
