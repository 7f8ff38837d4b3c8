// The exported functions of ops.h.
#include "api/abi.hpp"
#include "ops/op.hpp"

struct moejit_op : moejit::ops::Op {
  using Op::Op;
};

namespace moejit::api {
namespace {

static_assert(codegen::names<ops::Kind>.size() == MOEJIT_OP_SUM + 1);

/// `oldest` is where the struct ended in its first release.
template <class Args>
moejit_status run_op(const moejit_op* op, const Args* args, Args defaults, std::string_view name, std::size_t oldest,
                     CUstream stream) {
  return guarded([&] { not_null(op, "op")->run(read(args, defaults, name, oldest), stream); });
}

}  // namespace
}  // namespace moejit::api

using namespace moejit;
using namespace moejit::api;

moejit_status moejit_op_create(int32_t kind, const moejit_spec* spec, const moejit_options* options, moejit_op** op) {
  return guarded([&] {
    *not_null(op, "op") = nullptr;
    const Request request(spec, options);
    const ops::Setup setup = ops::setup_for(static_cast<ops::Kind>(kind), request.spec);
    const runtime::RelaxedCaptureScope relaxed;
    const runtime::Device device = request.open_device();
    runtime::Compiler compiler(request.settings, device.target, runtime::driver().version,
                               fmt::format("--op {} {}", codegen::name_of(setup.kind), runtime::flags_of(setup.spec)));
    *op = new moejit_op(device, compiler, setup);
  });
}

void moejit_op_destroy(moejit_op* op) { delete op; }

moejit_status moejit_op_workspace_bytes(const moejit_op* op, int64_t slots, size_t* bytes) {
  return guarded([&] { *not_null(bytes, "bytes") = ops::workspace_bytes(not_null(op, "op")->setup(), slots); });
}

#define MOEJIT_RUN_FUNCTION(name, last_field)                                                                     \
  moejit_status moejit_##name##_run(const moejit_op* op, const moejit_##name##_args* args, CUstream_st* stream) { \
    return run_op(op, args, moejit_default_##name##_args(), #name "_args",                                        \
                  offsetof(moejit_##name##_args, last_field) + sizeof args->last_field, stream);                  \
  }

MOEJIT_RUN_FUNCTION(top_k, choice_major)
MOEJIT_RUN_FUNCTION(align, workspace_bytes)
MOEJIT_RUN_FUNCTION(token_index, workspace_bytes)
MOEJIT_RUN_FUNCTION(expand, output)
MOEJIT_RUN_FUNCTION(activation, output)
MOEJIT_RUN_FUNCTION(sum, scale)
