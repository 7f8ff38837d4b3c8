// Random quantised weights in Marlin's and moe_wna16's layouts. The packing shares nothing with the reference: it
// walks memory in order and asks which weight comes next.
#pragma once

#include "tests/cases/call.hpp"

namespace moejit::cases {

class ForeignWeights {
 public:
  ForeignWeights(const Spec& spec, const Form& form);

  /// Sets the codes, the group terms and the bias.
  void store(Call& call) const;
  /// What was stored, before any packing. `k` counts packed columns.
  [[nodiscard]] double weight(int expert, int n, int k) const;
  [[nodiscard]] double bias(int expert, int n) const;

 private:
  enum class Term : int { code, zero, scale, bias };

  [[nodiscard]] std::uint64_t bits(Term term, int expert, int n, int k) const;
  [[nodiscard]] int field(Term term, int expert, int n, int k) const;
  [[nodiscard]] double scale(int expert, int n, int group) const;
  [[nodiscard]] int listed_group(int expert, int k) const;
  [[nodiscard]] std::vector<int> stored_columns(bool grouped) const;
  void append_marlin(int expert, std::vector<int>& codes, std::vector<int>& zeros) const;
  void append_wna16(int expert, std::vector<int>& codes, std::vector<int>& zeros) const;
  void store_scales(Call& call) const;
  [[nodiscard]] Tensor packed(const std::vector<int>& fields) const;

  Spec spec_;
  Form form_;
  int code_bits_;
  int groups_;
};

}  // namespace moejit::cases
