// The exported functions of moejit.h.
#include <cstddef>
#include <cstring>

#include "api/abi.hpp"
#include "api/cache_builder.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "moejit/moejit.hpp"
#include "runtime/bind.hpp"

struct moejit_plan {
  moejit::api::Prepared prepared;
  std::vector<std::string> config_names;  // One for each token range
};

namespace moejit::api {
namespace {

static_assert(static_cast<int>(Fault::invalid_argument) == MOEJIT_INVALID_ARGUMENT &&
              static_cast<int>(Fault::internal) == MOEJIT_INTERNAL_ERROR);
static_assert(static_cast<int>(LogLevel::info) == MOEJIT_LOG_INFO);
static_assert(codegen::names<DType>.size() == MOEJIT_UINT8 + 1);
static_assert(codegen::names<WeightFormat>.size() == MOEJIT_WEIGHTS_FP8_GROUP + 1);
static_assert(codegen::names<Router>.size() == MOEJIT_ROUTER_SPARSEMIXER + 1);
static_assert(codegen::names<Activation>.size() == MOEJIT_ACTIVATION_NONE + 1);
static_assert(codegen::names<Layout>.size() == MOEJIT_LAYOUT_BATCHED + 1);
static_assert(codegen::names<WeightLayout>.size() == MOEJIT_WEIGHT_LAYOUT_WNA16 + 1);

// Where it ended in the first release. This stays as it is when fields are added.
constexpr std::size_t oldest_stats = offsetof(moejit_stats, seconds) + sizeof(double);

void write(const Stats& stats, moejit_stats* to) {
  const std::size_t size = size_of(to, "stats", oldest_stats);
  const moejit_stats result{to->struct_size, stats.compiled, stats.cached, stats.tuned, stats.seconds};
  std::memcpy(to, &result, size);
}

const runtime::Plan& plan_of(const moejit_plan* plan) { return not_null(plan, "plan")->prepared.plan; }

void run_layer(const runtime::Plan& plan, const moejit_args& args, CUstream stream) {
  plan.run(runtime::bind(plan.spec(), plan.max_tokens(), plan.device().ordinal, args), args.workspace, stream);
}

}  // namespace
}  // namespace moejit::api

using namespace moejit;
using namespace moejit::api;

const char* moejit_version() { return MOEJIT_VERSION_TEXT; }

const char* moejit_last_error() { return last_error.c_str(); }

moejit_status moejit_plan_create(const moejit_spec* spec, const moejit_options* options, moejit_plan** plan) {
  return guarded([&] {
    *not_null(plan, "plan") = nullptr;
    const Request request(spec, options);
    codegen::check_buildable(request.spec, request.options.max_tokens);
    const runtime::RelaxedCaptureScope relaxed;
    Prepared prepared = prepare_plan(request.spec, request.options.max_tokens, request.open_device(), request.settings);
    std::vector<std::string> config_names;
    for (const runtime::LoadedProgram& loaded : prepared.plan.programs()) {
      config_names.push_back(codegen::to_string(loaded.program().config));
    }
    *plan = new moejit_plan{std::move(prepared), std::move(config_names)};
  });
}

void moejit_plan_destroy(moejit_plan* plan) { delete plan; }

moejit_status moejit_plan_run(const moejit_plan* plan, const moejit_args* args, CUstream_st* stream) {
  return guarded([&] {
    const runtime::Plan& layer = plan_of(plan);
    // The struct is kilobytes, so only an older header's is copied.
    if (size_of(args, "args", oldest_args) == sizeof *args) return run_layer(layer, *args, stream);
    run_layer(layer, read(args, moejit_default_args(), "args", oldest_args), stream);
  });
}

moejit_status moejit_plan_workspace_bytes(const moejit_plan* plan, int32_t tokens, size_t* bytes) {
  return guarded([&] { *not_null(bytes, "bytes") = plan_of(plan).workspace_bytes(tokens); });
}

moejit_status moejit_plan_config(const moejit_plan* plan, int32_t tokens, const char** config) {
  return guarded([&] {
    const std::size_t range = plan_of(plan).range_of(tokens);
    *not_null(config, "config") = plan->config_names[range].c_str();
  });
}

moejit_status moejit_plan_stats(const moejit_plan* plan, moejit_stats* stats) {
  return guarded([&] { write(not_null(plan, "plan")->prepared.stats, stats); });
}

moejit_status moejit_build_cache(const moejit_spec* spec, const moejit_options* options, const char* arch,
                                 moejit_stats* stats) {
  return guarded([&] {
    const Request request(spec, options);
    const codegen::Target target = codegen::parse_target(not_null(arch, "arch"), request.options.portable != 0);
    CacheBuilder builder(request.settings);
    builder.add_plan(request.spec, request.options.max_tokens, target);
    const api::Stats built = builder.build();
    if (stats != nullptr) write(built, stats);
  });
}
