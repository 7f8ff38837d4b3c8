#include "codegen/wgmma_text.hpp"

#include <vector>

#include "codegen/names.hpp"

namespace moejit::codegen {
namespace {

/// Every width costs compile time. Narrow tiles wait for memory, so they lose little to coarser steps.
bool has_own_instructions(int tokens, int most_tokens) {
  const int step = tokens > 128 ? 16 : 32;
  return tokens == most_tokens || (tokens % step == 0 && 3 * tokens >= most_tokens);
}

std::string numbered(fmt::format_string<int&> pattern, int first, int count) {
  std::string text;
  for (int i = first; i < first + count; ++i) text += (i > first ? "," : "") + fmt::format(pattern, i);
  return text;
}

}  // namespace

std::string wgmma_definition(DType dtype, int most_tokens) {
  const int block_sums = most_tokens / 2;
  const int input = most_tokens;  // The number of the first operand after the sums
  std::vector<std::string> targets;
  std::vector<std::string> lines;
  for (int tokens = 16; tokens <= most_tokens; tokens += 16) {
    if (!has_own_instructions(tokens, most_tokens)) continue;
    targets.resize(tokens / 16, fmt::format("n{}", tokens));
    lines.push_back(fmt::format("n{}: wgmma.fence.sync.aligned;", tokens));
    const std::array sums{numbered("%{}", 0, tokens / 2), numbered("%{}", block_sums, tokens / 2)};
    for (int k = 0; k < 4; ++k) {
      if (k > 0)
        lines.push_back(fmt::format("add.u64 a0, a0, %{0}; add.u64 a1, a1, %{0}; add.u64 b, b, 2;", input + 6));
      for (int block = 0; block < 2; ++block) {
        lines.push_back(fmt::format(
            "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, a{3}, b, {4}, 1, 1, %{5}, 0;", tokens,
            dtype == DType::bf16 ? "bf16" : "f16", sums.at(block), block, k == 0 ? "accumulate" : "1", input + 5));
      }
    }
    lines.emplace_back("wgmma.commit_group.sync.aligned; bra.uni done;");
  }
  lines.insert(lines.begin(), {fmt::format("{{ .reg .b64 a0, a1, b; mov.b64 a0, %{}; mov.b64 a1, %{}; mov.b64 b, %{};",
                                           input, input + 1, input + 2),
                               fmt::format(".reg .pred accumulate; setp.ne.b32 accumulate, %{}, 0;", input + 3),
                               fmt::format("widths: .branchtargets {}; brx.idx.uni %{}, widths;",
                                           fmt::join(targets, ", "), input + 4)});
  lines.emplace_back("done: }");
  return fmt::format("MOEJIT_DEFINE_WGMMA({}, {},\n  \"{}\",\n  {},\n  {})\n", name_of(dtype), most_tokens,
                     fmt::join(lines, "\\n\"\n  \""), numbered("\"+f\"(d[{}])", 0, block_sums),
                     numbered("\"+f\"(e[{}])", 0, block_sums));
}

}  // namespace moejit::codegen
