#include "runtime/resources.hpp"

#include <fmt/format.h>

namespace moejit::runtime {
namespace {

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

void* allocate(std::size_t bytes) {
  CUdeviceptr memory = 0;
  if (bytes > 0) check(driver().cuMemAlloc(&memory, bytes), fmt::format("allocating {} bytes on the GPU", bytes));
  return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr)
}

CUstream create_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return stream;
}

CUevent create_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "creating an event");
  return event;
}

CUgraphExec capture(CUstream stream, const std::function<void()>& enqueue, CUstreamCaptureMode mode) {
  check(driver().cuStreamBeginCapture(stream, mode), "starting a graph capture");
  std::exception_ptr enqueue_error;
  try {
    enqueue();
  } catch (...) {
    enqueue_error = std::current_exception();
  }
  CUgraph captured = nullptr;
  const CUresult ended = driver().cuStreamEndCapture(stream, &captured);
  const Owned<CUgraph_st> graph(captured, [](CUgraph object) { driver().cuGraphDestroy(object); });
  if (enqueue_error) std::rethrow_exception(enqueue_error);
  check(ended, "ending a graph capture");
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph.get(), 0), "instantiating a graph");
  return executable;
}

}  // namespace

DeviceBuffer::DeviceBuffer(std::size_t bytes)
    : memory_(allocate(bytes), [](void* memory) { driver().cuMemFree(address(memory)); }), bytes_(bytes) {}

std::size_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "reading the GPU's free memory");
  return free;
}

Stream::Stream() : stream_(create_stream(), [](CUstream stream) { driver().cuStreamDestroy(stream); }) {}

void Stream::synchronize() const { check(driver().cuStreamSynchronize(get()), "waiting for the GPU"); }

void Stream::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) check(driver().cuMemcpyAsync(address(to), address(from), bytes, get()), "copying memory");
  synchronize();
}

void Stream::fill(void* to, unsigned char byte, std::size_t bytes) const {
  if (bytes > 0) check(driver().cuMemsetD8Async(address(to), byte, bytes, get()), "filling memory");
}

Event::Event() : event_(create_event(), [](CUevent event) { driver().cuEventDestroy(event); }) {}

void Event::record(CUstream stream) const { check(driver().cuEventRecord(get(), stream), "recording an event"); }

double Event::microseconds_since(const Event& start) const {
  check(driver().cuEventSynchronize(get()), "waiting for the GPU");
  float milliseconds = 0;
  check(driver().event_milliseconds(&milliseconds, start.get(), get()), "reading an event's time");
  return 1000.0 * milliseconds;
}

Graph::Graph(CUstream stream, const std::function<void()>& enqueue, CUstreamCaptureMode mode)
    : executable_(capture(stream, enqueue, mode), [](CUgraphExec graph) { driver().cuGraphExecDestroy(graph); }) {}

void Graph::launch(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launching a graph");
}

}  // namespace moejit::runtime
