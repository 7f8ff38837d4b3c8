// The exported functions. Each copies the caller's structs, checks them, and turns any exception into a status.
#include <cstddef>
#include <cstring>
#include <new>

#include "api/prepare.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "moejit/moejit.hpp"
#include "runtime/bind.hpp"
#include "tuning/choose.hpp"

struct moejit_plan {
  moejit::api::Prepared prepared;
  std::vector<std::string> config_names;  // One for each token range
};

namespace moejit::api {
namespace {

static_assert(static_cast<int>(Fault::invalid_argument) == MOEJIT_INVALID_ARGUMENT &&
              static_cast<int>(Fault::internal) == MOEJIT_INTERNAL_ERROR);
static_assert(static_cast<int>(LogLevel::info) == MOEJIT_LOG_INFO);
static_assert(codegen::names<DType>.size() == MOEJIT_INT64 + 1);
static_assert(codegen::names<WeightFormat>.size() == MOEJIT_WEIGHTS_NVFP4 + 1);
static_assert(codegen::names<Router>.size() == MOEJIT_ROUTER_SPARSEMIXER + 1);
static_assert(codegen::names<Activation>.size() == MOEJIT_ACTIVATION_SILU + 1);
static_assert(codegen::names<Layout>.size() == MOEJIT_LAYOUT_BATCHED + 1);

// Where each struct ended in the first release. These stay as they are when fields are added.
constexpr std::size_t oldest_spec = offsetof(moejit_spec, batch_invariant) + sizeof(std::int32_t);
constexpr std::size_t oldest_options = offsetof(moejit_options, log_user) + sizeof(void*);
constexpr std::size_t oldest_args = offsetof(moejit_args, chosen_weights) + sizeof(moejit_tensor);
constexpr std::size_t oldest_stats = offsetof(moejit_stats, seconds) + sizeof(double);

thread_local std::string last_error;

moejit_status fail(moejit_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // Fits without allocating
  }
  return status;
}

template <class Body>
moejit_status guarded(Body body) noexcept {
  try {
    body();
    return MOEJIT_OK;
  } catch (const Failure& failure) {
    return fail(static_cast<moejit_status>(failure.fault()), failure.what());
  } catch (const std::exception& error) {
    return fail(MOEJIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(MOEJIT_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

template <class T>
T* not_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Failure(Fault::invalid_argument, "{} is a null pointer", name);
  return pointer;
}

template <class Struct>
std::size_t size_of(const Struct* given, std::string_view name, std::size_t oldest) {
  const std::size_t size = not_null(given, name)->struct_size;
  if (size >= oldest && size <= sizeof(Struct)) return size;
  throw Failure(Fault::invalid_argument,
                "{0}.struct_size is {1}, and moejit {2} takes {3} to {4}; start from moejit_default_{0}(), and use a "
                "library no older than the header",
                name, size, moejit_version(), oldest, sizeof(Struct));
}

/// Fields that the caller's header did not have keep their defaults.
template <class Struct>
Struct read(const Struct* given, Struct defaults, std::string_view name, std::size_t oldest) {
  const std::size_t size = size_of(given, name, oldest);
  std::memcpy(&defaults, given, size);
  return defaults;
}

void write(const Stats& stats, moejit_stats* to) {
  const std::size_t size = size_of(to, "stats", oldest_stats);
  const moejit_stats result{to->struct_size, stats.compiled, stats.cached, stats.tuned, stats.seconds};
  std::memcpy(to, &result, size);
}

bool flag(std::string_view name, int value, bool from_environment) {
  if (value == MOEJIT_FROM_ENVIRONMENT) return from_environment;
  if (value == 0 || value == 1) return value == 1;
  throw Failure(Fault::invalid_argument, "{} is {}; use 0, 1 or MOEJIT_FROM_ENVIRONMENT", name, value);
}

runtime::Settings settings_of(const moejit_options& options) {
  runtime::Settings settings = runtime::settings_from_environment();
  settings.tune = flag("tune", options.tune, settings.tune);
  settings.no_compile = flag("no_compile", options.no_compile, settings.no_compile);
  if (!(options.tune_seconds >= 0 && options.tune_seconds <= tuning::max_budget_seconds)) {
    throw Failure(Fault::invalid_argument, "tune_seconds is {}; it must be from 0 to {}", options.tune_seconds,
                  tuning::max_budget_seconds);
  }
  if (options.tune_seconds > 0) settings.tune_seconds = options.tune_seconds;
  if (options.cache_dir != nullptr) settings.set_cache_dir(options.cache_dir);
  if (options.cache_path != nullptr) settings.set_cache_path(options.cache_path);
  if (options.nvrtc != nullptr) settings.nvrtc = options.nvrtc;
  if (options.log != nullptr) {
    settings.log = [log = options.log, user = options.log_user](LogLevel level, std::string_view message) {
      log(user, static_cast<moejit_log_level>(level), std::string(message).c_str());
    };
  }
  return settings;
}

/// Checked before the driver is opened, so that a bad spec gets the same error with and without a GPU.
struct Request {
  Request(const moejit_spec* c_spec, const moejit_options* c_options)
      : spec(detail::convert_spec(Spec{}, read(c_spec, moejit_default_spec(), "spec", oldest_spec))),
        options(c_options == nullptr ? moejit_default_options()
                                     : read(c_options, moejit_default_options(), "options", oldest_options)),
        settings(settings_of(options)) {
    codegen::check_buildable(spec, options.max_tokens);
  }

  Spec spec;
  moejit_options options;
  runtime::Settings settings;
};

const runtime::Plan& plan_of(const moejit_plan* plan) { return not_null(plan, "plan")->prepared.plan; }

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
    const runtime::RelaxedCaptureScope relaxed;
    const runtime::Device device = runtime::open_device(request.options.device, request.options.portable != 0);
    Prepared prepared = prepare_plan(request.spec, request.options.max_tokens, device, request.settings);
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
    const moejit_args given = read(args, moejit_default_args(), "args", oldest_args);
    layer.run(runtime::bind(layer.spec(), layer.max_tokens(), layer.device().ordinal, given), given.workspace, stream);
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
    const api::Stats built = api::build_cache(request.spec, request.options.max_tokens, target, request.settings);
    if (stats != nullptr) write(built, stats);
  });
}
