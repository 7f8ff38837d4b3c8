// Tuning results on disk. Each token range has a file of its own, so writers never have to merge.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan.hpp"

namespace moejit::tuning {

struct Record {
  int tokens = 0;  ///< The upper end of the range, a power of two
  codegen::Config config{};
  double default_us = 0;  ///< 0 for a time that was not measured
  double tuned_us = 0;
  int candidates_tried = 0;
  std::optional<runtime::RangeConfig> lower{};  ///< Serves the start of the range, and then hands over to `config`

  friend bool operator==(const Record&, const Record&) = default;
};

/// That of a range that got no time.
[[nodiscard]] Record default_record(const Spec& spec, const codegen::Target& target, int tokens);

/// For the record's own range, or for a later one, which is not timed but takes over its config.
[[nodiscard]] Record extended(const Record& record, const Spec& spec, const codegen::Target& target, int tokens);

/// `records` are those of all of a plan's ranges, in order.
[[nodiscard]] runtime::Configs configs_of(std::span<const Record> records);

/// What decides a GPU's speed, such as "132sm-51200kb-5120bit". Its name does not: one chip is sold under several.
[[nodiscard]] std::string hardware_key(const runtime::Device& device);

/// The records of one spec, for the target and in the cache of one compiler, which must outlive this.
class Records {
 public:
  Records(const runtime::Compiler& compiler, const Spec& spec);

  /// The cache's record, else the built-in one. Passes over, with a warning, a file that is damaged, is of a newer
  /// format or has a config that cannot run.
  [[nodiscard]] std::optional<Record> find(const std::string& hardware, int tokens) const;
  /// One for each of a plan's ranges: what `find` gives, else the default.
  [[nodiscard]] std::vector<Record> serving(const std::string& hardware, int max_tokens) const;
  /// The hardware keys that are built in or have a folder in any layer, sorted.
  [[nodiscard]] std::vector<std::string> hardware_keys() const;

  /// What the writable cache holds for a range.
  enum class Place : int { empty, usable, retired_config, damaged, newer };
  [[nodiscard]] Place place(const std::string& hardware, int tokens) const;

  /// Replaces a usable record, and sets any other aside. False if the cache cannot be written, or a record of a newer
  /// format is in the way.
  bool store(const std::string& hardware, const Record& record) const;
  /// Replaces nothing but a retired config. Returns the record that now stands, so that all who offer one agree.
  Record offer(const std::string& hardware, const Record& record) const;

  /// Relative to the cache's folder.
  [[nodiscard]] std::filesystem::path file(const std::string& hardware, int tokens) const;

 private:
  struct Contents {
    Place place;
    Record record{};       // If it is usable
    std::string reason{};  // If it is not
  };

  [[nodiscard]] Contents read(std::string_view bytes, const std::filesystem::path& name) const;
  [[nodiscard]] std::string text_of(const std::string& hardware, const Record& record) const;

  const runtime::Compiler& compiler_;
  Spec spec_;
  std::filesystem::path folder_;
};

}  // namespace moejit::tuning
