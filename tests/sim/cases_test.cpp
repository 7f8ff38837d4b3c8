// The table of cases, on the simulator.
#include <cstring>
#include <future>

#include "tests/cases/table.hpp"
#include "tests/sim/simulator.hpp"

namespace moejit::sim {
namespace {

class SimulatedGpu final : public cases::Machine {
 public:
  std::shared_ptr<void> allocate(const char* name, std::size_t bytes, bool writable) override {
    return {memory_.allocate(name, bytes, writable), [this](void* data) { memory_.free(data); }};
  }
  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void fill(void* to, unsigned char byte, std::size_t bytes) override { std::memset(to, byte, bytes); }

  /// Each run has its own seed, so equal bits from two runs also mean that the order of threads did not matter.
  void run(const codegen::Program& program, const device::Args& args, void* workspace) override {
    const int multiprocessors = 2 + static_cast<int>(++seed_ % 5);
    simulate(memory_, modules_of(program), codegen::schedule(program, args, workspace, multiprocessors),
             program.target.has_dependent_launch(), seed_);
  }

 private:
  static std::uint64_t first_seed() {
    const char* asked = std::getenv("MOEJIT_TEST_SEED");
    return asked != nullptr ? std::stoull(asked) << 32 : 0;
  }

  const std::vector<Module>& modules_of(const codegen::Program& program) {
    std::vector<Module>& modules = modules_[&program];
    if (!modules.empty()) return modules;
    std::vector<std::future<Module>> builds;
    for (const codegen::KernelSource& kernel : program.kernels) {
      builds.push_back(std::async(std::launch::async, [&kernel] { return Module(kernel); }));
    }
    for (auto& build : builds) modules.push_back(build.get());
    return modules;
  }

  Memory memory_;
  std::map<const codegen::Program*, std::vector<Module>> modules_;
  std::uint64_t seed_ = first_seed();
};

const cases::Table table = cases::common_table(std::getenv("MOEJIT_TEST_ALL_CASES") == nullptr);
const bool registered = (cases::register_tests(table,
                                               [](const cases::Case& test) {
                                                 SimulatedGpu gpu;
                                                 cases::run_on(gpu, {.sm = 90}, test);
                                               }),
                         true);

}  // namespace
}  // namespace moejit::sim
