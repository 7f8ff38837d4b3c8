#pragma once

#include <memory>
#include <string>

#include "codegen/target.hpp"
#include "runtime/driver.hpp"

namespace moejit::runtime {

/// One GPU, and the context in which it is used. Copies share the context.
struct Device {
  int ordinal = 0;
  std::string name;
  codegen::Target target;
  int multiprocessors = 0;  ///< Of the context, which may be a green one with only some of the GPU's
  int l2_bytes = 0;
  int bus_bits = 0;
  std::shared_ptr<CUctx_st> context;
};

inline constexpr int current_device = -1;

/// Uses the thread's current context if it is on that GPU, else the GPU's primary context. With `current_device` and no
/// current context, the GPU is number 0. What is current does not change.
[[nodiscard]] Device open_device(int ordinal = current_device, bool portable = false);

[[nodiscard]] double highest_megahertz(const Device& device);

/// Makes a context current, and restores the earlier one.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  explicit ContextScope(const Device& device) : ContextScope(device.context.get()) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// Lets this thread allocate, load and wait on streams of its own while another stream is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace moejit::runtime
