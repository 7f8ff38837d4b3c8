#include "ops/sources.hpp"

#include <bit>
#include <numeric>

#include "codegen/spec.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::ops {
namespace {

bool is_sort(Kind kind) { return kind == Kind::align || kind == Kind::token_index; }

/// Any other field gets a value that is always valid.
Spec fields_read(Kind kind, const Spec& given) {
  Spec spec{.experts = codegen::max_experts, .top_k = 1, .hidden = 8, .intermediate = 8};
  const auto keep = [&](auto... fields) { ((spec.*fields = given.*fields), ...); };
  if (kind == Kind::top_k) {
    keep(&Spec::experts, &Spec::top_k, &Spec::router, &Spec::renormalize, &Spec::routed_scale, &Spec::groups,
         &Spec::top_groups, &Spec::hash_routing);
    if (spec.router == Router::softmax_bias) keep(&Spec::norm_floor);
    if (spec.router == Router::sparsemixer) keep(&Spec::jitter);
  } else if (is_sort(kind)) {
    keep(&Spec::experts, &Spec::local_experts, &Spec::first_expert, &Spec::expert_map);
  } else if (kind == Kind::activation) {
    keep(&Spec::activation, &Spec::activation_limit, &Spec::activation_alpha, &Spec::interleaved);
  } else {
    keep(&Spec::top_k);
  }
  codegen::check_spec(spec);
  // The layer's own limits on these three are narrower.
  if (kind >= Kind::expand) keep(&Spec::dtype, kind == Kind::activation ? &Spec::intermediate : &Spec::hidden);
  return spec;
}

// The numbers in these three functions were measured on an H100.

/// A whole warp finds a maximum soonest. Smaller teams take fewer instructions a token, which pays once the GPU is
/// full.
std::vector<Shape> top_k_shapes(const Spec& spec) {
  const int fewest_lanes = std::max({spec.top_k, spec.groups, codegen::ceil_div(spec.experts, 32)});
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(fewest_lanes)));
  const int per_lane = codegen::ceil_div(spec.experts, lanes);
  const Shape warp{.function = "route_tokens", .threads = 128, .most = 2048 + 64 * per_lane};
  // Near ties between fp32 values send all of a warp's teams the slow way.
  const Shape team{.function = warp.function, .threads = warp.threads, .lanes = lanes, .takes_fp32 = per_lane <= 8};
  if (lanes <= 2 && per_lane <= 4) return {team};
  if (lanes >= 16 || (codegen::uses_selection_bias(spec) && !team.takes_fp32)) return {warp};
  return {warp, team};
}

std::vector<Shape> sort_shapes(const Spec& spec) {
  constexpr int warps = 8;
  const int histogram_bytes = 4 * (codegen::local_experts(spec) + 1);
  return {{.function = "place_slots",
           .threads = 32 * warps,
           .shared_bytes = (warps + 4) * histogram_bytes + 32,
           .depth = 8,
           .chunks = 32,
           .most = 8192,
           .most_blocks = 256},
          {.function = "count_slots", .threads = 512, .shared_bytes = histogram_bytes, .depth = 8}};
}

std::vector<Shape> row_shapes(Kind kind, const Spec& spec) {
  const bool activates = kind == Kind::activation;
  const int width = activates ? spec.intermediate : spec.hidden;
  if (width < 1 || width > codegen::max_width) {
    throw Failure(Fault::invalid_argument, "{} is {}; it must be from 1 to {}", activates ? "intermediate" : "hidden",
                  width, codegen::max_width);
  }
  if (!codegen::is_known(spec.dtype) || (kind != Kind::expand && spec.dtype > DType::fp32)) {
    throw Failure(Fault::invalid_argument, "dtype is {}; use bf16, fp16 or fp32", codegen::name_of(spec.dtype));
  }
  const auto element_bytes = static_cast<int>(runtime::size_of(spec.dtype));
  const auto shape_with = [&](int elements) {
    const int pieces = width / elements;
    const int wanted_depth = elements == 1 ? 8 : activates ? 1 : 2;
    const int depth = kind == Kind::sum ? 1 : std::min(codegen::ceil_div(pieces, 32), wanted_depth);
    // Small blocks spread a short call widest, but starting them limits a long one unless each moves about 6 KB.
    const int rows_moved = kind == Kind::sum ? spec.top_k + 1 : activates ? 2 + codegen::is_gated(spec) : 1;
    const unsigned threads = codegen::ceil_div(6144, rows_moved * depth * elements * element_bytes);
    return Shape{.function = kind == Kind::sum ? "sum_rows"
                             : activates       ? "activate_rows"
                                               : "expand_rows",
                 .threads = std::clamp(static_cast<int>(std::bit_ceil(threads)), 64, 256),
                 .depth = depth,
                 .elements = elements,
                 .piece_bytes = elements * element_bytes,
                 .pieces = pieces};
  };
  std::vector shapes{shape_with(std::gcd(width, 16 / element_bytes))};
  if (shapes[0].elements > 1) shapes.push_back(shape_with(1));
  return shapes;
}

}  // namespace

Setup setup_for(Kind kind, const Spec& spec) {
  if (!codegen::is_known(kind)) {
    throw Failure(Fault::invalid_argument, "kind is {}; use one of {}", static_cast<int>(kind),
                  fmt::join(codegen::names<Kind>, ", "));
  }
  const Spec read = fields_read(kind, spec);
  if (kind == Kind::top_k) return {kind, read, top_k_shapes(read)};
  return {kind, read, is_sort(kind) ? sort_shapes(read) : row_shapes(kind, read)};
}

codegen::Program program_for(const Setup& setup, const codegen::Target& target) {
  const auto [header, job] = setup.kind == Kind::top_k ? std::pair{"top_k", "TopKJob"}
                             : is_sort(setup.kind)     ? std::pair{"sort", "SortJob"}
                                                       : std::pair{"rows", "RowJob"};
  // Asking for one resident block stops ptxas from saving registers by putting the loads one after another.
  const std::string_view resident_blocks = setup.kind == Kind::top_k ? "" : ", 1";
  codegen::Program program{setup.spec, target, {}, {}};
  for (const Shape& shape : setup.shapes) {
    const std::string name = fmt::format("moejit_{}", shape.function);
    const std::string text = fmt::format(
        R"(#define MOEJIT_SM90_PTX {:d}
#include "ops/{}.hpp"

namespace {{
using namespace moejit;
using namespace moejit::device;
{}struct Shape {{
  static constexpr int threads = {}, shared_bytes = {}, lanes = {}, depth = {};
  static constexpr int elements = {}, piece_bytes = {}, pieces = {}, chunks = {};
}};
}}

extern "C" __global__ void __launch_bounds__(Shape::threads{}) {}(const __grid_constant__ {} job) {{
  {}<Layer, Shape>(job);
}}
)",
        target.has_dependent_launch(), header, codegen::layer_struct(setup.spec), shape.threads, shape.shared_bytes,
        shape.lanes, shape.depth, shape.elements, shape.piece_bytes, shape.pieces, shape.chunks, resident_blocks, name,
        job, shape.function);
    program.kernels.push_back(
        {.name = name, .text = text, .threads = shape.threads, .shared_bytes = shape.shared_bytes});
  }
  return program;
}

std::vector<codegen::Program> programs_for_layer(const Spec& layer, const codegen::Target& target) {
  std::vector<codegen::Program> programs;
  for (int kind = 0; kind < std::ssize(codegen::names<Kind>); ++kind) {
    programs.push_back(program_for(static_cast<Kind>(kind), layer, target));
  }
  // Engines often scale and normalise the weights themselves, and align all the experts, with or without a map.
  Spec router = layer;
  if (layer.router == Router::topk_then_softmax) router.router = Router::softmax;
  router.routed_scale = 1;
  for (const bool set : {false, true}) {
    router.renormalize = set;
    programs.push_back(program_for(Kind::top_k, router, target));
    programs.push_back(program_for(Kind::align, {.experts = layer.experts, .expert_map = set}, target));
  }
  return programs;
}

}  // namespace moejit::ops
