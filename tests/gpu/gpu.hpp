// The GPU as a machine for the table of cases.
#pragma once

#include <map>

#include "runtime/program.hpp"
#include "runtime/resources.hpp"
#include "tests/cases/table.hpp"

namespace moejit::gpu {

[[nodiscard]] const runtime::Device& device();
/// It keeps its cubins in memory only.
[[nodiscard]] runtime::Compiler& compiler(bool portable = false);
[[nodiscard]] runtime::LoadedProgram load(const codegen::Program& program, runtime::Device where = device());

/// Made and used while the device's context is current.
class RealGpu : public cases::Machine {
 public:
  std::shared_ptr<void> allocate(const char* name, std::size_t bytes, bool writable) override;
  void copy(void* to, const void* from, std::size_t bytes) override { stream_.copy(to, from, bytes); }
  void fill(void* to, unsigned char byte, std::size_t bytes) override { stream_.fill(to, byte, bytes); }
  void run(const codegen::Program& program, const device::Args& args, void* workspace) override;

 protected:
  const runtime::LoadedProgram& loaded(const codegen::Program& program);
  [[nodiscard]] const runtime::Stream& stream() const { return stream_; }

 private:
  runtime::Stream stream_;
  std::map<const codegen::Program*, runtime::LoadedProgram> programs_;
};

void add_large_cases(cases::Table& table);
void add_crowding_cases(cases::Table& table);

}  // namespace moejit::gpu
