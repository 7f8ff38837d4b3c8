#include "cli/tune_histogram.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cli/csv.hpp"
#include "codegen/error.hpp"
#include "codegen/spec.hpp"

namespace moejit::cli {
namespace {

constexpr double largest_count = 1e18;
constexpr int max_histogram_rows = 2'000'000;  // Engines write a row for each expert of each layer on each rank

std::size_t histogram_column(const Cells& header, std::string_view name) {
  const auto is_it = [&](const std::string& cell) { return models::lower_case(cell) == name; };
  if (std::ranges::count_if(header, is_it) != 1) {
    throw Failure(Fault::invalid_argument,
                  "the header must have one column '{}', with commas between, as in 'expert,count'", name);
  }
  return std::ranges::find_if(header, is_it) - header.begin();
}

double histogram_number(const std::string& cell, std::string_view column, double most) {
  const std::optional<double> number = parse_number(cell);
  if (!number || *number < 0 || *number > most) {
    throw Failure(Fault::invalid_argument, "{} is '{}'; it must be a number from 0 to {}", column, cell, most);
  }
  return *number;
}

}  // namespace

Histogram::Histogram(std::string path) : path_(std::move(path)) {
  std::size_t columns = 0;
  std::size_t expert_column = 0;
  std::size_t count_column = 0;
  for_each_csv_row(path_, max_histogram_rows, [&](const Cells& cells) {
    if (columns == 0) {
      columns = cells.size();
      expert_column = histogram_column(cells, "expert");
      count_column = histogram_column(cells, "count");
      return;
    }
    if (cells.size() != columns) {
      throw Failure(Fault::invalid_argument, "it has {} cells, and the header has {}", cells.size(), columns);
    }
    const double id = histogram_number(cells[expert_column], "expert", codegen::max_experts - 1);
    if (id != std::floor(id)) throw Failure(Fault::invalid_argument, "expert is {}; it must be a whole number", id);
    const auto expert = static_cast<std::size_t>(id);
    counts_.resize(std::max(counts_.size(), expert + 1));
    counts_[expert] += histogram_number(cells[count_column], "count", largest_count);
  });
}

std::vector<double> Histogram::shares_of_layer(const NamedSpec& layer) const {
  if (std::ssize(counts_) > layer.spec.experts) {
    throw Failure(Fault::invalid_argument, "{} has expert {}, but those of {} are numbered from 0 to {}", path_,
                  counts_.size() - 1, layer.name, layer.spec.experts - 1);
  }
  if (const auto used = std::ranges::count_if(counts_, [](double count) { return count > 0; });
      used < layer.spec.top_k) {
    throw Failure(Fault::invalid_argument, "{} has a count above 0 for {} experts, but each token of {} chooses {}",
                  path_, used, layer.name, layer.spec.top_k);
  }
  std::vector<double> shares = counts_;
  shares.resize(layer.spec.experts);
  return shares;
}

std::vector<double> Histogram::shares_of_gemm(const Spec& gemm) const {
  std::vector<double> busiest;
  for (std::size_t first = 0; first < counts_.size(); first += gemm.experts) {
    std::vector<double> rank(counts_.begin() + static_cast<std::ptrdiff_t>(first), counts_.end());
    rank.resize(gemm.experts);
    if (std::reduce(rank.begin(), rank.end()) > std::reduce(busiest.begin(), busiest.end())) busiest = rank;
  }
  return busiest;
}

}  // namespace moejit::cli
