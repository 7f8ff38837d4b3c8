#include "tests/importing/checkpoint.hpp"

#include <algorithm>
#include <numeric>

#include "reference/number.hpp"

namespace moejit::importing::test {
namespace {

using Words = Grid<std::uint32_t>;

bool is_integer(const Spec& spec) { return spec.weights == WeightFormat::int4 || spec.weights == WeightFormat::int8; }
int bits_of(const Spec& spec) {
  return spec.weights == WeightFormat::int8 || spec.weights == WeightFormat::fp8_block ? 8 : 4;
}

Words transposed(const Words& grid) {
  Words result(grid.front().size());
  for (const auto& row : grid) {
    for (std::size_t column = 0; column < row.size(); ++column) result[column].push_back(row[column]);
  }
  return result;
}

/// Along each row, field i of a word takes element `order[i]` of its run.
Words packed(const Words& grid, int bits, const std::vector<int>& order) {
  Words result;
  for (const auto& row : grid) {
    std::vector<std::uint32_t>& words = result.emplace_back(row.size() / order.size());
    for (std::size_t word = 0; word < words.size(); ++word) {
      for (std::size_t i = 0; i < order.size(); ++i) words[word] |= row[word * order.size() + order[i]] << bits * i;
    }
  }
  return result;
}

HostTensor matrix(DType dtype, int element_bytes, const Words& grid) {
  HostTensor tensor{dtype, {std::ssize(grid), std::ssize(grid.front())}};
  for (const auto& row : grid) {
    for (const std::uint32_t element : row) {
      for (int byte = 0; byte < element_bytes; ++byte) tensor.bytes.push_back(element >> 8 * byte);
    }
  }
  return tensor;
}

HostTensor vector(DType dtype, int element_bytes, const std::vector<std::uint32_t>& elements) {
  HostTensor tensor = matrix(dtype, element_bytes, {elements});
  tensor.shape = {std::ssize(elements)};
  return tensor;
}

void store_integers(const Projection& from, StoredProjection& to) {
  const int bits = bits_of(from.spec);
  std::vector<int> order(32 / bits);
  std::iota(order.begin(), order.end(), 0);
  if (from.kind == MOEJIT_CHECKPOINT_AWQ) order = {0, 2, 4, 6, 1, 3, 5, 7};
  Words zeros = transposed(from.zeros);
  for (auto& row : zeros) {
    for (std::uint32_t& zero : row) zero = (zero - (from.kind == MOEJIT_CHECKPOINT_GPTQ ? 1 : 0)) % (1U << bits);
  }
  zeros = packed(zeros, bits, order);

  if (from.kind == MOEJIT_CHECKPOINT_COMPRESSED_TENSORS) {
    to.weights = matrix(DType::int32, 4, packed(from.codes, bits, order));
    to.scales = matrix(from.spec.scale_dtype, 2, from.scales);
    if (from.spec.zero_points) to.zeros = matrix(DType::int32, 4, transposed(zeros));
    if (from.spec.act_order) to.group_index = vector(DType::int32, 4, from.groups);
    return;
  }
  const bool awq = from.kind == MOEJIT_CHECKPOINT_AWQ;
  to.weights = matrix(DType::int32, 4,
                      awq ? packed(transposed(from.codes), bits, order) : transposed(packed(from.codes, bits, order)));
  to.scales = matrix(from.spec.scale_dtype, 2, transposed(from.scales));
  to.zeros = matrix(DType::int32, 4, zeros);
  if (!awq) to.group_index = vector(DType::int32, 4, from.groups);
}

/// One of 64 different scales, as bits.
std::uint32_t nth_scale(const Spec& spec, DType block_scale_dtype, int index) {
  const double value = (64 + index) / 4096.0;
  if (is_integer(spec)) return reference::to_bits(value, spec.scale_dtype);
  if (spec.weights == WeightFormat::nvfp4) return 20 + index;
  if (spec.weights == WeightFormat::mxfp4 || block_scale_dtype == DType::uint8) return index == 0 ? 0 : 90 + index;
  return block_scale_dtype == DType::bf16 ? reference::to_bits(value, DType::bf16)
                                          : std::bit_cast<std::uint32_t>(static_cast<float>(value / 3));
}

}  // namespace

double Projection::value(int n, int k) const {
  const std::uint32_t code = codes[n][k];
  const std::uint32_t group = groups[k];
  if (spec.weights == WeightFormat::fp8_block) {
    const std::uint32_t scale = scales[n / 128][group];
    return reference::from_e4m3(code) * (block_scale_dtype == DType::uint8  ? std::exp2(scale - 127.0)
                                         : block_scale_dtype == DType::bf16 ? reference::to_double(scale, DType::bf16)
                                                                            : std::bit_cast<float>(scale));
  }
  const std::uint32_t scale = scales[n][group];
  if (is_integer(spec)) return (1.0 * code - zeros[n][group]) * reference::to_double(scale, spec.scale_dtype);
  constexpr double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const double number = (code >= 8 ? -1 : 1) * magnitudes[code % 8];
  if (spec.weights == WeightFormat::mxfp4) return number * std::exp2(scale - 127.0);
  const float global = kind == MOEJIT_CHECKPOINT_MODELOPT ? global_scales.front() : 1 / global_scales.front();
  return number * reference::from_e4m3(scale) * global;
}

std::vector<int> Projection::order() const {
  std::vector<int> columns(groups.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {}, [&](int column) { return groups[column]; });
  return columns;
}

StoredProjection Projection::stored() const {
  StoredProjection to;
  if (!bias.empty()) to.bias = vector(spec.dtype, 2, bias);
  if (is_integer(spec)) {
    store_integers(*this, to);
  } else if (spec.weights == WeightFormat::fp8_block) {
    to.weights = matrix(DType::e4m3, 1, codes);
    to.scales = matrix(block_scale_dtype,
                       block_scale_dtype == DType::uint8  ? 1
                       : block_scale_dtype == DType::bf16 ? 2
                                                          : 4,
                       scales);
  } else {
    to.weights =
        matrix(kind == MOEJIT_CHECKPOINT_DEEPSEEK_MXFP4 ? DType::int8 : DType::uint8, 1, packed(codes, 4, {0, 1}));
    to.scales = matrix(spec.weights == WeightFormat::nvfp4 ? DType::e4m3 : DType::uint8, 1, scales);
    if (kind == MOEJIT_CHECKPOINT_GPT_OSS) to.weights.shape = {to.weights.shape[0], to.weights.shape[1] / 16, 16};
  }
  if (spec.weights == WeightFormat::nvfp4) {
    std::vector<std::uint32_t> bits;
    for (const float scale : global_scales) bits.push_back(std::bit_cast<std::uint32_t>(scale));
    to.global_scale = vector(DType::fp32, 4, bits);
  }
  return to;
}

Projection random_projection(const Spec& spec, moejit_checkpoint kind, int rows, int columns, DType block_scale_dtype,
                             std::mt19937& random) {
  const bool fp8 = spec.weights == WeightFormat::fp8_block;
  const int given_size = spec.group_size == 0 ? columns : spec.group_size;
  const int size = is_integer(spec) ? given_size : fp8 ? 128 : spec.weights == WeightFormat::mxfp4 ? 32 : 16;
  const std::uint32_t levels = 1U << bits_of(spec);
  Projection result{.spec = spec, .kind = kind, .block_scale_dtype = block_scale_dtype};
  for (int k = 0; k < columns; ++k) result.groups.push_back(k / size);
  if (spec.act_order) std::ranges::shuffle(result.groups, random);
  result.global_scales = {std::uniform_real_distribution(0.3F, 3.0F)(random)};

  result.codes.assign(rows, std::vector<std::uint32_t>(columns));
  for (auto& row : result.codes) {
    for (std::uint32_t& code : row) {
      code = random() % levels;
      if (fp8 && code % 128 == 127) --code;
    }
  }
  // GPTQ's first version cannot store the zero point 0.
  const std::uint32_t least_zero = kind == MOEJIT_CHECKPOINT_GPTQ ? 1 : 0;
  std::uint32_t scale = 0;
  std::uint32_t zero = 0;
  for (int n = 0; n < rows; n += fp8 ? 128 : 1) {
    result.scales.emplace_back();
    result.zeros.emplace_back();
    for (int k = 0; k < columns; k += size) {
      scale = (scale + 1 + random() % 63) % 64;
      zero = (zero + 1 + random() % (levels - least_zero - 1)) % (levels - least_zero);
      result.scales.back().push_back(nth_scale(spec, block_scale_dtype, static_cast<int>(scale)));
      result.zeros.back().push_back(spec.zero_points ? least_zero + zero : levels / 2);
    }
  }
  return result;
}

Projection fuse(const Projection& gate, const Projection& up, bool interleaved) {
  Projection fused = gate;
  const auto join = [&](auto member) {
    auto& rows = fused.*member;
    for (std::size_t n = 0; n < (up.*member).size(); ++n) {
      rows.insert(interleaved ? rows.begin() + 2 * n + 1 : rows.end(), (up.*member)[n]);
    }
  };
  join(&Projection::codes);
  join(&Projection::scales);
  join(&Projection::zeros);
  join(&Projection::bias);
  if (up.global_scales != gate.global_scales) join(&Projection::global_scales);
  return fused;
}

}  // namespace moejit::importing::test
