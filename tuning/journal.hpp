// What a search has found so far, on disk, so that it can go on after a kill or a kernel's fault.
#pragma once

#include <filesystem>
#include <vector>

#include "tuning/trials.hpp"

namespace moejit::tuning {

/// A file with an entry of JSON on each line, which only grows. Several processes may add to it.
class Journal {
 public:
  struct Contents {
    std::vector<Outcome> outcomes;
    double seconds = 0;  ///< How long the search had run at its last entry
    std::string result;  ///< Empty until it has ended
  };

  explicit Journal(std::filesystem::path file) : file_(std::move(file)) {}

  /// Leaves out a line that is cut short, damaged or of another format: its trial is only made again.
  [[nodiscard]] Contents read() const;
  /// Both throw Fault::io if the file cannot be written.
  void add(const Outcome& outcome, double seconds) const;
  void finish(const std::string& result, double seconds) const;
  void remove() const;

  [[nodiscard]] const std::filesystem::path& file() const { return file_; }

 private:
  std::filesystem::path file_;
};

}  // namespace moejit::tuning
