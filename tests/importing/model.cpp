#include "tests/importing/model.hpp"

#include <gtest/gtest.h>

#include "importing/tensors.hpp"
#include "reference/number.hpp"
#include "reference/weights.hpp"

namespace moejit::importing::test {
namespace {

int shared_share(const Spec& spec, int columns) { return columns * spec.shared_intermediate / spec.intermediate; }

template <class Expected>
void expect_matrix(const Spec& spec, const moejit_args& layer, bool shared, bool down, int expert, Expected expected) {
  const int width = shared ? spec.shared_intermediate : spec.intermediate;
  const codegen::Matrix matrix = down ? codegen::down_matrix(spec, width) : codegen::gate_up_matrix(spec, width);
  const GemmTensors tensors = gemm_tensors(shared, down);
  const Grid<double> rows = reference::dequantized_rows(
      {spec, matrix, static_cast<char*>((layer.*tensors.weights).data) + expert * codegen::weight_bytes(spec, matrix),
       static_cast<float*>((layer.*tensors.scales).data) + expert * codegen::scale_count(spec, matrix)},
      copy);
  for (int row = 0; row < matrix.halves * matrix.columns; ++row) {
    for (int k = 0; k < matrix.depth; ++k) {
      ASSERT_EQ(rows[row][k], expected(row, k)) << (shared ? "shared " : "") << (down ? "down" : "gate_up")
                                                << ", expert " << expert << ", row " << row << ", column " << k;
    }
  }
}

void expect_expert(const Spec& spec, const moejit_args& layer, bool shared, int index, const Expert& expert,
                   int first) {
  const int width = shared ? spec.shared_intermediate : spec.intermediate;
  const std::vector<int> inputs = expert.up.order();
  const std::vector<int> inner = expert.down.order();
  const bool gated = codegen::is_gated(spec);
  expect_matrix(spec, layer, shared, false, index, [&](int row, int k) {
    return (gated && row < width ? expert.gate : expert.up).value(inner[first + row % width], inputs[k]);
  });
  if (!spec.gemm_only) {
    expect_matrix(spec, layer, shared, true, index,
                  [&](int row, int k) { return expert.down.value(row, inner[first + k]); });
  }
  if (spec.act_order) {
    EXPECT_EQ(download<int>(layer.input_order, index * inputs.size(), inputs.size()), inputs);
  }
  if (expert.up.bias.empty()) return;
  const std::size_t count = (gated ? 2 : 1) * width;
  std::vector<std::uint16_t> bias(count);
  for (int row = 0; row < width; ++row) {
    if (gated) bias[spec.interleaved ? 2 * row : row] = expert.gate.bias[inner[first + row]];
    bias[spec.interleaved ? 2 * row + 1 : count - width + row] = expert.up.bias[inner[first + row]];
  }
  EXPECT_EQ(download<std::uint16_t>(layer.gate_up_bias, index * count, count), bias);
}

}  // namespace

Model::Model(const Spec& spec, moejit_checkpoint kind, int full_width, DType block_scale_dtype)
    : spec(spec), kind(kind) {
  std::mt19937 random(spec.hidden + full_width + kind);
  const auto make_expert = [&](int width, bool biased) {
    const auto make = [&](int rows, int columns) {
      return random_projection(spec, kind, rows, columns, block_scale_dtype, random);
    };
    Expert expert{make(codegen::is_gated(spec) ? width : 0, spec.hidden), make(width, spec.hidden),
                  make(spec.hidden, width)};
    expert.gate.groups = expert.up.groups;
    for (Projection* half : {&expert.gate, &expert.up}) {
      while (biased && half->bias.size() < half->codes.size()) {
        half->bias.push_back(reference::to_bits(std::normal_distribution()(random), spec.dtype));
      }
    }
    return expert;
  };
  while (std::ssize(experts) < codegen::local_experts(spec))
    experts.push_back(make_expert(full_width, spec.gate_up_bias));
  if (spec.shared_intermediate > 0) shared.push_back(make_expert(shared_share(spec, full_width), false));
}

Tensor Model::upload(const HostTensor& tensor, bool writable) {
  if (tensor.shape.empty()) return {};
  void* data = memory_.emplace_back(allocate(tensor.bytes.size(), writable)).get();
  copy(data, tensor.bytes.data(), tensor.bytes.size());
  return moejit_contiguous(data, static_cast<int>(tensor.dtype), 0, static_cast<int>(tensor.shape.size()),
                           tensor.shape.data());
}

moejit_projection Model::upload(const std::vector<Projection>& projections, bool stacked) {
  if (projections.front().codes.empty()) return {};
  std::vector<StoredProjection> stored;
  for (const Projection& projection : projections) stored.push_back(projection.stored());
  const auto stack = [&](HostTensor StoredProjection::*member) {
    HostTensor all{(stored.front().*member).dtype, (stored.front().*member).shape};
    if (stacked && !all.shape.empty()) all.shape.insert(all.shape.begin(), std::ssize(stored));
    for (const StoredProjection& one : stored) {
      all.bytes.insert(all.bytes.end(), (one.*member).bytes.begin(), (one.*member).bytes.end());
    }
    return upload(all);
  };
  using Stored = StoredProjection;
  return {stack(&Stored::weights),     stack(&Stored::scales),       stack(&Stored::zeros),
          stack(&Stored::group_index), stack(&Stored::global_scale), stack(&Stored::bias)};
}

void Model::add_sources(std::span<const Expert> given, Giving giving, Source source,
                        std::vector<moejit_source>& sources) {
  source.full_width = static_cast<int>(given.front().up.codes.size());
  const bool stacked = giving != Giving::one_projection_at_a_time && source.shared == 0;
  source.stacked_experts = stacked ? static_cast<int>(given.size()) : 0;
  const auto upload_each = [&](auto projection_of) {
    std::vector<Projection> projections;
    for (const Expert& expert : given) projections.push_back(std::invoke(projection_of, expert));
    return upload(projections, stacked);
  };
  source.down = upload_each(&Expert::down);
  if (giving == Giving::stacked_and_fused) {
    source.gate_up = upload_each([&](const Expert& expert) {
      return codegen::is_gated(spec) ? fuse(expert.gate, expert.up, spec.interleaved && source.shared == 0) : expert.up;
    });
  } else {
    source.gate = upload_each(&Expert::gate);
    source.up = upload_each(&Expert::up);
  }
  if (giving != Giving::one_projection_at_a_time) return sources.push_back(source);

  for (const auto chosen : {&moejit_source::up, &moejit_source::down, &moejit_source::gate}) {
    moejit_source one = source;
    for (const auto other : {&moejit_source::up, &moejit_source::down, &moejit_source::gate}) {
      if (other == chosen) continue;
      one.*other = {};
      if (spec.act_order) (one.*other).group_index = (source.*other).group_index;
    }
    if ((one.*chosen).weights.rank > 0) sources.push_back(one);
  }
}

std::vector<moejit_source> Model::sources(Giving giving, int first_column) {
  std::vector<moejit_source> result;
  Source source;
  source.first_column = first_column;
  const std::size_t run = giving == Giving::one_projection_at_a_time ? 1 : experts.size();
  for (; source.first_expert < std::ssize(experts); source.first_expert += static_cast<int>(run)) {
    add_sources(std::span(experts).subspan(source.first_expert, run), giving, source, result);
  }
  source.shared = 1;
  source.first_expert = 0;
  source.first_column = shared_share(spec, first_column);
  if (!shared.empty()) add_sources(shared, giving, source, result);
  return result;
}

Args Model::empty_layer() {
  Args layer;
  describe_outputs(spec, 0, layer);
  detail::for_each_imported(layer, [&](Tensor& tensor) {
    const std::int64_t bytes = bytes_of(tensor);
    tensor.data = upload({DType::uint8, {bytes}, std::vector<std::uint8_t>(bytes, 0xFF)}, true).data;
  });
  return layer;
}

Args Model::imported(Giving giving, int first_column) {
  const Args layer = empty_layer();
  import_all(spec, kind, sources(giving, first_column), layer);
  return layer;
}

void Model::expect_imported(const moejit_args& layer, int first_column) const {
  for (int index = 0; index < std::ssize(experts); ++index)
    expect_expert(spec, layer, false, index, experts[index], first_column);
  if (!shared.empty()) expect_expert(spec, layer, true, 0, shared.front(), shared_share(spec, first_column));
}

}  // namespace moejit::importing::test
