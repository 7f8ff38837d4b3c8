// Times the import of one rank's DeepSeek-V3 layer under 8-way tensor parallelism, for each kind of checkpoint.
#include <fmt/format.h>

#include <chrono>
#include <deque>
#include <random>

#include "codegen/spec.hpp"
#include "importing/tensors.hpp"
#include "moejit/import.hpp"
#include "runtime/device.hpp"
#include "runtime/resources.hpp"

namespace {

using namespace moejit;
using enum WeightFormat;

constexpr int full_width = 2048;

struct Row {
  moejit_checkpoint kind;
  WeightFormat weights;
  bool zero_points = false;
  bool act_order = false;
};

constexpr Row rows[] = {{MOEJIT_CHECKPOINT_GPTQ, int4},
                        {MOEJIT_CHECKPOINT_GPTQ, int4, false, true},
                        {MOEJIT_CHECKPOINT_GPTQ_V2, int8, true, true},
                        {MOEJIT_CHECKPOINT_AWQ, int4, true},
                        {MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, int4},
                        {MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, int8, true, true},
                        {MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, nvfp4},
                        {MOEJIT_CHECKPOINT_GPT_OSS, mxfp4},
                        {MOEJIT_CHECKPOINT_DEEPSEEK_MXFP4, mxfp4},
                        {MOEJIT_CHECKPOINT_MODELOPT, nvfp4},
                        {MOEJIT_CHECKPOINT_FP8_BLOCK, fp8_block}};

/// The unsharded tensors of all experts. Only g_idx affects the time, so the rest is one repeated byte.
class Tensors {
 public:
  Tensors(const Spec& spec, moejit_checkpoint kind, const runtime::Stream& stream)
      : spec_(spec), kind_(kind), stream_(stream) {}

  void* allocate(std::size_t bytes) { return buffers_.emplace_back(bytes).data(); }

  moejit_projection projection(int n, int k) {
    const importing::Forms forms = importing::forms_of(spec_, static_cast<device::Checkpoint>(kind_), n, k);
    moejit_projection result{};
    result.weights = stacked(forms.weights);
    result.scales = stacked(forms.scales);
    if (spec_.zero_points || kind_ == MOEJIT_CHECKPOINT_GPTQ) result.zeros = stacked(forms.zeros);
    if (spec_.weights == nvfp4) result.global_scale = stacked({{1}, {DType::fp32}});
    if (spec_.act_order || kind_ == MOEJIT_CHECKPOINT_GPTQ) {
      std::vector<int> groups;
      std::mt19937 random(k);
      for (int expert = 0; expert < spec_.experts; ++expert) {
        for (int column = 0; column < k; ++column) groups.push_back(column / spec_.group_size);
        if (spec_.act_order) std::shuffle(groups.end() - k, groups.end(), random);
      }
      result.group_index = stacked({{k}, {DType::int32}});
      stream_.copy(result.group_index.data, groups.data(), groups.size() * sizeof(int));
    }
    return result;
  }

 private:
  Tensor stacked(importing::Form form) {
    form.shape.insert(form.shape.begin(), spec_.experts);
    Tensor tensor = moejit_contiguous(nullptr, static_cast<int>(form.dtypes.front()), 0,
                                      static_cast<int>(form.shape.size()), form.shape.data());
    tensor.data = allocate(moejit_tensor_bytes(&tensor));
    stream_.fill(tensor.data, 0x77, moejit_tensor_bytes(&tensor));  // GPTQ's symmetric zeros
    return tensor;
  }

  Spec spec_;
  moejit_checkpoint kind_;
  const runtime::Stream& stream_;
  std::deque<runtime::DeviceBuffer> buffers_;
};

moejit_source one_expert(moejit_source source, int expert) {
  for (moejit_projection* given : {&source.gate, &source.up, &source.down}) {
    for (Tensor* tensor : {&given->weights, &given->scales, &given->zeros, &given->group_index, &given->global_scale}) {
      if (tensor->rank == 0) continue;
      *tensor = moejit_contiguous(tensor->data, tensor->dtype, 0, tensor->rank - 1, tensor->shape + 1);
      tensor->data = static_cast<char*>(tensor->data) + expert * moejit_tensor_bytes(tensor);
    }
  }
  source.first_expert = expert;
  source.stacked_experts = 0;
  return source;
}

void measure(const Row& row, const runtime::Stream& stream) {
  const Spec spec{.experts = 256,
                  .top_k = 8,
                  .hidden = 7168,
                  .intermediate = full_width / 8,
                  .weights = row.weights,
                  .interleaved = row.kind == MOEJIT_CHECKPOINT_GPT_OSS,
                  .zero_points = row.zero_points,
                  .act_order = row.act_order};
  const Importer importer(spec, row.kind);
  Tensors tensors(spec, row.kind, stream);
  const Args layer = importer.make_layer([&](std::size_t bytes) { return tensors.allocate(bytes); });
  Source source;
  source.stacked_experts = spec.experts;
  source.full_width = full_width;
  source.first_column = 3 * spec.intermediate;
  source.gate = tensors.projection(full_width, spec.hidden);
  source.up = tensors.projection(full_width, spec.hidden);
  source.down = tensors.projection(spec.hidden, full_width);
  stream.synchronize();

  const auto milliseconds = [&](const auto& queue) {
    const auto start = std::chrono::steady_clock::now();
    queue();
    importer.finish(stream.get());
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  };
  const auto free_before = static_cast<std::int64_t>(runtime::free_device_bytes());
  const double at_once = milliseconds([&] { importer.run(source, layer, stream.get()); });
  const double one_by_one = milliseconds([&] {
    for (int expert = 0; expert < spec.experts; ++expert) importer.run(one_expert(source, expert), layer, stream.get());
  });
  fmt::print("{},{},{:d},{:.2f},{:.2f},{}\n", codegen::name_of(static_cast<device::Checkpoint>(row.kind)),
             codegen::name_of(row.weights), row.act_order, at_once, one_by_one,
             free_before - static_cast<std::int64_t>(runtime::free_device_bytes()));
}

}  // namespace

int main() try {
  const runtime::Device device = runtime::open_device(0);
  const runtime::ContextScope scope(device);
  const runtime::Stream stream;
  fmt::print("# {}: wall time of the first import, up to the end of moejit_importer_finish\n", device.name);
  fmt::print("checkpoint,weights,act_order,stacked_ms,expert_by_expert_ms,extra_bytes\n");
  for (const Row& row : rows) measure(row, stream);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
