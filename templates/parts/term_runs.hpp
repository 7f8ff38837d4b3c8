// Scales or zeros that are stored line by line, as wna16 has them, in shared memory.
#pragma once

#include "parts/layer.hpp"

namespace moejit::device {

/// `Window` adjacent terms from each of `Lines` lines of `Groups`. The smallest copy is a word, so what is held is the
/// words in which they lie, one for each of the `copies`.
template <class Term, int Lines, int Groups, int Window>
class TermRuns {
  static constexpr u32 per_word = 4 / sizeof(Term);
  static constexpr u32 words = words_of_run(Window, Groups, per_word);
  static constexpr bool is_aligned = Groups % per_word == 0 && Window % per_word == 0;

 public:
  static constexpr int copies = Lines * words;

  /// Makes copy `i`, of the window from `first_group` on. Only the first `lines` of `array` exist.
  static MOEJIT_DEVICE void copy(u32* held, u32 i, const Term* array, u32 first_group, int lines) {
    const u32 line = i / words;
    const u32 word = (line * Groups + first_group) / per_word + i % words;
    const bool inside = (Groups % Window == 0 && is_aligned) || word * per_word < (line + 1) * Groups;
    ptx::copy_word_async(held + i, reinterpret_cast<const u32*>(array) + word,
                         inside && static_cast<int>(line) < lines);
  }

  /// In line `line + more`, where `more` is a multiple of 4 and so only moves the address. `group` counts from the
  /// start of the line.
  static MOEJIT_DEVICE u32 at(const u32* held, u32 line, u32 more, u32 group) {
    const u32 skipped = is_aligned ? 0 : (line * Groups + group / Window * Window) % per_word;
    return (reinterpret_cast<const Term*>(held + line * words) + (skipped + group % Window))[more * words * per_word];
  }
};

}  // namespace moejit::device
