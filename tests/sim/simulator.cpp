#include "tests/sim/simulator.hpp"

#include <cstring>

#include "tests/sim/grid.hpp"

namespace moejit::sim {
namespace {

/// The limits are cuTensorMapEncodeTiled's.
device::TensorMap encode(const codegen::TensorMapShape& shape) {
  const auto all = [](const auto& values, auto holds) { return std::ranges::all_of(values, holds); };
  const bool legal = reinterpret_cast<std::uintptr_t>(shape.base) % 16 == 0 &&
                     (shape.packed ? shape.box[0] % 2 == 0 : shape.box[0] * sizeof(u16) <= 128) &&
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

int run_grid(const Grid::Setup& setup) {
  const codegen::KernelSource& source = setup.kernel.source();
  if (setup.blocks <= 0 || (source.paired && setup.blocks % 2 != 0) || source.threads % warp_size != 0 ||
      source.threads > 1024) {
    throw Failure(Fault::internal, "{} is launched as {} blocks of {} threads", source.name, setup.blocks,
                  source.threads);
  }
  return Grid(setup).run();
}

}  // namespace

void simulate_launch(Memory& memory, const Module& kernel, const KernelCall& call, int blocks, std::uint64_t seed) {
  memory.forget_history();
  run_grid({.memory = memory,
            .kernel = kernel,
            .call = call,
            .blocks = blocks,
            .launch = 1,
            .finished_launch = 0,
            .seed = seed});
}

void simulate(Memory& memory, std::span<const Module> kernels, const codegen::Schedule& schedule, bool dependent_launch,
              std::uint64_t seed) {
  device::TensorMaps maps{};
  std::ranges::transform(schedule.maps, maps.maps, encode);
  memory.forget_history();
  std::mt19937_64 seeds(seed);

  // Launches run one after another. Their overlap is checked instead of tried: see Grid::check_global.
  int promised_launch = -1;
  for (int i = 0; i < schedule.launch_count; ++i) {
    const codegen::Launch& launch = schedule.launches.at(i);
    const Module& kernel = kernels[launch.kernel];
    const auto call = [&](void* entry) {
      if (kernel.source().takes_tensor_maps) {
        reinterpret_cast<void (*)(device::Params, device::TensorMaps)>(entry)(schedule.params, maps);
      } else {
        reinterpret_cast<void (*)(device::Params)>(entry)(schedule.params);
      }
    };
    promised_launch = run_grid({.memory = memory,
                                .kernel = kernel,
                                .call = call,
                                .blocks = static_cast<int>(launch.blocks),
                                .launch = i + 1,
                                .finished_launch = dependent_launch ? promised_launch : i,
                                .seed = seeds()});
  }
}

}  // namespace moejit::sim
