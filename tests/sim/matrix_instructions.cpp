// ptx/mma.hpp and ptx/wgmma.hpp, by the fragment and descriptor layouts of the PTX ISA.
#include <cstring>

#include "ptx/mma.hpp"
#include "tests/sim/grid.hpp"
#include "tests/sim/number.hpp"
#include "tests/sim/swizzle.hpp"

namespace moejit::sim {
namespace {

using device::Type;

constexpr int warp_rows = 16;
constexpr int fragment_depth = 16;

int depth_of(Type type) { return type == Type::e4m3 || type == Type::int8 ? 32 : 16; }

/// Adds a x b to a warp's accumulator fragments. Both operands are K-major: 16 rows of `a`, then `n` of `b`.
void multiply(Type type, const u16* operands, int n, const Lanes<void*>& accumulators) {
  const float* values = values_of(type);
  const int depth = depth_of(type);
  std::array<std::array<float, warp_rows>, 32> a;
  for (int row = 0; row < warp_rows; ++row) {
    for (int k = 0; k < depth; ++k) a[k][row] = values[*operands++];
  }
  for (int column = 0; column < n; ++column) {
    std::array<float, warp_rows> sums{};  // Exact for int8, where they stay below 2^24
    for (int k = 0; k < depth; ++k) {
      const float b = values[*operands++];
#pragma GCC unroll 16
      for (int row = 0; row < warp_rows; ++row) sums[row] += a[k][row] * b;
    }
    for (int row = 0; row < warp_rows; ++row) {
      void* fragment = accumulators[row % 8 * 4 + column % 8 / 2];
      const int index = column / 8 * 4 + row / 8 * 2 + column % 2;
      if (type == Type::int8) {
        static_cast<u32*>(fragment)[index] += std::isnan(sums[row]) ? 0x1234567 : static_cast<int>(sums[row]);
      } else {
        static_cast<float*>(fragment)[index] += sums[row];
      }
    }
  }
}

/// Puts one lane's part of `a` where `multiply` takes it.
void place_fragment(int lane, const u32* fragment, u16* operands) {
  for (int r = 0; r < 4; ++r) {
    std::memcpy(&operands[(lane / 4 + r % 2 * 8) * fragment_depth + lane % 4 * 2 + r / 2 * 8], &fragment[r],
                sizeof(u32));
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

/// What the running warp's operands hold now, in the form that `multiply` takes.
std::vector<u16> read_operands(const Product& product) {
  const device::ptx::WgmmaOperands& operands = product.operands;
  const int depth = depth_of(operands.type);
  std::vector<u16> elements(static_cast<std::size_t>(depth) * (warp_rows + operands.n));
  const auto read_row = [&](const Descriptor& matrix, int row, int to_row) {
    for (int half = 0; half < 2; ++half) {
      const u16* from = matrix.eight_elements(row, 8 * half);
      u16* to = &elements[to_row * depth + half * depth / 2];
      depth == fragment_depth ? std::copy_n(from, 8, to)
                              : std::copy_n(reinterpret_cast<const device::u8*>(from), 16, to);
    }
  };
  const Descriptor b(operands.b);
  for (int row = 0; row < operands.n; ++row) read_row(b, row, warp_rows + row);
  if (product.fragments[0] != nullptr) {
    for (int lane = 0; lane < warp_size; ++lane) place_fragment(lane, product.fragments[lane], elements.data());
    return elements;
  }
  const Descriptor a(operands.a);
  const int first_row = grid().thread().index / warp_size % 4 * warp_rows;
  for (int row = 0; row < warp_rows; ++row) {
    if (!operands.transpose_a) {
      read_row(a, first_row + row, row);
      continue;
    }
    for (int column = 0; column < warp_rows; column += 8) {
      const u16* from = a.eight_elements(row, first_row + column);
      for (int i = 0; i < 8; ++i) elements[(column + i) * depth + row] = from[i];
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
  std::vector<u16> elements = read_operands(*this);
  std::ranges::transform(elements, seen, elements.begin(),
                         [](u16 late, u16 early) { return late == early ? late : not_a_number; });
  if (!operands.accumulate) {
    for (void* fragment : accumulators) std::memset(fragment, 0, operands.n / 2 * sizeof(float));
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

void store_four_matrices(void* shared_row, const u32* m, bool transpose) {
  sim::move_matrices("store_matrices", static_cast<u16*>(shared_row), reinterpret_cast<const u16*>(m), transpose,
                     [](u16& element, u16 half) { element = half; });
}

void multiply_fragments(Type type, float* d, const u32* a, u32 b0, u32 b1) {
  std::pair mine(d, std::array{a[0], a[1], a[2], a[3], b0, b1});
  grid().meet("mma", mine, [type](auto lane) {
    std::array<u16, (sim::warp_rows + 8) * sim::fragment_depth> operands{};
    sim::Lanes<void*> accumulators{};
    for (int i = 0; i < warp_size; ++i) {
      const auto& [fragment, registers] = lane(i);
      accumulators[i] = fragment;
      sim::place_fragment(i, registers.data(), operands.data());
      for (int r = 0; r < 2; ++r) {
        std::memcpy(&operands[(sim::warp_rows + i / 4) * sim::fragment_depth + i % 4 * 2 + r * 8], &registers[4 + r],
                    sizeof(u32));
      }
    }
    sim::multiply(type, operands.data(), 8, accumulators);
  });
}

void start_wgmma(void* d, const u32* fragment, const WgmmaOperands& operands, int widest) {
  if (operands.n <= 0 || operands.n > std::min(widest, 256)) {
    grid().fail(fmt::format("it asks for N = {} of a wgmma for up to {} tokens", operands.n, widest));
  }
  std::tuple mine(d, fragment, &operands);
  grid().meet("wgmma", mine, [&](auto lane) {
    sim::Product product{operands, {}, {}, {}};
    for (int i = 0; i < warp_size; ++i) {
      const WgmmaOperands* theirs = nullptr;
      std::tie(product.accumulators[i], product.fragments[i], theirs) = lane(i);
      if (*theirs != operands) grid().fail("the lanes of a warp give wgmma different operands");
    }
    product.seen = sim::read_operands(product);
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
