// Owners of driver objects. Each is made, used and destroyed inside a ContextScope, and can be moved but not copied.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "runtime/driver.hpp"

namespace moejit::runtime {

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

class DeviceBuffer {
 public:
  /// The contents are undefined. No bytes gives a null pointer.
  explicit DeviceBuffer(std::size_t bytes = 0);

  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(memory_.get());
  }
  [[nodiscard]] std::size_t size() const { return memory_ ? bytes_ : 0; }

 private:
  Owned<void> memory_;
  std::size_t bytes_;
};

[[nodiscard]] std::size_t free_device_bytes();

/// It never waits for the default stream.
class Stream {
 public:
  Stream();

  [[nodiscard]] CUstream get() const { return stream_.get(); }
  void synchronize() const;
  /// Between any two of host and device memory, after the stream's earlier work. Returns when it is done.
  void copy(void* to, const void* from, std::size_t bytes) const;
  /// Queued like a kernel.
  void fill(void* to, unsigned char byte, std::size_t bytes) const;

 private:
  Owned<CUstream_st> stream_;
};

class Event {
 public:
  Event();

  [[nodiscard]] CUevent get() const { return event_.get(); }
  void record(CUstream stream) const;
  /// Waits for this event.
  [[nodiscard]] double microseconds_since(const Event& start) const;

 private:
  Owned<CUevent_st> event_;
};

class Graph {
 public:
  /// Captures what `enqueue` puts on the stream. If that throws, the capture is ended first.
  Graph(CUstream stream, const std::function<void()>& enqueue,
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED);

  void launch(CUstream stream) const;

 private:
  Owned<CUgraphExec_st> executable_;
};

}  // namespace moejit::runtime
