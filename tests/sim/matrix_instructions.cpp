// ptx/mma.hpp and ptx/wgmma.hpp, by the fragment and descriptor layouts of the PTX ISA.
#include <cstring>

#include "ptx/mma.hpp"
#include "ptx/number.hpp"
#include "tests/sim/grid.hpp"
#include "tests/sim/swizzle.hpp"

namespace moejit::sim {
namespace {

using device::Type;

constexpr int warp_rows = 16;
constexpr int depth = 16;
constexpr int widest = 256;
constexpr u16 not_a_number = 0xFFFF;

const float* values_of(Type type) {
  static const std::vector<float> values = [] {
    std::vector<float> all(2 << 16);
    for (u32 i = 0; i < all.size(); ++i) all[i] = device::ptx::widen_from(static_cast<Type>(i >> 16), i);
    return all;
  }();
  return &values[static_cast<std::size_t>(type) << 16];
}

/// Adds a x b to a warp's accumulator fragments. Both operands are K-major: 16 rows of `a`, then `n` of `b`.
void multiply(Type type, const u16* operands, int n, const Lanes<float*>& accumulators) {
  const float* values = values_of(type);
  std::array<std::array<float, warp_rows>, depth> a;
  for (int i = 0; i < warp_rows * depth; ++i) a[i % depth][i / depth] = values[*operands++];
  for (int column = 0; column < n; ++column) {
    std::array<float, warp_rows> sums{};
    for (int k = 0; k < depth; ++k) {
      const float b = values[*operands++];
#pragma GCC unroll 16
      for (int row = 0; row < warp_rows; ++row) sums[row] += a[k][row] * b;
    }
    for (int row = 0; row < warp_rows; ++row) {
      accumulators[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2] += sums[row];
    }
  }
}

struct Descriptor {
  u32 start;
  u32 stride;  ///< Between groups of eight 128-byte rows. No operand here is wide enough to use the leading offset.

  explicit Descriptor(u64 bits) : start((bits & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4) {
    if (bits >> 46 != 1U << 16)
      grid().fail("the simulator needs descriptors with the 128-byte swizzle and no base offset");
  }

  [[nodiscard]] const u16* eight_elements(int row, int column) const {
    const void* chunk = swizzled(grid().block(), start + row / 8 * stride + row % 8 * swizzle_row_bytes + 2 * column);
    grid().check_shared(chunk, 16, 16);
    return static_cast<const u16*>(chunk);
  }
};

/// What shared memory holds now for the running warp, in the form that `multiply` takes.
std::vector<u16> read_operands(const device::ptx::WgmmaOperands& operands) {
  const Descriptor a(operands.a);
  const Descriptor b(operands.b);
  const int first_row = grid().thread().index / warp_size % 4 * warp_rows;
  std::vector<u16> elements(std::size_t{depth} * (warp_rows + operands.n));
  for (int row = 0; row < warp_rows + operands.n; ++row) {
    for (int column = 0; column < depth; column += 8) {
      u16* to = &elements[row * depth + column];
      if (row >= warp_rows) {
        std::copy_n(b.eight_elements(row - warp_rows, column), 8, to);
      } else if (!operands.transpose_a) {
        std::copy_n(a.eight_elements(first_row + row, column), 8, to);
      } else {
        const u16* from = a.eight_elements(row, first_row + column);
        for (int i = 0; i < 8; ++i) elements[(column + i) * depth + row] = from[i];
      }
    }
  }
  return elements;
}

/// Calls `move(element in shared memory, half of a register)` for all of four 8 x 8 matrices.
template <class Row, class Register, class Move>
void move_matrices(const char* instruction, Row* shared_row, Register* registers, bool transpose, Move move) {
  grid().check_shared(shared_row, 16, 16);
  std::pair mine(shared_row, registers);
  grid().meet(instruction, mine, [&](auto lane) {
    for (int i = 0; i < warp_size; ++i) {
      for (int half = 0; half < 8; ++half) {
        const int row = i / 4;
        const int column = i % 4 * 2 + half % 2;
        move(lane(half / 2 * 8 + (transpose ? column : row)).first[transpose ? row : column], lane(i).second[half]);
      }
    }
  });
}

}  // namespace

void Product::finish() const {
  std::vector<u16> elements = read_operands(operands);
  std::ranges::transform(elements, seen, elements.begin(),
                         [](u16 late, u16 early) { return late == early ? late : not_a_number; });
  if (!operands.accumulate) {
    for (float* fragment : accumulators) std::fill_n(fragment, operands.n / 2, 0.0F);
  }
  multiply(operands.type, elements.data(), operands.n, accumulators);
}

}  // namespace moejit::sim

namespace moejit::device::ptx {

using sim::grid;
using sim::warp_size;

void load_four_matrices(u32* m, const void* shared_row, bool transpose) {
  sim::move_matrices("load_matrices", static_cast<const u16*>(shared_row), reinterpret_cast<u16*>(m), transpose,
                     [](u16 element, u16& half) { half = element; });
}

void store_matrices_transposed(void* shared_row, const u32 (&m)[4]) {
  sim::move_matrices("store_matrices_transposed", static_cast<u16*>(shared_row), reinterpret_cast<const u16*>(m), true,
                     [](u16& element, u16 half) { element = half; });
}

void multiply_fragments(Type type, float* d, const u32* a, u32 b0, u32 b1) {
  std::pair mine(d, std::array{a[0], a[1], a[2], a[3], b0, b1});
  grid().meet("mma", mine, [type](auto lane) {
    std::array<std::array<u32, sim::depth / 2>, sim::warp_rows + 8> pairs{};
    sim::Lanes<float*> accumulators{};
    for (int i = 0; i < warp_size; ++i) {
      const auto& [fragment, registers] = lane(i);
      accumulators[i] = fragment;
      for (int r = 0; r < 4; ++r) pairs[i / 4 + r % 2 * 8][i % 4 + r / 2 * 4] = registers[r];
      for (int r = 0; r < 2; ++r) pairs[sim::warp_rows + i / 4][i % 4 + r * 4] = registers[4 + r];
    }
    sim::multiply(type, reinterpret_cast<const u16*>(pairs.data()), 8, accumulators);
  });
}

void start_wgmma(float* d, const WgmmaOperands& operands) {
  if (operands.n % 8 != 0 || operands.n > sim::widest) grid().fail(fmt::format("no wgmma has N = {}", operands.n));
  std::pair mine(d, &operands);
  grid().meet("wgmma", mine, [&](auto lane) {
    sim::Product product{operands, {}, sim::read_operands(operands)};
    for (int i = 0; i < warp_size; ++i) {
      if (*lane(i).second != operands) grid().fail("the lanes of a warp give wgmma different operands");
      product.accumulators[i] = lane(i).first;
    }
    grid().warp().products.issue(std::move(product));
  });
}

void wgmma_commit() {
  grid().meet("wgmma_commit", grid().warp(), [](auto lane) { lane(0).products.commit(); });
}

void wait_for_wgmma_groups(int pending) {
  grid().meet("wgmma_wait", grid().warp(), [pending](auto lane) { lane(0).products.leave_groups(pending); });
}

}  // namespace moejit::device::ptx
