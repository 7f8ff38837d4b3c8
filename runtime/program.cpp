#include "runtime/program.hpp"

#include <algorithm>

#include "codegen/launch.hpp"

namespace moejit::runtime {
namespace {

static_assert(sizeof(device::TensorMap) == sizeof(CUtensorMap) && alignof(device::TensorMap) >= alignof(CUtensorMap));

void encode(const codegen::TensorMapShape& shape, device::TensorMap& map) {
  constexpr std::array<cuuint32_t, 4> element_strides = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = shape.box[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : shape.box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                          : CU_TENSOR_MAP_SWIZZLE_32B;
  // FLOAT_OOB_FILL_NONE is the fill with zeros.
  check(driver().cuTensorMapEncodeTiled(
            reinterpret_cast<CUtensorMap*>(&map),
            shape.packed ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.sizes.size(),
            const_cast<void*>(shape.base), shape.sizes.data(), shape.stride_bytes.data(), shape.box.data(),
            element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, shape.packed ? CU_TENSOR_MAP_SWIZZLE_NONE : swizzle,
            shape.fetches_line_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing the weights for TMA");
}

}  // namespace

LoadedProgram::LoadedProgram(Device device, codegen::Program program, std::vector<Kernel> kernels)
    : device_(std::move(device)), program_(std::move(program)), kernels_(std::move(kernels)) {}

void LoadedProgram::run(const device::Args& args, void* workspace, CUstream stream, int max_launches) const {
  if (args.tokens == 0) return;
  codegen::Schedule schedule = codegen::schedule(program_, args, workspace, device_.multiprocessors);
  const ContextScope scope(device_);
  device::TensorMaps maps{};
  for (int i = 0; i < device::TensorMaps::count; ++i) {
    if (schedule.maps[i].base != nullptr) encode(schedule.maps[i], maps.maps[i]);
  }
  // The driver copies as many of these as the kernel has.
  void* parameters[] = {&schedule.params, &maps};
  for (const codegen::Launch& launch :
       std::span(schedule.launches).first(std::min(schedule.launch_count, max_launches))) {
    kernels_[launch.kernel].launch(launch.blocks, parameters, stream, program_.target.has_dependent_launch(),
                                   launch.least_shared_bytes);
  }
}

LoadedProgram KernelCache::load(const Device& device, const codegen::Program& program,
                                std::span<const SharedCubin> cubins) {
  std::vector<Kernel> kernels;
  for (const codegen::KernelSource& source : program.kernels) {
    const auto found = loaded_.try_emplace({source.text, source.threads, source.shared_bytes}, device,
                                           *cubins[kernels.size()], source.name, source.threads, source.shared_bytes);
    kernels.push_back(found.first->second);
  }
  return {device, program, std::move(kernels)};
}

std::vector<LoadedProgram> load_programs(const Device& device, std::span<const codegen::Program> programs,
                                         Compiler& compiler) {
  const std::vector<SharedCubin> cubins = compiler.cubins(sources_of(programs));
  const ContextScope scope(device);
  KernelCache kernels;
  std::vector<LoadedProgram> loaded;
  std::span unused(cubins);
  for (const codegen::Program& program : programs) {
    loaded.push_back(kernels.load(device, program, unused));
    unused = unused.subspan(program.kernels.size());
  }
  return loaded;
}

std::vector<Kernel> load_kernels(const Device& device, const codegen::Program& program, Compiler& compiler) {
  const std::vector<SharedCubin> cubins = compiler.cubins(sources_of({&program, 1}));
  std::vector<Kernel> kernels;
  for (const codegen::KernelSource& source : program.kernels) {
    kernels.emplace_back(device, *cubins[kernels.size()], source.name, source.threads, source.shared_bytes);
  }
  return kernels;
}

}  // namespace moejit::runtime
