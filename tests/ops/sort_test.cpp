#include <fmt/format.h>

#include "reference/ops.hpp"
#include "tests/ops/call.hpp"

namespace moejit::ops::test {
namespace {

using enum DType;
using testing::ElementsAre;

constexpr Spec sixty_experts{.experts = 60};

struct Alignment : Call {
  Alignment(const Matrix& ids, int block_rows, int entry_count)
      : entries(int32, 1, entry_count), experts(int32, 1, codegen::ceil_div(entry_count, block_rows)) {
    args.ids = input(ids);
    args.sorted_slots = flat(output(entries));
    args.block_experts = flat(output(experts));
    args.used_entries = flat(output(used));
    args.block_rows = block_rows;
  }

  Matrix entries, experts, used{int32, 1, 1};
  AlignArgs args;
};

/// Checks every element that align and token index write.
void expect_sorted(const Spec& spec, const Matrix& ids, int block_rows, bool portable = false) {
  SCOPED_TRACE(fmt::format("{} x {} ids of {}, blocks of {}", ids.rows, ids.columns, spec.experts, block_rows));
  const int slots = ids.rows * ids.columns;
  const int local = codegen::local_experts(spec);
  const Matrix map = uniform(int32, 1, spec.experts, -3, local + 1);
  const auto lists = reference::slots_by_expert(spec, values_of(ids), map.row(0));
  const auto filled = [](const std::vector<int>& values, int size, int rest) {
    return matrix(int32, 1, size,
                  [&](int, int i) { return i < std::ssize(values) && values[i] >= 0 ? values[i] : rest; });
  };

  Alignment call(ids, block_rows, slots + local * (block_rows - 1));
  if (spec.expert_map) call.args.expert_map = flat(call.input(map));
  Matrix kept(int32, 1, slots);
  call.args.kept_slots = flat(call.output(kept));
  call.run(spec, call.args, portable);
  const reference::Blocks blocks = reference::align(lists, block_rows);
  EXPECT_EQ(call.used.get(0, 0), blocks.slots.size());
  EXPECT_TRUE(call.entries == filled(blocks.slots, call.entries.columns, slots));
  EXPECT_TRUE(call.experts == filled(blocks.experts, call.experts.columns, -1));

  Matrix slot_rows(int32, 1, slots), row_slots(int32, 1, slots), counts(int32, 1, local);
  TokenIndexArgs args;
  args.ids = flat(call.args.ids);
  args.expert_map = call.args.expert_map;
  args.slot_rows = flat(call.output(slot_rows));
  args.row_slots = flat(call.output(row_slots));
  args.counts = flat(call.output(counts));
  args.used_rows = call.args.used_entries;
  call.run(spec, args, portable);
  const std::vector<int> order = reference::align(lists, 1).slots;
  std::vector<int> rows(slots, -1);
  for (int row = 0; row < std::ssize(order); ++row) rows[order[row]] = row;
  EXPECT_EQ(call.used.get(0, 0), order.size());
  EXPECT_TRUE(row_slots == filled(order, slots, -1));
  EXPECT_TRUE(slot_rows == filled(rows, slots, -1));
  EXPECT_TRUE(kept == matrix(int32, 1, slots, [&](int, int slot) { return rows[slot] < 0 ? -1 : slot; }));
  EXPECT_TRUE(counts == matrix(int32, 1, local, [&](int, int expert) { return lists[expert].size(); }));
}

std::vector<int> sort_sizes() {
  if (machine::is_simulated()) return {0, 1, 77, 620, 1100};
  return {0, 1, 11, 77, 171, 620, 1365, 1366, 2730, 2731, 5461, 5462, 21846, 50001, 400003};
}

TEST(Sort, AWorkedExampleInBothNumberings) {
  Alignment call(listed(int32, 2, 2, {2, 0, 2, 1}), 2, 8);
  call.run(sixty_experts, call.args);
  EXPECT_THAT(call.entries.row(0), ElementsAre(1, 4, 3, 4, 0, 2, 4, 4));
  EXPECT_THAT(call.experts.row(0), ElementsAre(0, 1, 2, -1));
  EXPECT_EQ(call.used.get(0, 0), 6);
  call.args.token_numbers = 1;
  call.args.tail_expert = 0;
  call.run(sixty_experts, call.args);
  EXPECT_THAT(call.entries.row(0), ElementsAre(0, 0, 1, 0, 0, 1, 0, 0));
  EXPECT_THAT(call.experts.row(0), ElementsAre(0, 1, 2, 0));
}

TEST(Sort, AnySizeAndBlockMatches) {
  for (const int tokens : sort_sizes()) {
    const int block_rows = std::array{16, 7, 1, 128, 48}[tokens % 5];
    expect_sorted(sixty_experts, uniform(int32, tokens, 3, 0, 59), block_rows);
  }
}

TEST(Sort, AnyExpertCountMatches) {
  const std::vector<int> counts =
      machine::is_simulated() ? std::vector{1, 1025} : std::vector{1, 2, 8, 128, 256, 257, 512, 1024, 1025, 2048};
  for (const int experts : counts) {
    for (const int tokens : {5, machine::is_simulated() ? 300 : 9001}) {
      expect_sorted({.experts = experts}, uniform(int32, tokens, 8, 0, experts - 1), 4, experts == 1025);
    }
  }
}

TEST(Sort, SkewedIdsStayInOrder) {
  const int tokens = sort_sizes().back();
  expect_sorted(sixty_experts, listed(int32, tokens, 2, {59}), 16);
  expect_sorted(sixty_experts, listed(int32, tokens, 2, {3, 3, 3, 7, 3, -1, 3}), 3);
  expect_sorted(sixty_experts, listed(int32, 4, 2, {-1}), 16);
}

TEST(Sort, IdsOfAnyTypeAndValueAreSafe) {
  for (const DType type : {int8, int32, int64}) expect_sorted(sixty_experts, uniform(type, 50, 4, -70, 70), 8);
  expect_sorted(sixty_experts, listed(int64, 3, 2, {0x1p32 + 5, -0x1p32 + 5, 5, 0x1p31, 60, 0}), 8);

  // As int8, -56 is no expert; as uint8, it is expert 200.
  for (const DType type : {int8, uint8}) {
    Alignment call(listed(int8, 1, 1, {-56}), 1, 1);
    call.args.ids.dtype = static_cast<int>(type);
    call.run({.experts = 1025}, call.args, true);
    EXPECT_EQ(call.experts.get(0, 0), type == uint8 ? 200 : -1);
  }
}

TEST(Sort, OtherRanksSlotsAreLeftOut) {
  for (const int tokens : {40, sort_sizes().back()}) {
    const Matrix ids = uniform(int64, tokens, 2, -1, 60);
    expect_sorted({.experts = 60, .local_experts = 15, .first_expert = 30}, ids, 16);
    expect_sorted({.experts = 60, .local_experts = 15, .expert_map = true}, ids, 16);
  }
}

}  // namespace
}  // namespace moejit::ops::test
