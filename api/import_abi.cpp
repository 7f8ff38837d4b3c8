// The exported functions of import.h.
#include "api/abi.hpp"
#include "importing/importer.hpp"

struct moejit_importer : moejit::importing::Importer {
  using Importer::Importer;
};

namespace moejit::api {
namespace {

static_assert(codegen::names<device::Checkpoint>.size() == MOEJIT_CHECKPOINT_FP8_BLOCK + 1);

constexpr std::size_t oldest_source = offsetof(moejit_source, down) + sizeof(moejit_projection);

}  // namespace
}  // namespace moejit::api

using namespace moejit;
using namespace moejit::api;

moejit_status moejit_importer_create(const moejit_spec* spec, int32_t checkpoint, const moejit_options* options,
                                     moejit_importer** importer) {
  return guarded([&] {
    *not_null(importer, "importer") = nullptr;
    const Request request(spec, options);
    const auto kind = static_cast<device::Checkpoint>(checkpoint);
    codegen::check_buildable(request.spec, 1);
    importing::check_importable(request.spec, kind);
    const runtime::RelaxedCaptureScope relaxed;
    const runtime::Device device = request.open_device();
    runtime::Compiler compiler(request.settings, device.target, runtime::driver().version,
                               runtime::flags_of(request.spec) + " --max-tokens 1");
    *importer = new moejit_importer(device, compiler, request.spec, kind);
  });
}

void moejit_importer_destroy(moejit_importer* importer) { delete importer; }

moejit_status moejit_importer_describe(const moejit_importer* importer, moejit_args* layer) {
  return guarded([&] {
    moejit_args described = read(layer, moejit_default_args(), "args", oldest_args);
    not_null(importer, "importer")->describe(described);
    std::memcpy(layer, &described, layer->struct_size);
  });
}

moejit_status moejit_importer_run(const moejit_importer* importer, const moejit_source* source,
                                  const moejit_args* layer, CUstream_st* stream) {
  return guarded([&] {
    not_null(importer, "importer")
        ->run(read(source, moejit_default_source(), "source", oldest_source),
              read(layer, moejit_default_args(), "args", oldest_args), stream);
  });
}

moejit_status moejit_importer_finish(const moejit_importer* importer, CUstream_st* stream) {
  return guarded([&] { not_null(importer, "importer")->finish(stream); });
}

size_t moejit_tensor_bytes(const moejit_tensor* tensor) { return tensor == nullptr ? 0 : importing::bytes_of(*tensor); }
