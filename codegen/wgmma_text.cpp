#include "codegen/wgmma_text.hpp"

#include <vector>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

/// Every width costs compile time. Narrow tiles wait for memory, so they lose little to coarser steps.
bool has_own_instructions(int tokens, int most_tokens) {
  const int step = tokens > most_tokens - 48 || most_tokens <= 64 ? 16 : 32;
  return tokens == most_tokens || (tokens % step == 0 && (most_tokens > 144 ? 2 : 3) * tokens >= most_tokens);
}

std::string numbered(fmt::format_string<int&> pattern, int first, int count, std::string_view separator = ",") {
  std::string text;
  for (int i = first; i < first + count; ++i) text.append(i > first ? separator : "").append(fmt::format(pattern, i));
  return text;
}

/// A descriptor's address never carries into its high word.
std::string advanced(std::string_view descriptor, std::string_view step) {
  return fmt::format("mov.b64 {{low, high}}, {0}; add.u32 low, low, {1}; mov.b64 {0}, {{low, high}};", descriptor,
                     step);
}

std::string quoted(const std::vector<std::string>& lines) {
  return fmt::format("\"{}\"", fmt::join(lines, "\\n\"\n  \""));
}

/// One width, since the weights take the side that could vary.
std::string byte_definition(const Spec& spec) {
  const bool integers = spec.weights == WeightFormat::int8_w8a8;
  std::vector<std::string> lines{"{ .reg .b64 a, b; .reg .b32 low, high; mov.b64 a, %64; mov.b64 b, %65;",
                                 "wgmma.fence.sync.aligned;"};
  for (int step = 0; step < 4; ++step) {
    if (step > 0) lines.insert(lines.end(), {advanced("a", "2"), advanced("b", "2")});
    lines.push_back(fmt::format("wgmma.mma_async.sync.aligned.m64n128k32.{} {{{}}}, a, b, {:d}{};",
                                integers ? "s32.s8.s8" : "f32.e4m3.e4m3", numbered("%{}", 0, 64), step > 0,
                                integers ? "" : ", 1, 1"));
  }
  lines.emplace_back("wgmma.commit_group.sync.aligned; }");
  return fmt::format("MOEJIT_DEFINE_BYTE_WGMMA({},\n  {},\n  {})\n", name_of(integers ? DType::int8 : DType::e4m3),
                     quoted(lines), numbered("\"=r\"(d[{}])", 0, 64));
}

std::string sums_definition(int most_tokens) {
  return fmt::format(
      "MOEJIT_DEFINE_WGMMA_SUMS({},\n  \"{}\",\n  \"{}\",\n  {},\n  {})\n", most_tokens,
      numbered("mov.b32 sum{}, 0;", 0, most_tokens, " "), numbered("mov.b32 %{0}, sum{0};", 0, most_tokens, " "),
      numbered("\"=f\"(sums[0][{}])", 0, most_tokens / 2), numbered("\"=f\"(sums[1][{}])", 0, most_tokens / 2));
}

/// For 16-bit products, of two blocks of weights.
class WgmmaWriter {
 public:
  WgmmaWriter(const Spec& spec, int most_tokens)
      : packed_(is_packed(spec)),
        transposed_(spec.transposed),
        mixes_(spec.transposed && spec.shared_intermediate > 0),
        type_(spec.dtype),
        most_tokens_(most_tokens) {}

  [[nodiscard]] std::string definition() const {
    std::vector<std::string> lines{"{ .reg .b64 a0, a1, b; .reg .b32 low, high; .reg .pred accumulate;",
                                   "mov.b64 b, %0; setp.ne.b32 accumulate, %2, 0;"};
    if (loops()) lines.emplace_back(".reg .u32 left; mov.u32 left, 4;");
    if (!packed_) lines.emplace_back("mov.b64 a0, %3; mov.b64 a1, %4;");
    std::vector<std::string> targets;
    std::vector<std::string> widths;
    for (int tokens = 16; tokens <= most_tokens_; tokens += 16) {
      if (!has_own_instructions(tokens, most_tokens_)) continue;
      targets.resize(tokens / 16, fmt::format("n{}", tokens));
      add_width(widths, targets.back(), tokens, transposed_);
    }
    if (mixes_) add_width(widths, targets.emplace_back("along_k"), most_tokens_, false);
    if (targets.front() != targets.back())
      lines.push_back(fmt::format("widths: .branchtargets {}; brx.idx.uni %1, widths;", fmt::join(targets, ", ")));
    lines.insert(lines.end(), widths.begin(), widths.end());
    lines.emplace_back("done: }");

    return fmt::format("MOEJIT_DEFINE_{}_WGMMA({}, {},{}\n  {})\n", packed_ ? "REGISTER" : "SHARED", name_of(type_),
                       most_tokens_, packed_ ? "" : fmt::format(" {},", transposed_), quoted(lines));
  }

 private:
  static constexpr int blocks = 2;

  /// ptxas takes long over each instruction with many sums. Those run long too, which hides a loop over the four steps.
  [[nodiscard]] bool loops() const { return !packed_ && most_tokens_ > 128; }

  /// A stage's lines of 128 bytes take four instructions, each 32 bytes, or 2 descriptor units, further on.
  void add_width(std::vector<std::string>& lines, const std::string& label, int tokens, bool transposed) const {
    const auto advance = [&] {
      lines.push_back(advanced("b", "2"));
      for (int block = 0; !packed_ && block < blocks; ++block) {
        lines.push_back(advanced(fmt::format("a{}", block), transposed ? "128" : "2"));
      }
    };
    lines.push_back(fmt::format("{}: {}wgmma.fence.sync.aligned;", label, loops() ? R"(.pragma \"nounroll\"; )" : ""));
    for (int step = 0; step < (loops() ? 1 : 4); ++step) {
      if (step > 0) advance();
      for (int block = 0; block < blocks; ++block) lines.push_back(instruction(tokens, step, block, transposed));
    }
    lines.emplace_back("wgmma.commit_group.sync.aligned;");
    if (loops()) {
      advance();
      lines.push_back(
          fmt::format("sub.u32 left, left, 1; setp.ne.u32 accumulate, left, 0; @accumulate bra.uni {};", label));
    }
    lines.emplace_back("bra.uni done;");
  }

  [[nodiscard]] std::string instruction(int tokens, int step, int block, bool transposed) const {
    const char* types = type_ == DType::bf16 ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16";
    const std::string weights =
        packed_ ? "{" + numbered("%{}", 3 + 16 * block + 4 * step, 4) + "}" : fmt::format("a{}", block);
    const char* accumulate = step > 0 ? "1" : "accumulate";
    // The operands' signs, and for those in shared memory whether they are transposed
    const std::string options = packed_ ? ", 1, 1, 0" : fmt::format(", 1, 1, {:d}, 0", transposed);
    return fmt::format("wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, {}, b, {}{};", tokens, types,
                       numbered("sum{}", block * most_tokens_ / 2, tokens / 2), weights, accumulate, options);
  }

  bool packed_;
  bool transposed_;
  bool mixes_;  // A shared expert beside transposed ones lies along K
  DType type_;
  int most_tokens_;
};

}  // namespace

std::string wgmma_definition(const Spec& spec, int most_tokens) {
  return is_bytewise(spec) ? byte_definition(spec)
                           : sums_definition(most_tokens) + WgmmaWriter(spec, most_tokens).definition();
}

}  // namespace moejit::codegen
