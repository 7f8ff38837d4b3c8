// The plain layer in every form that a call can take. These cases share their kernels.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

void check_token_counts(const Layer& layer) {
  for (const int tokens : {1, 2, 4, 7, 33, plain_tokens}) layer.check(layer.call(tokens));
}

void check_no_tokens(const Layer& layer) {
  Call call = layer.call(0);
  call.gate_up = call.down = {};
  EXPECT_NO_THROW(std::ignore = layer.run(call));
}

void check_table_types(const Layer& layer) {
  for (const bool supplied_ids : {false, true}) {
    for (const DType floats : {DType::bf16, DType::fp16, DType::fp32}) {
      const DType integers = floats == DType::fp16 ? DType::int32 : DType::int64;
      layer.check(
          layer.call(5, {.floats = floats, .integers = integers, .supplied_ids = supplied_ids, .padded = true}));
    }
  }
}

void check_residual(const Layer& layer) {
  Call call = layer.call(9, {.padded = true, .residual = true});
  call.chosen_ids = call.chosen_weights = {};
  const Call apart = layer.check(call);
  call.output = std::exchange(call.residual, {});
  call.residual_is_output = true;
  expect_same_bits(layer.check(call).output, apart.output, apart.output.rows);
}

void check_one_busy_expert(const Layer& layer) {
  Call call = layer.call(plain_tokens, {.supplied_ids = true});
  call.ids.fill_rows({5});
  layer.check(call);
}

/// With gates of 32 the SiLU is the identity, and every sum is a small multiple of 32 that no rounding changes.
void check_small_integers_are_exact(const Layer& layer) {
  const Spec& spec = layer.program.spec;
  Call call = layer.call(40, {.supplied_ids = true});
  call.weights.fill_rows({1});
  call.input.fill_from({-1, 0, 0, 1}, 1);
  call.gate_up.fill_from({-1, 0, 0, 0, 0, 0, 0, 1}, 2);
  call.down.fill_from({-1, 0, 0, 0, 0, 0, 0, 1}, 3);
  for (int token = 0; token < call.input.rows; ++token) call.input.set(token, 0, 1);
  for (int row = 0; row < call.gate_up.rows; ++row) {
    if (row / spec.intermediate % 2 == 1) continue;
    call.gate_up.set_row(row, {0});
    call.gate_up.set(row, 0, 32);
  }
  const Call result = layer.check(call);
  for (int row = 0; std::vector<double> & exact : call.expected()) {
    for (double& value : exact) value = std::round(value);
    ASSERT_EQ(result.output.row(row), exact) << "in row " << row;
    ++row;
  }
}

/// Long enough in both K loops that every ring of stages goes round several times, and ragged at every edge.
void add_pipeline_cases(Table& table) {
  const auto check = [](const Layer& layer) { layer.check(layer.call(layer.max_tokens)); };
  table.add("LongHidden", {.experts = 3, .top_k = 2, .hidden = 2120, .intermediate = 72}, 40, each_family_and_target,
            check);
  table.add("LongIntermediate", {.experts = 3, .top_k = 2, .hidden = 136, .intermediate = 1160, .dtype = DType::fp16},
            40, each_family, check);
  table.add("LongHidden",
            {.experts = 2, .top_k = 2, .hidden = 2880, .intermediate = 40, .weights = WeightFormat::mxfp4}, 20,
            each_family, check);
  table.add("LongIntermediate",
            {.experts = 2, .top_k = 2, .hidden = 80, .intermediate = 1424, .weights = WeightFormat::fp8_block}, 20,
            each_family, check);
  table.add("ManyTokens", {.experts = 20, .top_k = 3, .hidden = 64, .intermediate = 32}, 1100, sorting_families, check);
}

/// Every third expert gets 8 rows more than the last, so every width of MMA is used, nearly empty and half full.
void check_every_tile_height(const Layer& layer) {
  Call call = layer.call(layer.max_tokens);
  call.counts.fill([](int, int expert) { return expert % 3 == 2 ? expert / 3 * 8 + 1 : 0; });
  layer.check(call);
}

/// Experts of 1 to 5 tiles. The lone tiles are an odd number and an even one, and fewer and more than are mixed in.
void check_busy_and_lone_tiles(const Layer& layer) {
  const int tile = layer.program.config.tokens;
  for (const int lone : {0, 3, 30}) {
    Call call = layer.call(layer.max_tokens);
    call.counts.fill([&](int, int expert) {
      const std::array busy{tile + 1, 0, 2 * tile + 1, 4 * tile + 3};
      return expert % 8 == 1 && expert < 32         ? busy.at(expert / 8)
             : expert % 2 == 0 && expert < 2 * lone ? expert + 1
                                                    : 0;
    });
    layer.check(call);
  }
}

/// The same kernel, with its blocks in pairs.
void add_pair_case(Table& table, const std::string& suite, const Spec& spec, int tokens,
                   const std::function<void(const Layer&)>& check) {
  const auto layers = [=](const codegen::Target& target) {
    codegen::Config config = make_layer(spec, target, wgmma, tokens).program.config;
    config.paired = true;
    return std::vector<Layer>{
        {codegen::generate(spec, target, config, range_for(spec, config.family, tokens)), tokens}};
  };
  table.cases.push_back(
      {suite, wgmma, layers, [check](const std::vector<Layer>& found) { check(found.front()); }, spec.weights});
}

void add_pair_cases(Table& table, const Spec& sorted) {
  const auto check = [](const Layer& layer) {
    for (const int tokens : {1, 19, layer.max_tokens}) layer.check(layer.call(tokens));
  };
  Spec spec{.experts = 2, .top_k = 1, .hidden = 336, .intermediate = 144, .shared_intermediate = 80};
  add_pair_case(table, "SanitizerPairs", spec, 380, check);
  add_pair_case(table, "BusyAndLoneTilesInPairs", sorted, 2240, check_busy_and_lone_tiles);
  add_pair_case(table, "Pairs", with_format(spec, WeightFormat::fp8_block), 280, check);
  if (table.is_sample) return;
  spec.transposed = spec.interleaved = true;
  add_pair_case(table, "TransposedPairs", spec, 380, check);
  add_pair_case(table, "EveryTileHeightInPairs", sorted, 2240, check_every_tile_height);
}

/// Down blocks that share K: in tiles that reach past the last column, and with no piece left for the second block.
void add_few_pair_cases(Table& table) {
  const auto check = [](const std::vector<Layer>& layers) {
    for (const Layer& layer : layers) {
      for (const int tokens : {1, layer.max_tokens}) layer.check(layer.call(tokens));
    }
  };
  for (const WeightFormat format : {WeightFormat::native, WeightFormat::fp8_block, WeightFormat::mxfp4}) {
    const auto layers = [format](const codegen::Target& target) {
      const Spec spec = with_format(
          {.experts = 6, .top_k = 3, .hidden = 208, .intermediate = 400, .down_bias = true, .shared_intermediate = 80},
          format);
      codegen::Config config = make_layer(spec, target, few, 4).program.config;
      config.paired = true;
      const int warps = format == WeightFormat::mxfp4 ? 16 : 8;
      config.down = format == WeightFormat::native ? codegen::Tile{16, 64, 2, 4} : codegen::Tile{48, 128, 2, warps};
      return std::vector<Layer>{{codegen::generate(spec, target, config, 4), 4}};
    };
    table.cases.push_back({"SanitizerPairs", few, layers, check, format});
  }
}

void add_schedule_cases(Table& table) {
  const auto check_each = [](const std::vector<Layer>& layers) {
    for (const Layer& layer : layers) layer.check(layer.call(layer.max_tokens));
  };
  constexpr Spec sorted{.experts = 72, .top_k = 1, .hidden = 72, .intermediate = 40, .layout = Layout::sorted};
  table.add("EveryTileHeight", sorted, 2240, sorting_families, check_every_tile_height);
  add_pair_cases(table, sorted);
  add_few_pair_cases(table);
  // Each of these has wgmma instructions of its own.
  for (const WeightFormat format : {WeightFormat::int4, WeightFormat::fp8_channel}) {
    table.add("EveryTileHeight", with_format(sorted, format), 2240, {wgmma}, check_every_tile_height);
  }
  table.cases.push_back({"DefaultConfigs", stream,
                         [](const codegen::Target& target) { return default_layers(target, WeightFormat::native); },
                         check_each});
}

}  // namespace

void check_bits_ignore_stale_buffers(const Layer& layer) {
  for (const int tokens : {1, 33}) {
    Call call = layer.call(tokens);
    const Call first = layer.check(call);
    for (const unsigned char byte : {0x7F, 0x00}) {
      call.workspace_byte = byte;
      std::ranges::fill(call.output.bytes, byte);
      expect_same_bits(layer.run(call).output, first.output, first.output.rows);
    }
  }
}

void add_basic_cases(Table& table) {
  table.add("Plain", plain, plain_tokens, each_family_and_target, check_token_counts);
  table.add("NoTokens", plain, plain_tokens, each_family, check_no_tokens);
  table.add("TableTypes", plain, plain_tokens, each_family, check_table_types);
  table.add("Residual", plain, plain_tokens, each_family, check_residual);
  table.add("OneBusyExpert", plain, plain_tokens, each_family, check_one_busy_expert);
  table.add("StaleBuffers", plain, plain_tokens, each_family_and_target, check_bits_ignore_stale_buffers);
  table.add("SmallIntegers", plain, plain_tokens, each_family_and_target, check_small_integers_are_exact);
  add_pipeline_cases(table);
  add_schedule_cases(table);
  constexpr Spec sanitized{.experts = 5,
                           .top_k = 2,
                           .hidden = 328,
                           .intermediate = 72,
                           .down_bias = true,
                           .shared_intermediate = 40,
                           .zero_points = true};
  for (const WeightFormat format : {WeightFormat::native, WeightFormat::int4, WeightFormat::fp8_block}) {
    if (table.is_sample && format != WeightFormat::native) continue;
    table.add("Sanitizer", with_format(sanitized, format), plain_tokens,
              format == WeightFormat::native ? each_family_and_target : each_family, [](const Layer& layer) {
                for (const int tokens : {3, plain_tokens}) layer.check(layer.call(tokens, {.residual = true}));
              });
  }
}

}  // namespace moejit::cases
