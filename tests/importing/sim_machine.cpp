#include <gmock/gmock.h>

#include <map>

#include "codegen/choice.hpp"
#include "importing/jobs.hpp"
#include "runtime/bind.hpp"
#include "runtime/nvrtc.hpp"
#include "tests/importing/machine.hpp"
#include "tests/sim/simulator.hpp"

namespace moejit::importing::test {
namespace {

sim::Memory memory;
std::uint64_t seed = 0;

std::vector<sim::Module> modules_of(std::span<const codegen::KernelSource> kernels) {
  static std::map<std::string, sim::Module> built;
  std::vector<sim::Module> modules;
  for (const codegen::KernelSource& kernel : kernels)
    modules.push_back(built.try_emplace(kernel.text, kernel).first->second);
  return modules;
}

TEST(Import, NvrtcFoldsTheBitPlacesIntoConstants) {
  const codegen::Target target{.sm = 80};
  const runtime::Nvrtc nvrtc(runtime::settings_from_environment(), target);
  const std::pair<Spec, Checkpoint> formats[] = {
      {{.weights = WeightFormat::int8, .zero_points = true, .act_order = true}, Checkpoint::gptq},
      {{.weights = WeightFormat::nvfp4}, Checkpoint::compressed_tensors},
      {{.weights = WeightFormat::fp8_block}, Checkpoint::fp8_block}};
  for (const auto& [spec, checkpoint] : formats) {
    for (const codegen::KernelSource& kernel : kernel_sources(spec, checkpoint)) {
      EXPECT_THAT(nvrtc.compile({kernel.name, kernel.text}, codegen::compile_options(target)).log,
                  testing::HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    }
  }
}

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes, bool writable) {
  return {memory.allocate(writable ? "an output" : "an input", bytes, writable), [](void* data) { memory.free(data); }};
}

void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

void import_all(const Spec& spec, moejit_checkpoint kind, std::span<const moejit_source> sources,
                const moejit_args& layer) {
  const std::shared_ptr<void> report = allocate(sizeof(device::DefectReport), true);
  const Setup setup{spec, static_cast<Checkpoint>(kind), 0, new (report.get()) device::DefectReport{}};
  codegen::check_buildable(spec, 1);
  check_importable(spec, setup.checkpoint);
  for (const moejit_source& source : sources) {
    for (const Launch& launch : launches_for(setup, source, layer)) {
      sim::simulate(memory, modules_of(kernel_sources(spec, setup.checkpoint))[launch.kernel], launch.job,
                    static_cast<int>(launch.blocks), ++seed);
    }
  }
  check_report(setup, *setup.report);
}

void run_layer(const Spec& spec, const moejit_args& args) {
  const codegen::Target target{.sm = 90};
  const auto tokens = static_cast<int>(args.input.shape[0]);
  const codegen::Program program =
      codegen::generate(spec, target, codegen::default_config(spec, target, tokens), tokens);
  sim::simulate(memory, modules_of(program.kernels),
                codegen::schedule(program, runtime::bind(spec, tokens, 0, args), args.workspace, 2),
                target.has_dependent_launch(), ++seed);
}

}  // namespace moejit::importing::test
