#include "models/layer_kinds.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "models/model.hpp"

namespace moejit::models {
namespace {

constexpr int sample_layers = 64;

LayerKind routed_if(bool routed) { return routed ? LayerKind::routed : LayerKind::dense; }

LayerKind kind_named(const Node& entry, const Family& family) {
  if (!entry.is_text()) return routed_if(entry.boolean());
  const std::string name = entry.word();
  if (name == "hash_moe") return LayerKind::hash_routed;
  const bool routed = name == "sparse" || name == "moe";
  if (!routed && name != "dense" && !family.mixer_layers) entry.reject("use dense, sparse, moe or hash_moe");
  return routed_if(routed);
}

/// A list with an entry for each layer, or Nemotron's string with a letter for each.
Node find_listing(const Node& config, const Family& family) {
  if (family.mixer_layers) return config.first_of({"layers_block_type", "layer_types", "hybrid_override_pattern"});
  const Node listing = config.first_of({"mlp_layer_types", "moe_layer_freq"});
  return listing.is_list() ? listing : Node();
}

std::vector<LayerKind> listed_kinds(const Node& listing, const Family& family) {
  std::vector<LayerKind> kinds;
  if (listing.is_text()) {
    for (const char letter : listing.text()) kinds.push_back(routed_if(letter == 'E'));
  } else {
    for (const Node& entry : listing.items()) kinds.push_back(kind_named(entry, family));
  }
  if (std::ssize(kinds) > max_layers) listing.reject(fmt::format("a model may have at most {} layers", max_layers));
  return kinds;
}

/// From [3, 4] or "3,4".
std::set<int> layer_numbers(const Node& node) {
  std::set<int> numbers;
  if (node.is_text()) {
    std::istringstream text(node.text());
    for (int number = 0; text >> number; text.ignore()) numbers.insert(number);
    if (!text.eof()) node.reject("it must be layer numbers with commas between them");
  } else {
    for (const Node& item : node.items()) numbers.insert(item.integer());
  }
  return numbers;
}

/// Of a value given for text and for image tokens, the first.
Node for_text(const Node& node) { return node.is_list() ? node.at(0) : node; }

std::vector<LayerKind> kinds_by_rule(const Node& config, const Family& family, int count) {
  const Node chosen_key = config.first_of({"moe_layers", "moe_layers_enum"});
  const std::set<int> chosen = layer_numbers(chosen_key);
  const std::set<int> excluded = layer_numbers(config["mlp_only_layers"]);
  const int first =
      for_text(config.first_of({"first_k_dense_replace", "moe_layer_start_index"})).count_or(family.dense_layers);
  const int last = for_text(config["moe_layer_end_index"]).count_or(-1, -1);
  // These families put experts in the last layer of each run, and DeepSeek's moe_layer_freq in the first.
  const int step =
      config.first_of({"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"}).count_or(1, 1);
  const int frequency = config["moe_layer_freq"].count_or(1, 1);
  const int hashed = family.hash_layers > 0 ? config["num_hash_layers"].count_or(family.hash_layers) : 0;

  std::vector<LayerKind> kinds;
  for (int i = 0; i < count; ++i) {
    const bool by_rule = i >= first && (last < 0 || i <= last) && (i + 1) % step == 0 && i % frequency == 0;
    const bool routed = chosen_key ? chosen.contains(i) : by_rule && !excluded.contains(i);
    kinds.push_back(routed && i < hashed ? LayerKind::hash_routed : routed_if(routed));
  }
  return kinds;
}

}  // namespace

LayerKinds read_layer_kinds(const Node& config, const Family& family) {
  const Node count_key = config.first_of({"num_hidden_layers", "n_layers"});
  const int count = count_key.count_or(sample_layers, 1);
  if (count > max_layers) count_key.reject(fmt::format("a model may have at most {} layers", max_layers));

  const Node listing = find_listing(config, family);
  LayerKinds layers{.kinds = listing ? listed_kinds(listing, family) : kinds_by_rule(config, family, count),
                    .numbered = listing || (count_key && !family.mixer_layers),
                    .hash_source = listing ? listing.key() : config["num_hash_layers"].key()};
  if (listing && count_key && !family.mixer_layers) {
    if (std::ssize(layers.kinds) < count) listing.reject(fmt::format("{} is {}", count_key.key(), count));
    layers.kinds.resize(count);  // Entries past the count are for multi-token prediction
  }
  if (std::ranges::count(layers.kinds, LayerKind::dense) == std::ssize(layers.kinds)) {
    (listing ? listing : count_key).reject("none of these layers has experts, so this is a dense model");
  }
  return layers;
}

}  // namespace moejit::models
