#include "tests/cases/foreign_weights.hpp"

#include <cmath>

#include "codegen/spec.hpp"
#include "reference/number.hpp"
#include "tests/cases/weights.hpp"

namespace moejit::cases {

ForeignWeights::ForeignWeights(const Spec& spec, const Form& form)
    : spec_(spec), form_(form), code_bits_(codegen::packing_of(spec).code_bits()), groups_(1) {
  if (const int depth = codegen::packing_of(spec).group_depth(); depth > 0) groups_ = spec.hidden / depth;
  // A shard's scales cover more than its own K, so their number varies from call to call.
  if (spec.indexed_groups) groups_ = std::array{7, 1, 2, 100}[form.seed % 4];
}

std::uint64_t ForeignWeights::bits(Term term, int expert, int n, int k) const {
  return bits_at({Gemm::gate_up, expert, static_cast<int>(term), n, k}, form_.seed);
}

int ForeignWeights::field(Term term, int expert, int n, int k) const {
  if (term == Term::zero && !spec_.zero_points) return 1 << (code_bits_ - 1);
  const auto code = static_cast<int>(bits(term, expert, n, k) % (1U << code_bits_));
  const bool is_nan = spec_.weights == WeightFormat::fp8_group && code % 128 == 127;
  return is_nan ? code - 1 : code;
}

double ForeignWeights::scale(int expert, int n, int group) const {
  const double usual = form_.gain / form_.input_size() / std::sqrt(spec_.hidden) / (0.3 * (1 << code_bits_));
  const double spread = 0.5 + static_cast<double>(bits(Term::scale, expert, n, group) % 1024) / 1024;
  const int precision = spec_.weights == WeightFormat::mxfp4 ? 1 : spec_.weights == WeightFormat::nvfp4 ? 4 : 8;
  return with_significant_bits(usual * spread, precision);
}

/// Ascending runs of uneven length, with one value past each end.
int ForeignWeights::listed_group(int expert, int k) const {
  if (k == 21 + expert) return expert % 2 == 0 ? -3 : groups_;
  return static_cast<int>(groups_ * std::pow(static_cast<double>(k) / spec_.hidden, 0.7 + 0.1 * expert));
}

double ForeignWeights::weight(int expert, int n, int k) const {
  int group = spec_.indexed_groups ? listed_group(expert, k) : k * groups_ / spec_.hidden;
  if (group < 0 || group >= groups_) group = 0;
  const int code = field(Term::code, expert, n, k);
  const double small_float = code_bits_ == 8 ? reference::from_e4m3(code) : reference::from_e2m1(code);
  const bool is_integer = codegen::packing_of(spec_).is_integer();
  return (is_integer ? code - field(Term::zero, expert, n, group) : small_float) * scale(expert, n, group);
}

double ForeignWeights::bias(int expert, int n) const {
  return spec_.gate_up_bias ? static_cast<double>(bits(Term::bias, expert, n, 0) % 128) / 64 - 1 : 0;
}

/// Marlin puts side by side the columns that one lane needs: every eighth of 64 to scale its weights, or four pairs
/// of 32 to scale its results.
std::vector<int> ForeignWeights::stored_columns(bool grouped) const {
  std::vector<int> columns;
  const int side = spec_.weight_layout == WeightLayout::wna16 ? 8 : grouped ? 64 : 32;
  const int run = side == 64 ? 1 : side == 32 ? 2 : 8;
  for (int first = 0; first < spec_.intermediate; first += side) {
    for (int start = 0; start < 8; start += run) {
      for (int n = first + start; n < first + side; n += 8) {
        for (int i = 0; i < run; ++i) columns.push_back(n + i);
      }
    }
  }
  return columns;
}

void ForeignWeights::append_marlin(int expert, std::vector<int>& codes, std::vector<int>& zeros) const {
  // In each word the even fields come first, and then the odd ones.
  const auto append_words = [&](std::vector<int>& to, const std::vector<int>& fields) {
    const std::size_t word = 32 / code_bits_;
    for (std::size_t first = 0; first < fields.size(); first += word) {
      for (const std::size_t parity : {0, 1}) {
        for (std::size_t i = parity; i < word; i += 2) to.push_back(fields[first + i]);
      }
    }
  };
  std::vector<int> fields;
  for (int k = 0; k < spec_.hidden; k += 16) {
    for (int tile = 0; tile < spec_.intermediate; tile += 64) {
      for (int lane = 0; lane < 32; ++lane) {
        // The lane's share of eight MMA operands of 16 x 8.
        for (int n = tile + lane / 4; n < tile + 64; n += 8) {
          for (const int row : {0, 1, 8, 9}) fields.push_back(field(Term::code, expert, n, k + lane % 4 * 2 + row));
        }
      }
    }
  }
  append_words(codes, fields);
  fields.clear();
  for (int group = 0; group < groups_; ++group) {
    for (const int n : stored_columns(true)) fields.push_back(field(Term::zero, expert, n, group));
  }
  append_words(zeros, fields);
}

void ForeignWeights::append_wna16(int expert, std::vector<int>& codes, std::vector<int>& zeros) const {
  for (int n = 0; n < spec_.intermediate; ++n) {
    for (int k = 0; k < spec_.hidden; ++k) codes.push_back(field(Term::code, expert, n, k));
  }
  const int per_byte = 8 / code_bits_;
  for (int first = 0; first < spec_.intermediate; first += per_byte) {
    for (int group = 0; group < groups_; ++group) {
      for (int n = first; n < first + per_byte; ++n) zeros.push_back(field(Term::zero, expert, n, group));
    }
  }
}

Tensor ForeignWeights::packed(const std::vector<int>& fields) const {
  Tensor tensor(DType::uint8, 1, static_cast<int>(fields.size()) * code_bits_ / 8);
  for (std::size_t i = 0; i < tensor.bytes.size(); ++i) {
    tensor.bytes[i] = code_bits_ == 8 ? fields[i] : fields[2 * i] + 16 * fields[2 * i + 1];
  }
  return tensor;
}

void ForeignWeights::store_scales(Call& call) const {
  const int experts = codegen::local_experts(spec_);
  const int width = spec_.intermediate;
  const bool bf16 = spec_.dtype == DType::bf16;
  std::vector<int> columns = stored_columns(groups_ > 1);
  const auto in_order = [&](int expert, int i) {
    if (spec_.weight_layout == WeightLayout::wna16) return scale(expert, i / groups_, i % groups_);
    return scale(expert, columns[i % width], i / width);
  };
  if (codegen::packing_of(spec_).scale_bytes() == 2) {
    const double folded = spec_.weights != WeightFormat::fp8_group ? 1 : bf16 ? 0x1p120 : 0x1p8;
    call.group_scales = Tensor(spec_.scale_dtype, experts, groups_ * width);
    call.group_scales.fill([&](int expert, int i) { return folded * in_order(expert, i); });
    return;
  }
  for (int n = 0; n < width; n += 4) std::swap(columns[n + 1], columns[n + 2]);
  // Each expert splits an nvfp4 scale between its byte and the global one in another way.
  const auto global_scale = [](int expert) { return std::ldexp(1, -10 - expert % 4); };
  const bool nvfp4 = spec_.weights == WeightFormat::nvfp4;
  call.group_scales = Tensor(DType::uint8, experts, groups_ * width);
  for (int i = 0; unsigned char& byte : call.group_scales.bytes) {
    const auto [expert, place] = std::div(i++, groups_ * width);
    const double value = in_order(expert, place);
    byte = nvfp4 ? reference::to_bits(value / global_scale(expert), DType::fp16) >> 7 : 127 + std::ilogb(value);
  }
  if (!nvfp4) return;
  call.scales[0] = Tensor(DType::fp32, experts, 1);
  call.scales[0].fill([&](int expert, int) { return global_scale(expert) * (bf16 ? 0x1p126 : 0x1p14); });
}

void ForeignWeights::store(Call& call) const {
  const bool marlin = spec_.weight_layout == WeightLayout::marlin;
  const int experts = codegen::local_experts(spec_);
  const int width = spec_.intermediate;
  std::vector<int> codes;
  std::vector<int> zeros;
  for (int expert = 0; expert < experts; ++expert) {
    marlin ? append_marlin(expert, codes, zeros) : append_wna16(expert, codes, zeros);
  }
  call.gate_up = packed(codes);
  if (spec_.zero_points) call.group_zeros = packed(zeros);
  store_scales(call);
  if (spec_.gate_up_bias) {
    const std::vector<int> bias_columns = stored_columns(false);
    call.gate_up_bias = Tensor(spec_.dtype, experts, width);
    call.gate_up_bias.fill([&](int expert, int i) { return bias(expert, bias_columns[i]); });
  }
  if (spec_.indexed_groups) {
    call.group_index = Tensor(DType::int32, experts, spec_.hidden);
    call.group_index.fill([&](int expert, int k) { return listed_group(expert, k); });
  }
}

}  // namespace moejit::cases
