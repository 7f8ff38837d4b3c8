#include "tests/sim/simulator.hpp"

#include <cstring>

#include "tests/sim/grid.hpp"

namespace moejit::sim {
namespace {

/// The limits are cuTensorMapEncodeTiled's.
device::TensorMap encode(const codegen::TensorMapShape& shape) {
  const auto all = [](const auto& values, auto holds) { return std::ranges::all_of(values, holds); };
  const bool legal = reinterpret_cast<std::uintptr_t>(shape.base) % 16 == 0 && shape.box[0] * sizeof(u16) <= 128 &&
                     all(shape.sizes, [](u64 size) { return size >= 1 && size <= 1ULL << 32; }) &&
                     all(shape.stride_bytes, [](u64 stride) { return stride % 16 == 0 && stride < 1ULL << 40; }) &&
                     all(shape.box, [](u32 size) { return size >= 1 && size <= 256; });
  if (shape.base != nullptr && !legal) {
    throw Failure(Fault::internal, "the driver would refuse a tensor map at {} with sizes {}, strides {} and box {}",
                  shape.base, shape.sizes, shape.stride_bytes, shape.box);
  }
  device::TensorMap map{};
  std::memcpy(map.opaque, &shape, sizeof(shape));
  return map;
}

}  // namespace

void simulate(Memory& memory, std::span<const Module> kernels, const codegen::Schedule& schedule, bool dependent_launch,
              std::uint64_t seed) {
  device::TensorMaps maps{};
  std::ranges::transform(schedule.maps, maps.maps, encode);
  memory.forget_history();
  std::mt19937_64 seeds(seed);

  // Launches run one after another. Their overlap is checked instead of tried: see Grid::check_global.
  int promised_launch = -1;
  for (int i = 0; i < schedule.launch_count; ++i) {
    const auto [kernel, blocks] = schedule.launches.at(i);
    const codegen::KernelSource& source = kernels[kernel].source();
    if (blocks == 0 || source.threads % warp_size != 0 || source.threads > 1024) {
      throw Failure(Fault::internal, "{} is launched as {} blocks of {} threads", source.name, blocks, source.threads);
    }
    promised_launch = Grid({.memory = memory,
                            .kernel = kernels[kernel],
                            .params = schedule.params,
                            .maps = maps,
                            .blocks = static_cast<int>(blocks),
                            .launch = i + 1,
                            .finished_launch = dependent_launch ? promised_launch : i,
                            .seed = seeds()})
                          .run();
  }
}

}  // namespace moejit::sim
