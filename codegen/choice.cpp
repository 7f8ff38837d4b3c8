#include "codegen/choice.hpp"

#include <algorithm>
#include <bit>

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

/// Collects configs in order of preference, and drops the illegal and the repeated.
class Chooser {
 public:
  Chooser(const Spec& spec, const Target& target, int tokens, std::size_t wanted)
      : spec_(spec), target_(target), tokens_(tokens), wanted_(wanted) {
    if (tokens <= 8) offer_few();
    if (rows_per_expert() > 24 || spec.batch_invariant) offer_wgmma();
    offer_stream();
    offer_wgmma();
  }

  std::vector<Config> take() { return std::move(configs_); }

 private:
  void offer(const Config& config) {
    if (configs_.size() < wanted_ && std::ranges::find(configs_, config) == configs_.end() &&
        !why_illegal(spec_, target_, config, tokens_)) {
      configs_.push_back(config);
    }
  }

  [[nodiscard]] double rows_per_expert() const {
    return static_cast<double>(tokens_) * spec_.top_k /
           (spec_.layout == Layout::tokens ? spec_.experts : local_experts(spec_));
  }

  void offer_few() {
    const int tokens = static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens_)));
    for (const int stages : {3, 2, 1}) offer({Family::few, tokens, {16, 128, 2, 8}, {16, 128, stages, 8}});
  }

  void offer_stream() {
    const double rows = rows_per_expert();
    if (rows > 64) {
      offer({Family::stream, 128, {256, 64, 3, 8}, {256, 64, 3, 8}});
      offer({Family::stream, 128, {128, 64, 3, 4}, {128, 64, 3, 4}});
    }
    if (rows > 40) offer({Family::stream, 96, {128, 64, 3, 8}, {128, 64, 3, 8}});
    const int tokens = rows <= 8 ? 16 : rows <= 20 ? 32 : 64;
    offer({Family::stream, tokens, {64, 128, 3, 2}, {128, 64, 4, 4}});
    offer({Family::stream, tokens, {128, 64, 4, 4}, {128, 64, 4, 4}});
  }

  void offer_wgmma() {
    const double rows = rows_per_expert();
    if (rows <= 40) offer({Family::wgmma, 64, {256, 64, 5, 8}, {256, 64, 5, 8}});
    offer({Family::wgmma, 176, {256, 64, 4, 8}, {256, 64, 4, 8}});
  }

  const Spec& spec_;
  const Target& target_;
  int tokens_;
  std::size_t wanted_;
  std::vector<Config> configs_;
};

}  // namespace

std::vector<int> token_ranges(int max_tokens) {
  std::vector<int> ends{1};
  while (ends.back() < max_tokens) ends.push_back(2 * ends.back());
  return ends;
}

Config default_config(const Spec& spec, const Target& target, int tokens) {
  return Chooser(spec, target, tokens, 1).take().at(0);
}

std::vector<Config> candidate_configs(const Spec& spec, const Target& target, int tokens) {
  return Chooser(spec, target, tokens, SIZE_MAX).take();
}

}  // namespace moejit::codegen
