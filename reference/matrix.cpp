#include "reference/matrix.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "reference/number.hpp"

namespace moejit::reference {
namespace {

constexpr std::int64_t elements_per_fetch = 1 << 23;
constexpr std::int64_t least_products_per_thread = 1 << 18;

template <class T>
const T* row_of(const device::Table& table, std::int64_t row) {
  return static_cast<const T*>(table.data) + row * table.stride;
}

void widen(const device::u16* from, Vector& to, DType dtype) {
  std::transform(from, from + to.size(), to.begin(), [dtype](device::u16 bits) { return to_double(bits, dtype); });
}

/// Calls `work(begin, end)` on ranges that together make [0, count).
void in_parallel(std::int64_t count, std::int64_t products,
                 const std::function<void(std::int64_t, std::int64_t)>& work) {
  static const std::int64_t cores = std::clamp(std::thread::hardware_concurrency(), 1U, 32U);
  const std::int64_t parts = std::clamp<std::int64_t>(products / least_products_per_thread, 1, std::min(cores, count));
  std::vector<std::jthread> threads;
  for (std::int64_t part = 1; part < parts; ++part) {
    threads.emplace_back(work, count * part / parts, count * (part + 1) / parts);
  }
  work(0, count / parts);
}

}  // namespace

Vector read_floats(const device::u16* from, int count, DType dtype, const Fetch& fetch) {
  Vector values(count);
  widen(read(from, count, fetch).data(), values, dtype);
  return values;
}

Vector read_floats(const device::Table& table, std::int64_t row, int count, double absent, const Fetch& fetch) {
  if (table.data == nullptr) {
    Vector values(count, absent);
    return values;
  }
  if (table.type != device::Type::fp32) {
    return read_floats(row_of<device::u16>(table, row), count, static_cast<DType>(table.type), fetch);
  }
  const std::vector<float> values = read(row_of<float>(table, row), count, fetch);
  return {values.begin(), values.end()};
}

std::vector<long long> read_integers(const device::Table& table, std::int64_t row, int count, const Fetch& fetch) {
  if (table.type == device::Type::int64) return read(row_of<long long>(table, row), count, fetch);
  const std::vector<int> values = read(row_of<int>(table, row), count, fetch);
  return {values.begin(), values.end()};
}

std::vector<Vector> multiply(const Linear& linear, const std::vector<Vector>& vectors, const Fetch& fetch) {
  std::vector<Vector> results(vectors.size(), linear.bias != nullptr
                                                  ? read_floats(linear.bias, linear.outputs, linear.dtype, fetch)
                                                  : Vector(linear.outputs));
  const std::int64_t stored_rows = linear.transposed ? linear.inputs : linear.outputs;
  const std::int64_t columns = linear.transposed ? linear.outputs : linear.inputs;
  const std::int64_t rows_per_fetch = std::min(stored_rows, elements_per_fetch / columns);
  std::vector<device::u16> piece(rows_per_fetch * columns);

  for (std::int64_t first = 0; first < stored_rows; first += rows_per_fetch) {
    const std::int64_t rows = std::min(rows_per_fetch, stored_rows - first);
    fetch(piece.data(), linear.weights + first * columns, rows * columns * sizeof(device::u16));

    // Either way a thread has outputs of its own, so the result does not depend on the number of threads.
    const auto dot_rows = [&](std::int64_t begin, std::int64_t end) {
      Vector weights(columns);
      for (std::int64_t row = begin; row < end; ++row) {
        widen(&piece[row * columns], weights, linear.dtype);
        for (std::size_t v = 0; v < vectors.size(); ++v) {
          results[v][first + row] += std::transform_reduce(weights.begin(), weights.end(), vectors[v].begin(), 0.0);
        }
      }
    };
    const auto add_to_columns = [&](std::int64_t begin, std::int64_t end) {
      Vector weights(end - begin);
      for (std::int64_t row = 0; row < rows; ++row) {
        widen(&piece[row * columns + begin], weights, linear.dtype);
        for (std::size_t v = 0; v < vectors.size(); ++v) {
          const double x = vectors[v][first + row];
          for (std::int64_t column = begin; column < end; ++column) results[v][column] += weights[column - begin] * x;
        }
      }
    };
    const std::int64_t products = rows * columns * std::ssize(vectors);
    if (linear.transposed) {
      in_parallel(columns, products, add_to_columns);
    } else {
      in_parallel(rows, products, dot_rows);
    }
  }
  return results;
}

}  // namespace moejit::reference
