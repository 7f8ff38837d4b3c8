#pragma once

#include <list>

#include "api/prepare.hpp"
#include "runtime/clock.hpp"

namespace moejit::api {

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

  /// Throws unless the cache then has them all. It removes other kernels only to make room for a build that fits.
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
  Clock::time_point start_ = Clock::now();
  std::string last_warning_;
  std::list<Batch> batches_;  // One for each target
};

}  // namespace moejit::api
