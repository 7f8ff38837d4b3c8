#include "cli/model_set.hpp"

#include <algorithm>

#include "codegen/error.hpp"
#include "codegen/spec.hpp"

namespace moejit::cli {
namespace {

void add_distinct(std::vector<NamedSpec>& specs, NamedSpec named) {
  const auto same = std::ranges::find(specs, named.spec, &NamedSpec::spec);
  if (same == specs.end()) {
    specs.push_back(std::move(named));
  } else {
    same->max_tokens = std::max(same->max_tokens, named.max_tokens);
  }
}

std::string sharding_text(const models::Shard& shard) {
  return (shard.tp == 1 ? "" : fmt::format(" tp{}", shard.tp)) + (shard.ep == 1 ? "" : fmt::format(" ep{}", shard.ep));
}

Spec without_router_and_shared_expert(Spec layer) {
  const Spec plain;
  layer.router = plain.router;
  layer.renormalize = plain.renormalize;
  layer.routed_scale = plain.routed_scale;
  layer.groups = plain.groups;
  layer.top_groups = plain.top_groups;
  layer.norm_floor = plain.norm_floor;
  layer.jitter = plain.jitter;
  layer.hash_routing = plain.hash_routing;
  layer.shared_intermediate = plain.shared_intermediate;
  layer.shared_gate = plain.shared_gate;
  return layer;
}

/// One model at one sharding.
std::vector<NamedSpec> layers_of(const ModelOptions& options, int max_tokens) {
  const models::Model model = resolve_every_rank(options).front();
  std::vector<NamedSpec> layers;
  for (const models::Layer& layer : model.layers) {
    codegen::check_buildable(layer.spec, max_tokens);
    layers.push_back({layer_name(model, layers.size()) + sharding_text(options.shard), layer.spec, max_tokens});
  }
  return layers;
}

void add_shardings(std::vector<NamedSpec>& layers, ModelOptions options, const ModelSet& models) {
  std::vector<std::pair<std::string, Failure>> refusals;
  for (const int tp : models.tp) {
    for (const int ep : models.ep) {
      options.shard.tp = tp;
      options.shard.ep = ep;
      try {
        for (NamedSpec& layer : layers_of(options, models.max_tokens)) add_distinct(layers, std::move(layer));
      } catch (const Failure& refusal) {
        if (std::min(tp, ep) < 1) throw;
        refusals.emplace_back(fmt::format("--tp {} --ep {}", tp, ep), refusal);
      }
    }
  }
  if (refusals.size() == models.tp.size() * models.ep.size()) throw Failure(refusals.at(0).second);
  for (const auto& [flags, refusal] : refusals) {
    warn("leaving out {} with {}: {}", options.names.empty() ? "the layer" : options.names.front(), flags,
         refusal.what());
  }
}

}  // namespace

std::vector<NamedSpec> distinct_layers(const ModelSet& models) {
  std::vector<NamedSpec> layers;
  ModelOptions one = models.model;
  if (one.names.empty()) add_shardings(layers, one, models);
  for (const std::string& name : models.model.names) {
    one.names = {name};
    add_shardings(layers, one, models);
  }
  return layers;
}

std::vector<NamedSpec> distinct_routed_experts(const std::vector<NamedSpec>& layers) {
  std::vector<NamedSpec> routed;
  for (const NamedSpec& layer : layers) {
    const Spec spec = without_router_and_shared_expert(layer.spec);
    if (std::ranges::count(layers, spec, &NamedSpec::spec) > 0 || models::why_refused(spec)) continue;
    add_distinct(routed, {layer.name + " routed experts", spec, layer.max_tokens});
  }
  return routed;
}

std::vector<NamedSpec> distinct_grouped_gemms(const std::vector<NamedSpec>& layers) {
  std::vector<NamedSpec> gemms;
  for (const NamedSpec& layer : layers) {
    if (layer.spec.gemm_only) continue;
    const std::int64_t slots = std::int64_t{layer.max_tokens} * layer.spec.top_k;
    const auto rows = static_cast<int>(std::min<std::int64_t>(slots, codegen::max_plan_tokens));
    const auto [up, down] = codegen::grouped_gemms_of(layer.spec);
    for (const auto& [which, spec] : {std::pair("up", up), std::pair("down", down)}) {
      if (!models::why_refused(spec)) add_distinct(gemms, {fmt::format("{} {} GEMM", layer.name, which), spec, rows});
    }
  }
  return gemms;
}

}  // namespace moejit::cli
