// The grouped GEMM alone: every way to name a row's expert, in every weight format and layout.
#include <gtest/gtest.h>

#include <climits>
#include <cstring>
#include <numeric>
#include <random>

#include "codegen/spec.hpp"
#include "tests/cases/foreign_weights.hpp"
#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

constexpr int gemm_tokens = 70;

std::vector<int> first_numbers(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Tensor index_vector(const std::vector<int>& values) {
  Tensor tensor(DType::int32, 1, static_cast<int>(values.size()));
  tensor.fill([&](int, int i) { return values[i]; });
  return tensor;
}

/// Slots in blocks, as an align op lists them.
struct Listing {
  Listing(Call& call, int block_rows) : block_rows(block_rows), padding(call.output.rows) {
    const std::vector<int> all = first_numbers(call.output.rows);
    const auto sources = reference::sources_of(call.spec, call.host_args(), all, std::memcpy);
    for (int expert = 0; expert < codegen::local_experts(call.spec); ++expert) {
      std::vector<int> its_slots;
      std::ranges::copy_if(all, std::back_inserter(its_slots), [&](int slot) {
        return !sources[slot].choices.empty() && sources[slot].choices.front().expert == expert;
      });
      append(expert, its_slots);
    }
  }

  void append(int expert, const std::vector<int>& entries) {
    slots.insert(slots.end(), entries.begin(), entries.end());
    experts.resize(codegen::ceil_div<std::size_t>(slots.size(), block_rows), expert);
    slots.resize(experts.size() * block_rows, padding);
  }

  /// Takes the place of the call's ids.
  [[nodiscard]] Call in(Call call, std::optional<int> used) const {
    call.ids = call.expert_map = {};
    call.sorted_slots = index_vector(slots);
    call.block_experts = index_vector(experts);
    if (used) call.used_entries = index_vector({*used});
    call.block_rows = block_rows;
    return call;
  }

  [[nodiscard]] int size() const { return static_cast<int>(slots.size()); }

  int block_rows;
  int padding;
  std::vector<int> slots{};
  std::vector<int> experts{};
};

/// A tail of stale blocks, which give every slot to expert 0, lies past `used`.
void check_blocks_serve_like_ids(const Layer& layer, Call call, int block_rows) {
  SCOPED_TRACE(fmt::format("in blocks of {}", block_rows));
  Listing listing(call, block_rows);
  const int used = listing.size();
  listing.append(0, first_numbers(call.output.rows));
  Call listed = listing.in(call, used);
  ASSERT_EQ(listed.expected(), call.expected());
  layer.check(listed);
}

void check_disorderly_blocks(const Layer& layer) {
  SCOPED_TRACE("in disorderly blocks");
  Call call = layer.call(23, {.seed = 2, .supplied_ids = true});
  const int slots = call.output.rows;
  const int experts = codegen::local_experts(call.spec);
  Listing listing(call, 5);
  std::mt19937 random(3);
  for (int& slot : listing.slots) {
    if (slot % 7 == 3 || random() % 5 == 0) slot = std::array{-1, slots, slots + 9, INT_MAX, INT_MIN}[random() % 5];
  }
  for (const int nobody : {-1, experts, INT_MAX, INT_MIN}) listing.append(nobody, {3, 0, 10, slots - 1});
  listing.append(experts - 1, {3, 3});
  listing.slots.pop_back();
  for (const std::optional<int> used : {std::optional<int>(), {INT_MAX}, {-4}, {13}}) {
    layer.check(listing.in(call, used));
  }

  // Once repeats have used up the rows, all that is promised is that nothing outside the output's rows is touched.
  for (const int expert : {0, experts - 1}) listing.append(expert, std::vector(slots + 1, 3));
  const std::vector<int> all = first_numbers(slots);
  layer.check(listing.in(call, std::nullopt), {all.begin(), all.end()});
}

void check_gemm_of_slots(const Layer& layer) {
  layer.check(layer.call(layer.max_tokens));
  Call call =
      layer.call(9, {.seed = 1, .floats = DType::bf16, .integers = DType::int64, .supplied_ids = true, .padded = true});
  call.ids.set(0, 0, -1);
  call.ids.set(call.ids.rows - 1, call.spec.top_k - 1, call.spec.experts);
  layer.check(call);
  check_blocks_serve_like_ids(layer, call, 12);
  check_blocks_serve_like_ids(layer, layer.call(1, {.seed = 3}), 1);
  check_blocks_serve_like_ids(layer, layer.call(layer.max_tokens, {.seed = 4, .supplied_ids = true}), 48);
  check_disorderly_blocks(layer);
}

void check_gemm_of_counted_rows(const Layer& layer) {
  layer.check(layer.call(layer.max_tokens));
  Call call = layer.call(layer.max_tokens, {.seed = 1, .supplied_ids = true, .padded = true});
  call.counts.set(0, 0, -2);
  layer.check(call);
  if (call.spec.layout == Layout::batched) return;
  layer.check(layer.call(1, {.seed = 2}));

  SCOPED_TRACE("with the scatter");
  std::vector<int> places = first_numbers(call.input.rows + 9);
  std::ranges::shuffle(places, std::mt19937(1));
  places.resize(call.input.rows);
  places[1] = -1;
  places[3] = INT_MIN;
  call.output_rows = index_vector(places);
  for (const int height : {call.input.rows + 9, call.input.rows / 2}) {
    call.output = Tensor(call.spec.dtype, height, call.spec.intermediate, 8);
    layer.check(call);
    call.counts.set(0, call.counts.columns - 1, INT_MAX);
  }
}

/// Against the weights as they were before packing, so that the reference's decoder is not the only witness.
void check_unpacked_product(const Layer& layer) {
  const Spec& spec = layer.program.spec;
  const Call call = layer.call(2);
  const ForeignWeights weights(spec, {});
  std::vector expected(call.output.rows, std::vector<double>(spec.intermediate));
  for (int slot = 0; slot < call.output.rows; ++slot) {
    const auto expert = static_cast<int>(call.ids.get(slot / spec.top_k, slot % spec.top_k));
    for (int n = 0; n < spec.intermediate; ++n) {
      expected[slot][n] = weights.bias(expert, n);
      for (int k = 0; k < spec.hidden; ++k) {
        const int column = spec.act_order ? static_cast<int>(call.input_order.get(expert, k)) : k;
        if (column < 0 || column >= spec.hidden) continue;
        expected[slot][n] += weights.weight(expert, n, k) * call.input.get(slot / spec.top_k, column);
      }
    }
  }
  expect_output_near(layer.check(call).output, expected, layer.tolerance());
}

class GemmCases {
 public:
  explicit GemmCases(Table& table) : table_(table) {}

  /// The simulator runs only the `sampled` families. Each case takes another of the tuner's candidates.
  void add(const std::string& name, Spec spec, const std::vector<Kernels>& sampled = {}) {
    spec.gemm_only = true;
    if (spec.layout != Layout::tokens) spec.top_k = 1;
    const auto check = [](const Layer& layer) {
      const Spec& its = layer.program.spec;
      if (its.weight_layout != WeightLayout::own && its.activation == Activation::none) check_unpacked_product(layer);
      check_gemm(layer);
    };
    std::vector<Kernels> kernels = table_.is_sample || spec.indexed_groups ? sampled : sorting_families;
    if (!table_.is_sample && !sampled.empty()) kernels.push_back(portable_stream);
    const bool reads_in_place = spec.layout == Layout::tokens && !spec.act_order && !spec.quantized_input;
    if (reads_in_place &&
        (!table_.is_sample || turn_ == 0 || (!sampled.empty() && sampled[0].family == codegen::Family::stream)))
      kernels.push_back(few);
    table_.add("Gemm" + name, with_format(spec, spec.weights), gemm_tokens, kernels, check, turn_++ % 5 * 3);
  }

 private:
  Table& table_;
  std::size_t turn_ = 0;
};

constexpr Spec plain_gemm{.experts = 5, .top_k = 3, .hidden = 200, .intermediate = 136, .activation = Activation::none};

void add_own_layouts(GemmCases& cases) {
  using enum WeightFormat;
  const auto with = [](WeightFormat format, Layout layout, std::initializer_list<bool Spec::*> flags = {}) {
    Spec spec = plain_gemm;
    spec.weights = format;
    spec.layout = layout;
    for (const auto flag : flags) spec.*flag = true;
    if (spec.gate_up_bias) spec.dtype = DType::fp16;
    return spec;
  };
  cases.add("Plain", plain_gemm, sorting_families);
  cases.add("Sorted", with(native, Layout::sorted));
  cases.add("SortedTransposed", with(native, Layout::sorted, {&Spec::transposed, &Spec::gate_up_bias}), {wgmma});
  cases.add("Transposed", with(native, Layout::tokens, {&Spec::transposed, &Spec::gate_up_bias}));
  cases.add("Batched", with(native, Layout::batched, {&Spec::gate_up_bias}));
  cases.add("SortedBytes", with(fp8_block, Layout::sorted, {&Spec::quantized_input}), {wgmma});
  cases.add("Bytes", with(fp8_channel, Layout::tokens, {&Spec::quantized_input, &Spec::gate_up_bias}));
  cases.add("StaticScale", with(fp8_tensor, Layout::tokens, {&Spec::static_scales}));
  cases.add("Smoothing", with(int8_w8a8, Layout::sorted, {&Spec::smoothing}));
  cases.add("ActOrder", with(int4, Layout::tokens, {&Spec::act_order, &Spec::zero_points}));
  for (const WeightFormat format : {fp8_block, int4, nvfp4}) cases.add("Plain", with(format, Layout::tokens));

  Spec gated = with(native, Layout::tokens, {&Spec::interleaved, &Spec::expert_map, &Spec::gate_up_bias});
  gated.activation = Activation::swiglu;
  gated.local_experts = 3;
  cases.add("GatedShard", gated);
}

void add_foreign_layouts(GemmCases& cases, WeightLayout layout) {
  const bool marlin = layout == WeightLayout::marlin;
  const char* name = marlin ? "Marlin" : "Wna16";
  Spec spec = plain_gemm;
  spec.weight_layout = layout;
  spec.intermediate = marlin ? 192 : 136;
  for (int turn = 0; const WeightFormat format : {WeightFormat::int4, WeightFormat::int8}) {
    spec.weights = format;
    for (const int group : {32, 64, 128, 0}) {
      spec.group_size = group;
      spec.hidden = group == 128 ? 384 : marlin || group == 64 ? 320 : 224;
      spec.zero_points = (turn + turn / 4) % 2 == 0;
      spec.gate_up_bias = turn % 3 == 0;
      spec.dtype = turn / 2 % 2 == 0 ? DType::fp16 : DType::bf16;
      spec.scale_dtype = turn == 6 ? DType::fp16 : spec.dtype;
      spec.act_order = turn == 1 || turn == 4;
      std::vector<Kernels> sampled;
      if (turn == 0 || turn == 7) sampled = {marlin == (turn == 0) ? wgmma : stream};
      cases.add(fmt::format("{}Group{}", name, group), spec, sampled);
      ++turn;
    }
    if (!marlin) continue;
    Spec shard = spec;
    shard.group_size = 128;
    shard.act_order = shard.indexed_groups = true;
    cases.add("MarlinIndexedGroups", shard, {stream});
  }
  spec.weights = WeightFormat::int4;
  spec.hidden = spec.group_size = 128;
  cases.add(fmt::format("{}OneGroup", name), spec);
  // Long enough that every ring of stages goes round. The rows' scales and zeros start at different places in a word.
  spec.experts = 3;
  for (const int groups : {16, 18, 17}) {
    spec.hidden = 128 * groups;
    spec.zero_points = groups != 17;
    cases.add(fmt::format("{}Deep{}", name, groups), spec);
  }
  spec.hidden = 256;
  spec.activation = Activation::silu;
  spec.dtype = spec.scale_dtype = DType::bf16;
  cases.add(fmt::format("{}Silu", name), spec);
}

void add_marlin_floats(GemmCases& cases) {
  Spec spec = plain_gemm;
  spec.weight_layout = WeightLayout::marlin;
  spec.intermediate = 192;
  spec.hidden = 384;
  for (const WeightFormat format : {WeightFormat::mxfp4, WeightFormat::nvfp4, WeightFormat::fp8_group}) {
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      spec.weights = format;
      spec.dtype = spec.scale_dtype = dtype;
      spec.gate_up_bias = dtype == DType::bf16;
      spec.group_size = dtype == DType::bf16 ? 128 : 0;
      std::vector<Kernels> sampled;
      if (dtype == DType::bf16) sampled = {format == WeightFormat::nvfp4 ? wgmma : stream};
      cases.add(dtype == DType::bf16 ? "MarlinInBf16" : "MarlinInFp16", spec, sampled);
    }
  }
}

}  // namespace

void check_gemm(const Layer& layer) {
  layer.program.spec.layout == Layout::tokens ? check_gemm_of_slots(layer) : check_gemm_of_counted_rows(layer);
}

void add_gemm_cases(Table& table) {
  GemmCases cases(table);
  add_own_layouts(cases);
  add_foreign_layouts(cases, WeightLayout::marlin);
  add_foreign_layouts(cases, WeightLayout::wna16);
  add_marlin_floats(cases);
  if (table.is_sample) return;
  // Enough slots for the sort to take several blocks and launches.
  constexpr Spec many{
      .experts = 40, .top_k = 4, .hidden = 64, .intermediate = 32, .activation = Activation::none, .gemm_only = true};
  table.add("GemmManyTokens", many, 2100, sorting_families, check_gemm);
}

}  // namespace moejit::cases
