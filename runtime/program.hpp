#pragma once

#include <limits>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"
#include "templates/args.hpp"

namespace moejit::runtime {

/// One config's kernels, ready to launch.
class LoadedProgram {
 public:
  /// `kernels` is parallel to the program's own.
  LoadedProgram(Device device, codegen::Program program, std::vector<Kernel> kernels);

  /// Queues the layer, whatever context is current. It trusts `args`, and never allocates, locks or waits.
  /// `max_launches` stops it early, to time its first steps alone.
  void run(const device::Args& args, void* workspace, CUstream stream,
           int max_launches = std::numeric_limits<int>::max()) const;

  [[nodiscard]] const codegen::Program& program() const { return program_; }

 private:
  Device device_;
  codegen::Program program_;
  std::vector<Kernel> kernels_;
};

/// Loads each distinct kernel once, for all the programs that have it.
class KernelCache {
 public:
  /// `cubins` starts with one for each of the program's kernels.
  [[nodiscard]] LoadedProgram load(const Device& device, const codegen::Program& program,
                                   std::span<const SharedCubin> cubins);
  [[nodiscard]] std::size_t size() const { return loaded_.size(); }

 private:
  std::map<std::tuple<std::string, int, int>, Kernel> loaded_;
};

/// Their cubins are kept in the cache. A kernel that several programs have is loaded once.
[[nodiscard]] std::vector<LoadedProgram> load_programs(const Device& device, std::span<const codegen::Program> programs,
                                                       Compiler& compiler);

/// For a program that is not a layer's: its kernels, in order.
[[nodiscard]] std::vector<Kernel> load_kernels(const Device& device, const codegen::Program& program,
                                               Compiler& compiler);

}  // namespace moejit::runtime
