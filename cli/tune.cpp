#include <nlohmann/json.hpp>

#include "cli/gpu.hpp"
#include "codegen/spec.hpp"
#include "runtime/plan.hpp"
#include "tuning/choose.hpp"

namespace moejit::cli {

int tune(const TuneOptions& options) {
  using Json = nlohmann::ordered_json;
  std::vector<std::pair<std::string, Spec>> layers;
  for (const models::Model& model : resolve_every_rank(options.model)) {
    for (std::size_t i = 0; i < model.layers.size(); ++i) {
      const Spec& spec = model.layers[i].spec;
      codegen::check_buildable(spec, options.max_tokens);
      const bool is_new = std::ranges::none_of(layers, [&](const auto& layer) { return layer.second == spec; });
      if (is_new) layers.emplace_back(layer_name(model, i), spec);
    }
  }

  const Gpu gpu(options.kernels, {});
  if (gpu.make_compiler().store().writable().empty()) {
    throw Failure(Fault::io, "there is no writable cache for the results; name a folder with --cache");
  }
  const ModelOptions& given = options.model;
  if ((given.shard.tp > 1 && !given.names_tp_rank) || (given.shard.ep > 1 && !given.names_ep_rank)) {
    fmt::print(stderr, "Covering every rank, which makes {} to tune; --tp-rank and --ep-rank choose one rank\n",
               layers.size() == 1 ? "1 distinct layer" : fmt::format("{} distinct layers", layers.size()));
  }
  Json report = Json::array();
  std::string tables;
  for (const auto& [name, spec] : layers) {
    fmt::print(stderr, "Tuning {} on {}, for up to {} s\n", name, gpu.device.name, options.budget);
    runtime::Compiler compiler = gpu.make_compiler();
    const tuning::Choices choices =
        tuning::choose_configs(gpu.device, compiler, spec, options.max_tokens, tuning::Search::always, options.budget);
    compiler.cubins(
        runtime::sources_of(runtime::generate_ranges(spec, compiler.target(), options.max_tokens, choices.configs)));

    constexpr auto columns = "{:>8} {:>11} {:>11} {:>6}  {}\n";
    tables += fmt::format("\n{}\n", name) + fmt::format(columns, "tokens", "default_us", "tuned_us", "tried", "config");
    Json ranges = Json::array();
    for (const tuning::Record& record : choices.records) {
      const auto text = [](double us) { return us > 0 ? fmt::format("{:.1f}", us) : "-"; };
      const auto number = [](double us) { return us > 0 ? Json(us) : Json(); };
      const std::string config = codegen::to_string(record.config);
      tables += fmt::format(columns, record.tokens, text(record.default_us), text(record.tuned_us),
                            record.candidates_tried, config);
      ranges.push_back({{"tokens", record.tokens},
                        {"default_us", number(record.default_us)},
                        {"tuned_us", number(record.tuned_us)},
                        {"candidates_tried", record.candidates_tried},
                        {"config", config}});
    }
    report.push_back({{"layer", name}, {"spec", to_json(spec)}, {"ranges", ranges}});
  }

  const std::string cache = gpu.settings.cache.writable.string();
  if (options.json) {
    print_json({{"gpu", gpu.device.name}, {"cache", cache}, {"layers", report}});
  } else {
    fmt::print("Cache: {}\n{}", cache, tables);
  }
  return 0;
}

}  // namespace moejit::cli
