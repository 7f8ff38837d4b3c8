#include "reference/weights.hpp"

#include <algorithm>
#include <cstring>

#include "reference/foreign_layouts.hpp"
#include "reference/matrix.hpp"
#include "reference/number.hpp"

namespace moejit::reference {
namespace {

using codegen::ceil_div;
using device::Packing;
using device::scale_block;

double code_value(WeightFormat format, std::uint8_t code) {
  switch (format) {
    case WeightFormat::int4: return code;
    case WeightFormat::int8:
    case WeightFormat::int8_w8a8: return static_cast<std::int8_t>(code);
    case WeightFormat::mxfp4:
    case WeightFormat::nvfp4: return from_e2m1(code);
    default: return from_e4m3(code);
  }
}

double number_at(const std::uint8_t* bytes, DType dtype) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, bytes, sizeof bits);
  return to_double(bits, dtype);
}

double group_scale(const Spec& spec, const std::uint8_t* bytes) {
  if (spec.weights == WeightFormat::mxfp4) return from_e8m0(*bytes);
  if (spec.weights != WeightFormat::nvfp4) return number_at(bytes, spec.scale_dtype);
  // Marlin's byte is the top of an fp16 without its sign.
  return spec.weight_layout == WeightLayout::marlin ? to_double(*bytes << 7, DType::fp16) : from_e4m3(*bytes);
}

}  // namespace

RowDecoder::RowDecoder(const Weights& weights, const Fetch& fetch)
    : weights_(weights),
      packing_(codegen::packing_of(weights.spec)),
      scales_(codegen::scale_count(weights.spec, weights.shape)) {
  if (!scales_.empty()) fetch(scales_.data(), weights.scales, scales_.size() * sizeof(float));
  if (weights.spec.weights == WeightFormat::native) return;
  for (int code = 0; code < 256; ++code) code_values_[code] = code_value(weights.spec.weights, code);
  if (weights.spec.weight_layout != WeightLayout::own) {
    load_foreign(fetch);
    return;
  }
  if (!codegen::is_packed(weights.spec)) return;
  for (int i = 0; i < Packing::rows * Packing::depth; ++i) {
    for (int bit = 0; bit < packing_.code_bits(); ++bit) {
      code_bits_.push_back(packing_.code_bit(i / Packing::depth, i % Packing::depth, bit));
    }
  }
}

int RowDecoder::stored_rows() const {
  const int unit = codegen::is_packed(weights_.spec) ? Packing::rows : 1;
  return weights_.shape.halves * ceil_div(weights_.shape.columns, unit) * unit;
}

int RowDecoder::place_of(int row) const {
  const auto [halves, columns, depth] = weights_.shape;
  if (!codegen::is_packed(weights_.spec)) return weights_.is_interleaved() ? row % 2 * columns + row / 2 : row;
  const int band = row / Packing::rows;
  const int column = band / halves * Packing::rows + row % Packing::rows;
  return column < columns ? band % halves * columns + column : -1;
}

std::int64_t RowDecoder::offset_of(int row) const {
  const int rows_before = codegen::is_packed(weights_.spec) ? row / Packing::rows * Packing::rows : row;
  return codegen::weight_bytes(weights_.spec, {1, rows_before, weights_.shape.depth});
}

void RowDecoder::load(int first, int count, const Fetch& fetch) {
  if (weights_.spec.weight_layout != WeightLayout::own) return;
  first_loaded_ = first;
  loaded_.resize(codegen::weight_bytes(weights_.spec, {1, count, weights_.shape.depth}));
  fetch(loaded_.data(), static_cast<const std::uint8_t*>(weights_.data) + offset_of(first), loaded_.size());
}

double RowDecoder::outer_scale(int row, int k) const {
  const auto [halves, columns, depth] = weights_.shape;
  const auto [half, column] = std::div(place_of(row), columns);
  switch (weights_.spec.weights) {
    case WeightFormat::fp8_tensor:
    case WeightFormat::nvfp4: return scales_[half];
    case WeightFormat::fp8_channel:
    case WeightFormat::int8_w8a8: return scales_[row];
    case WeightFormat::fp8_block:
      return scales_[(half * ceil_div(columns, scale_block) + column / scale_block) * ceil_div(depth, scale_block) +
                     k / scale_block];
    default: return 1;
  }
}

template <int Bits>
void RowDecoder::decode_packed(int row, std::vector<double>& values) const {
  const Spec& spec = weights_.spec;
  const std::uint8_t* band = &loaded_[offset_of(row - first_loaded_)];
  const int unit_row = row % Packing::rows;
  const int group = Packing::depth / packing_.groups();
  const double matrix_scale = outer_scale(row, 0);
  const double usual_zero = spec.weights == WeightFormat::int4 ? 8 : 0;
  for (int first = 0; first < weights_.shape.depth; first += group) {
    const std::uint8_t* unit = band + packing_.unit_offset(1, weights_.shape.depth, 0, 0, first);
    const int unit_k = first % Packing::depth;
    const double scale = matrix_scale * group_scale(spec, unit + packing_.scale_offset(unit_row, unit_k));
    const double zero = spec.zero_points ? code_values_[unit[packing_.zero_offset(unit_row, unit_k)]] : usual_zero;
    const std::uint16_t* places = &code_bits_[std::size_t{Bits} * (unit_row * Packing::depth + unit_k)];
    for (int k = first; k < std::min(first + group, weights_.shape.depth); ++k, places += Bits) {
      unsigned code = 0;
      for (int bit = 0; bit < Bits; ++bit) code |= (unit[places[bit] / 8] >> places[bit] % 8 & 1U) << bit;
      values[k] = (code_values_[code] - zero) * scale;
    }
  }
}

void RowDecoder::load_foreign(const Fetch& fetch) {
  const device::GroupTerms& terms = weights_.terms;
  const std::int64_t columns = weights_.shape.columns;
  const auto read_fields = [&](const void* data, std::int64_t count) {
    return read(static_cast<const std::uint8_t*>(data), count * packing_.code_bits() / 8, fetch);
  };
  loaded_ = read_fields(weights_.data, columns * weights_.shape.depth);
  group_scales_ =
      read(reinterpret_cast<const std::uint8_t*>(terms.scales), columns * terms.groups * packing_.scale_bytes(), fetch);
  if (weights_.spec.zero_points) group_zeros_ = read_fields(terms.zeros, columns * terms.groups);
  if (weights_.spec.indexed_groups) group_index_ = read(terms.index, weights_.shape.depth, fetch);
}

void RowDecoder::decode_foreign(int row, std::vector<double>& values) const {
  const Spec& spec = weights_.spec;
  const int bits = packing_.code_bits();
  const ForeignLayout layout{spec.weight_layout,     bits,
                             weights_.shape.columns, weights_.shape.depth,
                             weights_.terms.groups,  packing_.scale_bytes()};
  const auto field = [bits](const std::vector<std::uint8_t>& bytes, std::int64_t index) {
    return bits == 8 ? bytes[index] : bytes[index / 2] >> index % 2 * 4 & 15;
  };
  const double matrix_scale = std::ldexp(outer_scale(row, 0), -marlin::folded_exponent(spec));
  const int usual_zero = packing_.is_integer() ? 1 << (bits - 1) : 0;
  std::vector<std::pair<double, int>> scales_and_zeros(layout.groups);
  for (int group = 0; group < layout.groups; ++group) {
    scales_and_zeros[group] = {
        matrix_scale * group_scale(spec, &group_scales_[layout.scale(row, group) * layout.scale_bytes]),
        spec.zero_points ? field(group_zeros_, layout.zero(row, group)) : usual_zero};
  }
  for (int k = 0; k < layout.depth; ++k) {
    const int group = spec.indexed_groups ? group_index_[k] : k / (layout.depth / layout.groups);
    const auto [scale, zero] = scales_and_zeros[group >= 0 && group < layout.groups ? group : 0];
    const int code = field(loaded_, layout.code(row, k));
    values[k] = (packing_.is_integer() ? code - zero : code_values_[code]) * scale;
  }
}

void RowDecoder::decode(int row, std::vector<double>& values) const {
  const int depth = weights_.shape.depth;
  values.resize(depth);
  if (weights_.spec.weight_layout != WeightLayout::own) return decode_foreign(row, values);
  const std::uint8_t* bytes = &loaded_[offset_of(row - first_loaded_)];
  if (weights_.spec.weights == WeightFormat::native) {
    for (std::size_t k = 0; k < values.size(); ++k) values[k] = number_at(bytes + 2 * k, weights_.spec.dtype);
  } else if (codegen::is_bytewise(weights_.spec)) {
    for (int first = 0; first < depth; first += scale_block) {
      const double scale = outer_scale(row, first);
      for (int k = first; k < std::min(first + scale_block, depth); ++k) values[k] = code_values_[bytes[k]] * scale;
    }
  } else if (packing_.code_bits() == 4) {
    decode_packed<4>(row, values);
  } else {
    decode_packed<8>(row, values);
  }
}

std::vector<std::vector<double>> dequantized_rows(const Weights& weights, const Fetch& fetch) {
  RowDecoder decoder(weights, fetch);
  decoder.load(0, decoder.stored_rows(), fetch);
  std::vector<std::vector<double>> rows(std::size_t{1} * weights.shape.halves * weights.shape.columns);
  for (int row = 0; row < decoder.stored_rows(); ++row) {
    if (const int place = decoder.place_of(row); place >= 0) decoder.decode(row, rows[place]);
  }
  return rows;
}

}  // namespace moejit::reference
