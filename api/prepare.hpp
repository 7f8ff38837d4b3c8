// First use: joins tuning and the runtime, for the C ABI and the CLI alike. The CMake target is moejit_api.
#pragma once

#include <list>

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

/// Collects kernels, and then gets them into the cache with every core busy. It needs no GPU.
class CacheBuilder {
 public:
  explicit CacheBuilder(runtime::Settings settings) : settings_(std::move(settings)) {}
  CacheBuilder(const CacheBuilder&) = delete;
  CacheBuilder& operator=(const CacheBuilder&) = delete;

  /// Those of the default configs, and of every config that a record names for this target.
  void add_plan(const Spec& spec, int max_tokens, const codegen::Target& target);
  /// `build_flags` are for the message of a miss: see runtime::Compiler.
  void add(std::vector<runtime::Source> sources, const codegen::Target& target, const std::string& build_flags);

  /// Throws unless the cache then has them all.
  Stats build();

 private:
  struct Batch {
    Batch(runtime::Settings settings, const codegen::Target& target, int driver_version)
        : compiler(std::move(settings), target, driver_version) {}
    runtime::Compiler compiler;
    std::vector<runtime::Source> sources;
  };
  Batch& batch_for(const codegen::Target& target);

  runtime::Settings settings_;
  runtime::Compiler::Clock::time_point start_ = runtime::Compiler::Clock::now();
  std::string last_warning_;
  std::list<Batch> batches_;
};

/// Builds one plan's kernels.
Stats build_cache(const Spec& spec, int max_tokens, const codegen::Target& target, const runtime::Settings& settings);

}  // namespace moejit::api
