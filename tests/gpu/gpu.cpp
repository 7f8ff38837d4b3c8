#include "tests/gpu/gpu.hpp"

namespace moejit::gpu {
namespace {

runtime::Compiler make_compiler(bool portable) {
  runtime::Settings settings = runtime::settings_from_environment();
  settings.cache.writable.clear();
  settings.no_compile = false;
  return {settings, {.sm = device().target.sm, .portable = portable}, runtime::driver().version};
}

}  // namespace

const runtime::Device& device() {
  // Never destroyed, because the driver may have shut down by then.
  static const auto* const opened = new runtime::Device(runtime::open_device());
  return *opened;
}

runtime::Compiler& compiler(bool portable) {
  static runtime::Compiler compilers[] = {make_compiler(false), make_compiler(true)};
  return compilers[portable ? 1 : 0];
}

runtime::LoadedProgram load(const codegen::Program& program, runtime::Device where) {
  where.target = program.target;
  return runtime::load_programs(where, {&program, 1}, compiler(program.target.portable)).front();
}

std::shared_ptr<void> RealGpu::allocate(const char* /*name*/, std::size_t bytes, bool /*writable*/) {
  const auto buffer = std::make_shared<runtime::DeviceBuffer>(bytes);
  return {buffer, buffer->data()};
}

const runtime::LoadedProgram& RealGpu::loaded(const codegen::Program& program) {
  if (!programs_.contains(&program)) programs_.emplace(&program, load(program));
  return programs_.at(&program);
}

void RealGpu::run(const codegen::Program& program, const device::Args& args, void* workspace) {
  loaded(program).run(args, workspace, stream_.get());
  stream_.synchronize();
}

}  // namespace moejit::gpu
