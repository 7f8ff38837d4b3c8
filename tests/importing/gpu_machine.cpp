#include <gtest/gtest.h>

#include "runtime/device.hpp"
#include "runtime/resources.hpp"
#include "tests/importing/machine.hpp"
#include "tests/scratch_folder.hpp"

namespace moejit::importing::test {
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

}  // namespace moejit::importing::test

int main(int count, char** words) {
  testing::InitGoogleTest(&count, words);
  if (!moejit::runtime::has_gpu()) return std::puts("Skipped: there is no GPU"), 0;
  moejit::importing::test::Gpu gpu;
  moejit::importing::test::gpu = &gpu;
  return RUN_ALL_TESTS();
}
