// The tensors of one op's call, on the machine.
#pragma once

#include <gmock/gmock.h>

#include <random>

#include "reference/layer.hpp"
#include "reference/matrix.hpp"
#include "runtime/tensor_check.hpp"
#include "tests/cases/tensor.hpp"
#include "tests/machine/machine.hpp"

namespace moejit::ops::test {

using Matrix = cases::Tensor;
using reference::Vector;

inline Matrix matrix(DType type, int rows, int columns, const std::function<double(int, int)>& value, int padding = 0) {
  Matrix result(type, rows, columns, padding);
  result.fill(value);
  return result;
}

inline Matrix listed(DType type, int rows, int columns, const Vector& values) {
  return matrix(type, rows, columns,
                [&](int row, int column) { return values[(row * columns + column) % values.size()]; });
}

inline Matrix normal(DType type, int rows, int columns, double spread = 1, int padding = 0) {
  std::mt19937 random(rows * 7919 + columns);
  std::normal_distribution<> distribution(0, spread);
  return matrix(
      type, rows, columns, [&](int, int) { return distribution(random); }, padding);
}

inline Matrix uniform(DType type, int rows, int columns, int least, int most) {
  std::mt19937 random(rows * 104729 + columns + most);
  return matrix(type, rows, columns, [&](int, int) { return std::uniform_int_distribution(least, most)(random); });
}

inline Vector values_of(const Matrix& source) {
  Vector values;
  for (int row = 0; row < source.rows; ++row) std::ranges::copy(source.row(row), std::back_inserter(values));
  return values;
}

inline Tensor reshaped(const Tensor& source, std::initializer_list<std::int64_t> shape) {
  return tensor(source.data, static_cast<DType>(source.dtype), shape);
}
inline Tensor flat(const Tensor& source) { return reshaped(source, {source.shape[0] * source.shape[1]}); }

class Call {
 public:
  /// `shift` puts the tensor that many elements off its alignment.
  Tensor input(const Matrix& source, int shift = 0) { return upload(source, false, shift); }
  /// Bytes that are 0 or 1.
  Tensor flags(const Matrix& source) { return reshaped_as(input(source), DType::uint8); }

  /// Full of a value that no op writes. `run` brings it back.
  Tensor output(Matrix& target, int shift = 0) {
    std::ranges::fill(target.bytes, unwritten);
    return in_place(target, shift);
  }
  Tensor in_place(Matrix& target, int shift = 0) {
    const Tensor described = upload(target, true, shift);
    outputs_.emplace_back(&target, described.data);
    return described;
  }

  void run(const Spec& spec, const machine::OpArgs& args, bool portable = false) {
    machine::run_op(spec, args, portable);
    for (const auto& [target, data] : outputs_) {
      if (data != nullptr) machine::copy(target->bytes.data(), data, target->bytes.size());
    }
  }

  static constexpr unsigned char unwritten = 0x7B;

 private:
  static Tensor reshaped_as(Tensor described, DType type) {
    described.dtype = static_cast<int>(type);
    return described;
  }

  Tensor upload(const Matrix& source, bool writable, int shift) {
    Tensor described = tensor(nullptr, source.type, {source.rows, source.columns});
    described.strides[0] = source.stride;
    if (source.bytes.empty()) return described;
    const std::size_t offset = shift * runtime::size_of(source.type);
    described.data =
        static_cast<char*>(memory_.emplace_back(machine::allocate(offset + source.bytes.size(), writable)).get()) +
        offset;
    machine::copy(described.data, source.bytes.data(), source.bytes.size());
    return described;
  }

  std::vector<std::shared_ptr<void>> memory_;
  std::vector<std::pair<Matrix*, void*>> outputs_;
};

}  // namespace moejit::ops::test
