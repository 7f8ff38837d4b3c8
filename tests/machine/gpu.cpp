#include <gtest/gtest.h>

#include "runtime/device.hpp"
#include "runtime/resources.hpp"
#include "tests/machine/machine.hpp"
#include "tests/scratch_folder.hpp"

namespace moejit::machine {
namespace {

struct Gpu {
  runtime::Device device = runtime::open_device(0);
  runtime::ContextScope scope{device};
  runtime::Stream stream;
  ScratchFolder cache;
  Options options{.max_tokens = 4, .tune = false, .no_compile = false, .cache_dir = cache.path()};
};
Gpu* gpu = nullptr;

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes, bool /*writable*/) {
  const auto buffer = std::make_shared<runtime::DeviceBuffer>(bytes);
  return {buffer, buffer->data()};
}

void copy(void* to, const void* from, std::size_t bytes) { gpu->stream.copy(to, from, bytes); }

void import_all(const Spec& spec, moejit_checkpoint kind, std::span<const moejit_source> sources,
                const moejit_args& layer) {
  const Importer importer(spec, kind, gpu->options);
  std::size_t bytes = 0;
  const Args described = importer.make_layer([&](std::size_t more) { return bytes += more, nullptr; });
  EXPECT_EQ(moejit_tensor_bytes(&described.down), moejit_tensor_bytes(&layer.down));
  EXPECT_GE(bytes, moejit_tensor_bytes(&layer.gate_up) + moejit_tensor_bytes(&layer.down));
  for (const moejit_source& source : sources) importer.run(source, layer, gpu->stream.get());
  importer.finish(gpu->stream.get());
}

void run_layer(const Spec& spec, const moejit_args& args) {
  const Plan plan(spec, gpu->options);
  plan.run(args, gpu->stream.get());
  gpu->stream.synchronize();
}

void run_op(const Spec& spec, OpArgs any_args, bool portable) {
  Options options = gpu->options;
  options.portable = portable;
  const Op op(static_cast<OpKind>(any_args.index()), spec, options);
  runtime::DeviceBuffer workspace;
  const auto run = [&](auto& args) {
    if constexpr (requires { args.workspace; }) {
      workspace = runtime::DeviceBuffer(op.workspace_bytes(args.ids.shape[0] * std::max(args.ids.shape[1], 1L)));
      args.workspace = workspace.data();
      args.workspace_bytes = workspace.size();
      if (workspace.size() > 0) gpu->stream.fill(workspace.data(), 0x7F, workspace.size());
    }
    const runtime::Graph graph(
        gpu->stream.get(), [&] { op.run(args, gpu->stream.get()); }, CU_STREAM_CAPTURE_MODE_GLOBAL);
    graph.launch(gpu->stream.get());
    gpu->stream.synchronize();
  };
  std::visit(run, any_args);
}

bool is_simulated() { return false; }

}  // namespace moejit::machine

int main(int count, char** words) {
  testing::InitGoogleTest(&count, words);
  if (!moejit::runtime::has_gpu()) return std::puts("Skipped: there is no GPU"), 0;
  moejit::machine::Gpu gpu;
  moejit::machine::gpu = &gpu;
  return RUN_ALL_TESTS();
}
