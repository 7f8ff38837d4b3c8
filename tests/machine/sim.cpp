#include <map>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "importing/jobs.hpp"
#include "ops/calls.hpp"
#include "runtime/bind.hpp"
#include "tests/machine/machine.hpp"
#include "tests/sim/grid.hpp"
#include "tests/sim/simulator.hpp"

namespace moejit::machine {
namespace {

using namespace importing;

sim::Memory memory;
std::uint64_t seed = 0;

std::vector<sim::Module> modules_of(std::span<const codegen::KernelSource> kernels) {
  static std::map<std::string, sim::Module> built;
  std::vector<sim::Module> modules;
  for (const codegen::KernelSource& kernel : kernels)
    modules.push_back(built.try_emplace(kernel.text, kernel).first->second);
  return modules;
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

void run_op(const Spec& spec, OpArgs any_args, bool portable) {
  ops::Setup setup = ops::setup_for(static_cast<ops::Kind>(any_args.index()), spec);
  ops::Shape& first = setup.shapes[0];
  first.most = first.chunks > 0 ? 2000 : 8;
  first.chunks = std::min(first.chunks, 4);
  first.most_blocks = 6;
  const codegen::Program program = ops::program_for(setup, {.portable = portable});
  const std::size_t bytes = ops::workspace_bytes(setup, ops::max_slots);
  const std::shared_ptr<void> workspace = allocate(bytes + 1, true);
  std::memset(workspace.get(), 0x7F, bytes);
  const auto run = [&](auto& args) {
    if constexpr (requires { args.workspace; }) args.workspace = workspace.get(), args.workspace_bytes = bytes;
    const auto call = ops::call_for(setup, args);
    memory.forget_history();
    int launch = 0;
    int finished = -1;
    for (const auto& [kernel, blocks] : call.launches) {
      if (blocks == 0) continue;
      const sim::Module module = modules_of({&program.kernels[kernel], 1})[0];
      const auto enter = [&](void* entry) { reinterpret_cast<void (*)(decltype(call.job))>(entry)(call.job); };
      if (portable) finished = launch;
      finished = sim::Grid({memory, module, enter, static_cast<int>(blocks), ++launch, finished, ++seed}).run();
    }
  };
  std::visit(run, any_args);
}

bool is_simulated() { return true; }

}  // namespace moejit::machine
