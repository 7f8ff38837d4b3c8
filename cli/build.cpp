#include <nlohmann/json.hpp>

#include "api/prepare.hpp"
#include "cli/commands.hpp"
#include "codegen/spec.hpp"

namespace moejit::cli {

int build(const BuildOptions& options) {
  const codegen::Target target = codegen::parse_target(options.arch, options.kernels.portable);
  const runtime::Settings settings = settings_of(options.kernels);
  const models::Model model = resolve_every_rank(options.model).front();
  for (const models::Layer& layer : model.layers) codegen::check_buildable(layer.spec, options.max_tokens);

  api::Stats total;
  for (const models::Layer& layer : model.layers) {
    const api::Stats stats = api::build_cache(layer.spec, options.max_tokens, target, settings);
    total.compiled += stats.compiled;
    total.cached += stats.cached;
    total.seconds += stats.seconds;
  }

  const std::string cache = settings.cache.writable.string();
  if (options.json) {
    print_json({{"model", model.name},
                {"arch", target.arch()},
                {"max_tokens", options.max_tokens},
                {"specs", model.layers.size()},
                {"cache", cache},
                {"compiled", total.compiled},
                {"cached", total.cached},
                {"seconds", total.seconds}});
  } else {
    fmt::print("{} for {}, up to {} tokens: {} kernels compiled, {} already cached, in {:.2f} s\nCache: {}\n",
               model.name, target.arch(), options.max_tokens, total.compiled, total.cached, total.seconds, cache);
  }
  return 0;
}

}  // namespace moejit::cli
