// The library's own ops: the layer, the activation and weight import.
#include "codegen/names.hpp"
#include "moejit/import.hpp"
#include "python/binding/kept.hpp"
#include "python/binding/signature.hpp"

namespace moejit::binding {
namespace {

using Tensors = std::vector<TorchTensor>;

TorchTensor layer(const TorchTensor& input, const Tensors& tensors, const std::string& text) {
  const Signature& signature = parse_signature(text);
  Args args = signature.bind(tensors);
  return run_into_new(signature.spec, args, input, input.scalar_type());
}

/// The usual call of `layer` without its list, which costs the host more to box than three tensors do.
TorchTensor plain_layer(const TorchTensor& input, const TorchTensor& gate_up, const TorchTensor& down,
                        const TorchTensor& logits, const std::string& text) {
  const Signature& signature = parse_signature(text);
  Args args = signature.bind(std::array{gate_up, down});
  args.logits = describe(logits);
  return run_into_new(signature.spec, args, input, input.scalar_type());
}

void layer_out(const TorchTensor& input, const Tensors& tensors, const Tensors& outputs, const std::string& text) {
  const Signature& signature = parse_signature(text);
  Args args = signature.bind(tensors, outputs);
  args.input = describe(input);
  run_layer(signature.spec, args);
}

void activation(const TorchTensor& input, const TorchTensor& output, const std::string& text) {
  Spec spec = parse_signature(text).spec;
  ActivationArgs args;
  args.input = describe(input);
  args.output = describe(output);
  spec.intermediate = axis_size("output", args.output, 2, 1);
  spec.dtype = dtype_of(args.input);
  run_op(OpKind::activation, spec, args, args.input.device);
}

/// An importer fails for good once it has met a bad value, so one that has failed is replaced.
struct KeptImporter {
  std::mutex mutex;
  std::optional<Importer> importer;
};

void with_importer(Spec spec, std::int64_t checkpoint, int device, auto use) {
  static Kept<SpecKey, std::unique_ptr<KeptImporter>> importers;
  spec.top_k = std::max(spec.top_k, 1);
  KeptImporter& kept = *importers.get({spec, device, narrow(checkpoint)}, std::make_unique<KeptImporter>);
  const std::scoped_lock lock(kept.mutex);
  if (!kept.importer) kept.importer.emplace(spec, static_cast<moejit_checkpoint>(checkpoint), options_for(device));
  try {
    use(*kept.importer);
  } catch (const Error&) {
    kept.importer.reset();
    throw;
  }
}

/// The dtype's number and then the shape of the tensor that the signature names, or nothing if it is not imported.
std::vector<std::int64_t> imported_tensor(const std::string& text, std::int64_t checkpoint, std::int64_t device) {
  const Signature& signature = parse_signature(text);
  require(signature.tensors.size() == 1, "the signature names {} tensors; name one", signature.tensors.size());
  std::vector<std::int64_t> result;
  with_importer(signature.spec, checkpoint, narrow(device), [&](const Importer& importer) {
    const Tensor tensor = importer.make_layer([](std::size_t) { return nullptr; }).*signature.tensors.front();
    if (is_given(tensor)) result.push_back(tensor.dtype);
    std::ranges::copy(shape_of(tensor), std::back_inserter(result));
  });
  return result;
}

void import_weights(const std::vector<MaybeTensor>& sources, const Tensors& layer_tensors, const std::string& text,
                    std::int64_t checkpoint, bool shared, std::int64_t first_expert, std::int64_t stacked_experts,
                    std::int64_t full_width, std::int64_t first_column) {
  constexpr std::size_t source_tensors = 24;
  require(sources.size() == source_tensors, "there are {} sources; give six each for gate, up, gate_up and down",
          sources.size());
  Source source;
  source.shared = shared;
  source.first_expert = narrow(first_expert);
  source.stacked_experts = narrow(stacked_experts);
  source.full_width = narrow(full_width);
  source.first_column = narrow(first_column);
  auto next = sources.begin();
  for (moejit_projection* part : {&source.gate, &source.up, &source.gate_up, &source.down}) {
    for (Tensor* tensor :
         {&part->weights, &part->scales, &part->zeros, &part->group_index, &part->global_scale, &part->bias}) {
      *tensor = describe(*next++);
    }
  }
  const Signature& signature = parse_signature(text);
  const Args args = signature.bind({}, layer_tensors);
  const int device = args.gate_up.device;
  with_importer(signature.spec, checkpoint, device, [&](const Importer& importer) {
    importer.run(source, args, current_stream(device));
    importer.finish(current_stream(device));
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def("layer(Tensor input, Tensor[] tensors, str signature) -> Tensor");
  library.def("plain_layer(Tensor input, Tensor gate_up, Tensor down, Tensor logits, str signature) -> Tensor");
  library.def("layer_out(Tensor input, Tensor[] tensors, Tensor(a!)[] outputs, str signature) -> ()");
  library.def("activation(Tensor input, Tensor(a!) output, str signature='') -> ()");
  library.def("imported_tensor(str signature, int checkpoint, int device) -> int[]");
  library.def(
      "import_weights(Tensor?[] sources, Tensor(a!)[] layer, str signature, int checkpoint, bool shared, "
      "int first_expert, int stacked_experts, int full_width, int first_column) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("layer", TORCH_BOX(&layer));
  library.impl("plain_layer", TORCH_BOX(&plain_layer));
  library.impl("layer_out", TORCH_BOX(&layer_out));
  library.impl("activation", TORCH_BOX(&activation));
  library.impl("imported_tensor", TORCH_BOX(&imported_tensor));
  library.impl("import_weights", TORCH_BOX(&import_weights));
}

}  // namespace moejit::binding
