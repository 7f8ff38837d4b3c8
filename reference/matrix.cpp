#include "reference/matrix.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "reference/foreign_layouts.hpp"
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

// In both of these a thread has outputs of its own, so the result does not depend on the number of threads.

void dot_rows(const Weights& weights, const std::vector<Vector>& vectors, std::vector<Vector>& results,
              const Fetch& fetch) {
  RowDecoder decoder(weights, fetch);
  const std::int64_t depth = weights.shape.depth;
  const auto rows_per_fetch =
      static_cast<int>(elements_per_fetch / depth / device::Packing::rows * device::Packing::rows);
  for (int first = 0; first < decoder.stored_rows(); first += rows_per_fetch) {
    const int rows = std::min(rows_per_fetch, decoder.stored_rows() - first);
    decoder.load(first, rows, fetch);
    in_parallel(rows, rows * depth * std::ssize(vectors), [&](std::int64_t begin, std::int64_t end) {
      Vector values;
      for (auto row = static_cast<int>(first + begin); row < first + end; ++row) {
        const int place = decoder.place_of(row);
        if (place < 0) continue;
        decoder.decode(row, values);
        for (std::size_t v = 0; v < vectors.size(); ++v) {
          results[v][place] = std::transform_reduce(values.begin(), values.end(), vectors[v].begin(), 0.0);
        }
      }
    });
  }
}

/// For transposed weights, which have 16 bits. The results are in the stored order.
void add_columns(const Weights& weights, const std::vector<Vector>& vectors, std::vector<Vector>& results,
                 const Fetch& fetch) {
  const std::int64_t columns = std::int64_t{weights.shape.halves} * weights.shape.columns;
  const std::int64_t rows_per_fetch = elements_per_fetch / columns;
  for (std::int64_t first = 0; first < weights.shape.depth; first += rows_per_fetch) {
    const std::int64_t rows = std::min(rows_per_fetch, weights.shape.depth - first);
    const auto piece = read(static_cast<const device::u16*>(weights.data) + first * columns, rows * columns, fetch);
    in_parallel(columns, rows * columns * std::ssize(vectors), [&](std::int64_t begin, std::int64_t end) {
      Vector values(end - begin);
      for (std::int64_t row = 0; row < rows; ++row) {
        widen(&piece[row * columns + begin], values, weights.spec.dtype);
        for (std::size_t v = 0; v < vectors.size(); ++v) {
          const double x = vectors[v][first + row];
          for (std::int64_t column = begin; column < end; ++column) results[v][column] += values[column - begin] * x;
        }
      }
    });
  }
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
    return read_floats(row_of<device::u16>(table, row), count, table.type, fetch);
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
  const Weights& weights = linear.weights;
  const int outputs = weights.shape.halves * weights.shape.columns;
  const auto in_halves = [&](const Vector& stored) {
    if (!weights.is_interleaved()) return stored;
    Vector values(outputs);
    for (int i = 0; i < outputs; ++i) values[i % 2 * weights.shape.columns + i / 2] = stored[i];
    return values;
  };
  std::vector<Vector> results(vectors.size(), Vector(outputs));
  if (weights.spec.transposed) {
    add_columns(weights, vectors, results, fetch);
    std::ranges::transform(results, results.begin(), in_halves);
  } else {
    dot_rows(weights, vectors, results, fetch);
  }
  if (linear.bias == nullptr) return results;
  const Vector stored = in_halves(read_floats(linear.bias, outputs, weights.spec.dtype, fetch));
  Vector bias = stored;
  if (weights.spec.weight_layout == WeightLayout::marlin) {
    for (int n = 0; n < outputs; ++n) bias[n] = stored[marlin::channel_column(n)];
  }
  for (Vector& result : results) std::ranges::transform(result, bias, result.begin(), std::plus{});
  return results;
}

}  // namespace moejit::reference
