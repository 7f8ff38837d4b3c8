#include "tests/cases/tensor.hpp"

#include <cstring>
#include <random>

#include "reference/number.hpp"

namespace moejit::cases {
namespace {

std::size_t size_of(DType type) {
  if (type >= DType::e4m3) return 1;
  return type == DType::int64 ? 8 : type >= DType::fp32 ? 4 : 2;
}

template <class T>
T load(const unsigned char* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(unsigned char* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace

Tensor::Tensor(DType type, int rows, int columns, int padding)
    : type(type),
      rows(rows),
      columns(columns),
      stride(columns + padding),
      bytes(rows > 0 ? offset(rows - 1, columns) : 0, nan_byte) {}

std::size_t Tensor::offset(int row, int column) const {
  return (static_cast<std::size_t>(row) * stride + column) * size_of(type);
}

double Tensor::get(int row, int column) const {
  const unsigned char* at = &bytes.at(offset(row, column));
  switch (type) {
    case DType::fp32: return load<float>(at);
    case DType::int32: return load<std::int32_t>(at);
    case DType::int64: return static_cast<double>(load<std::int64_t>(at));
    case DType::e4m3: return reference::from_e4m3(*at);
    case DType::int8: return load<std::int8_t>(at);
    default: return reference::to_double(load<std::uint16_t>(at), type);
  }
}

void Tensor::set(int row, int column, double value) {
  unsigned char* at = &bytes.at(offset(row, column));
  switch (type) {
    case DType::fp32: return store(at, static_cast<float>(value));
    case DType::int32: return store(at, static_cast<std::int32_t>(value));
    case DType::int64: return store(at, static_cast<std::int64_t>(value));
    case DType::e4m3: return store(at, reference::to_e4m3(value));
    case DType::int8: return store(at, static_cast<std::int8_t>(std::lrint(std::fmax(-127, std::fmin(value, 127)))));
    default: return store(at, reference::to_bits(value, type));
  }
}

void Tensor::set_row(int row, const std::vector<double>& values) {
  for (int column = 0; column < columns; ++column) set(row, column, values[column % values.size()]);
}

void Tensor::fill(const std::function<double(int, int)>& value) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) set(row, column, value(row, column));
  }
}

void Tensor::fill_rows(const std::vector<double>& values) {
  for (int row = 0; row < rows; ++row) set_row(row, values);
}

void Tensor::fill_from(const std::vector<double>& values, std::uint64_t seed) {
  Tensor rounded(type, 1, static_cast<int>(values.size()));
  rounded.set_row(0, values);
  std::mt19937 random(seed);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const auto pick = static_cast<int>(random() * values.size() >> 32);
      std::memcpy(&bytes[offset(row, column)], &rounded.bytes[rounded.offset(0, pick)], size_of(type));
    }
  }
}

std::vector<double> Tensor::row(int row) const {
  std::vector<double> values(columns);
  for (int column = 0; column < columns; ++column) values[column] = get(row, column);
  return values;
}

std::span<const unsigned char> Tensor::row_bytes(int row) const {
  return std::span(bytes).subspan(offset(row, 0), offset(0, columns));
}

}  // namespace moejit::cases
