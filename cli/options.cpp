#include "cli/options.hpp"

#include <charconv>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/quantization.hpp"
#include "runtime/spec_text.hpp"

namespace moejit::cli {
namespace {

using Fields = std::map<std::string, std::string>;

template <class T>
T parse(const std::string& flag, const std::string& text) {
  if constexpr (std::is_enum_v<T>) {
    return codegen::parse_name<T>(flag, text);
  } else if constexpr (std::is_same_v<T, bool>) {
    const std::string word = models::lower_case(text);
    if (word != "true" && word != "false" && word != "1" && word != "0") {
      throw Failure(Fault::invalid_argument, "{} is '{}'; use true, false, 1 or 0", flag, text);
    }
    return word == "true" || word == "1";
  } else {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size()) {
      throw Failure(Fault::invalid_argument, "{} is '{}'; it must be a 32-bit {}", flag, text,
                    std::is_integral_v<T> ? "integer" : "floating-point number");
    }
    return value;
  }
}

/// On the command line native weights go by their dtype's name, so `--weights fp16` sets two fields.
Fields with_native_weights_spelled_out(Fields fields) {
  if (!fields.contains("weights")) return fields;
  std::string& weights = fields["weights"];
  weights = models::lower_case(weights);
  if (weights != "bf16" && weights != "fp16") return fields;
  const std::string& dtype = fields.try_emplace("dtype", weights).first->second;
  if (codegen::name_of(parse<DType>("--dtype", dtype)) != weights) {
    throw Failure(Fault::invalid_argument, "--weights is {} but --dtype is {}; 16-bit weights have the layer's dtype",
                  weights, dtype);
  }
  weights = "native";
  return fields;
}

/// Resets what the model set and the flags have made meaningless. What a flag sets stays, to be refused.
void drop_leftovers(const Fields& fields, models::Layer& layer) {
  Spec& spec = layer.spec;
  const auto reset_unless = [&]<class T>(bool applies, const char* field, T Spec::*member) {
    if (applies || fields.contains(field)) return;
    spec.*member = Spec{}.*member;
    layer.sources.erase(field);
  };
  using enum Activation;
  const bool has_alpha = spec.activation == swiglu_oai;
  reset_unless(has_alpha, "activation_alpha", &Spec::activation_alpha);
  reset_unless(has_alpha || spec.activation == swiglu_clamp || spec.activation == swiglu_step, "activation_limit",
               &Spec::activation_limit);
  reset_unless(codegen::is_gated(spec), "interleaved", &Spec::interleaved);
  reset_unless(!spec.gemm_only, "router", &Spec::router);
  reset_unless(!spec.gemm_only, "groups", &Spec::groups);
  reset_unless(!spec.gemm_only, "top_groups", &Spec::top_groups);
  reset_unless(!spec.gemm_only, "routed_scale", &Spec::routed_scale);
  reset_unless(!spec.gemm_only, "hash_routing", &Spec::hash_routing);
  reset_unless(!spec.gemm_only, "down_bias", &Spec::down_bias);
  reset_unless(!spec.gemm_only, "shared_intermediate", &Spec::shared_intermediate);
  reset_unless(spec.shared_intermediate != 0, "shared_gate", &Spec::shared_gate);
}

void apply(const Fields& given, models::Layer& layer) {
  const Fields fields = with_native_weights_spelled_out(given);
  // What the model says of its own format does not hold for another.
  const WeightFormat weights = fields.contains("weights")
                                   ? parse<WeightFormat>("--weights, when not bf16 or fp16,", fields.at("weights"))
                                   : layer.spec.weights;
  if (weights != layer.spec.weights) {
    models::set_format(layer, {weights, "--weights"});
    if (layer.spec.interleaved && weights == WeightFormat::fp8_block) {
      layer.spec.interleaved = false;
      layer.sources["interleaved"] = "--weights";
    }
  }
  if (layer.left_out && fields.contains("shared_intermediate")) {
    layer.spec.shared_gate = layer.left_out->gated;
    if (layer.spec.shared_gate) layer.sources["shared_gate"] = "--shared-intermediate";
    layer.left_out.reset();
  }
  codegen::for_each_field(layer.spec, [&]<class T>(std::string_view name, T& value) {
    const std::string field(name);
    if (!fields.contains(field)) return;
    value = parse<T>(runtime::flag_of(field), fields.at(field));
    layer.sources[field] = runtime::flag_of(given.contains(field) ? field : "weights");
  });
  if (weights == WeightFormat::fp8_group && !fields.contains("scale_dtype")) layer.spec.scale_dtype = layer.spec.dtype;
  drop_leftovers(fields, layer);
}

models::Model blank_model(const Fields& fields) {
  std::vector<std::string> missing;
  for (const char* field : {"experts", "top_k", "hidden", "intermediate"}) {
    if (!fields.contains(field)) missing.push_back(runtime::flag_of(field));
  }
  if (!missing.empty()) {
    throw Failure(Fault::invalid_argument, "name a preset, a config.json or its folder, or else give {}",
                  fmt::join(missing, ", "));
  }
  return {.name = "custom", .model_type = {}, .layers = {models::Layer{}}};
}

/// With `--weights`, a checkpoint's own format need not be one that moejit has.
models::Model named_model(const std::string& name, const Fields& fields) {
  try {
    return models::find_model(name);
  } catch (const Failure& failure) {
    std::error_code ignored;
    if (!fields.contains("weights") || !std::filesystem::exists(name, ignored)) throw;
    models::Model model = models::read_model(name, models::Quantization::ignored);
    if (with_native_weights_spelled_out(fields).at("weights") != "native") {
      warn("the group size, zero points and the rest of the format come from flags alone, since {}", failure.what());
    }
    return model;
  }
}

/// The layers of so many ranks, counted from the options' own.
std::vector<models::Model> resolve_ranks(const ModelOptions& options, int tp_ranks, int ep_ranks) {
  std::vector<models::Model> found;
  found.reserve(options.names.size());
  for (const std::string& name : options.names) found.push_back(named_model(name, options.fields));
  if (found.empty()) found.push_back(blank_model(options.fields));
  for (models::Model& model : found) {
    std::vector<models::Layer> layers;
    for (models::Layer& whole : model.layers) {
      apply(options.fields, whole);
      for (std::int64_t i = 0; i < std::int64_t{tp_ranks} * ep_ranks; ++i) {
        models::Shard rank = options.shard;
        rank.tp_rank += static_cast<int>(i % tp_ranks);
        rank.ep_rank += static_cast<int>(i / tp_ranks);
        models::Layer& layer = layers.emplace_back(models::shard(whole, rank));
        if (!options.fields.contains("shared_intermediate")) {
          models::leave_out_refused_shared_expert(layer);
        } else if (layer.left_out) {
          throw Failure(Fault::invalid_argument,
                        "--shared-intermediate is {}, and {} equal parts of it would cut a scale block; give 0, or use "
                        "fewer ranks",
                        whole.spec.shared_intermediate, std::int64_t{rank.tp} * rank.ep);
        }
        codegen::check_spec(layer.spec);
      }
    }
    model.layers = models::distinct(std::move(layers));
  }
  return found;
}

}  // namespace

std::vector<models::Model> resolve(const ModelOptions& options) { return resolve_ranks(options, 1, 1); }

std::vector<models::Model> resolve_every_rank(const ModelOptions& options) {
  // All tensor-parallel ranks after the first have one Spec.
  return resolve_ranks(options, options.names_tp_rank ? 1 : std::clamp(options.shard.tp, 1, 2),
                       options.names_ep_rank ? 1 : std::max(options.shard.ep, 1));
}

std::string layer_name(const models::Model& model, std::size_t layer) {
  return model.layers.size() == 1 ? model.name : fmt::format("{}#{}", model.name, layer + 1);
}

Spec unchecked_spec(const ModelOptions& options) {
  models::Layer layer;
  apply(options.fields, layer);
  return layer.spec;
}

runtime::Settings settings_of(const KernelOptions& options) {
  runtime::Settings settings = runtime::settings_from_environment();
  if (!options.cache.empty()) settings.set_cache_dir(options.cache);
  settings.no_compile |= options.no_compile;
  settings.log = [other = settings.log](LogLevel level, std::string_view message) {
    level == LogLevel::warning ? warn("{}", message) : other(level, message);
  };
  return settings;
}

}  // namespace moejit::cli
