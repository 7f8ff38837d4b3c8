// Scales or zeros that are stored line by line, as wna16 has them, in shared memory.
#pragma once

#include "parts/layer.hpp"

namespace moejit::device {

/// `Window` adjacent terms from each of `Lines` lines of `Groups`. The smallest copy is a word, so it holds the words
/// in which they lie.
template <class Term, int Lines, int Groups, int Window>
class TermRuns {
  static constexpr u32 per_word = 4 / sizeof(Term);
  static constexpr u32 words = words_of_run(Window, Groups, per_word);

 public:
  static constexpr int copies = Lines * words;

  /// Makes copy `i`, of the window from `first_group` on. Only the first `lines` of `array` exist.
  MOEJIT_DEVICE void copy(u32 i, const Term* array, u32 first_group, int lines) {
    const u32 line = i / words;
    const u32 word = (line * Groups + first_group) / per_word + i % words;
    const bool inside = (Groups % Window == 0 && is_aligned) || word * per_word < (line + 1) * Groups;
    ptx::copy_word_async(&words_[0][0] + i, reinterpret_cast<const u32*>(array) + word,
                         inside && static_cast<int>(line) < lines);
  }

  /// `group` counts from the start of the line.
  [[nodiscard]] MOEJIT_DEVICE u32 at(u32 line, u32 group) const {
    const u32 skipped = is_aligned ? 0 : (line * Groups + group / Window * Window) % per_word;
    return reinterpret_cast<const Term*>(words_[line])[skipped + group % Window];
  }

 private:
  static constexpr bool is_aligned = Groups % per_word == 0 && Window % per_word == 0;
  u32 words_[Lines][words];
};

}  // namespace moejit::device
