#include "importing/jobs.hpp"

#include <deque>

#include "codegen/spec.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::importing {
namespace {

using device::Role;
using device::Stack;
using Shape = std::vector<std::int64_t>;

constexpr std::array<std::string_view, 3> role_names{"gate", "up", "down"};

template <class... Values>
void require(bool holds, fmt::format_string<Values...> message, Values&&... values) {
  if (!holds) throw Failure(Fault::invalid_argument, message, std::forward<Values>(values)...);
}

bool exists(const moejit_tensor& tensor) { return tensor.rank != 0; }
bool is_converted(const moejit_projection& given) { return exists(given.weights) || exists(given.scales); }

/// Checks one call's tensors, and makes its launches.
class Call {
 public:
  Call(const Setup& setup, const moejit_source& source, const moejit_args& layer)
      : setup_(setup), spec_(setup.spec), source_(source), layer_(layer), check_(setup.device) {
    check_experts();
    describe_outputs(spec_, setup.device, described_);
    const int width = is_shared() ? spec_.shared_intermediate : spec_.intermediate;
    slice_ = {source.first_column, width, source.full_width == 0 ? width : source.full_width};
    check_slice(spec_, slice_);
  }

  std::vector<Launch> launches() {
    const bool fused = is_converted(source_.gate_up);
    const bool gated = codegen::is_gated(spec_);
    require(!fused || !(is_converted(source_.gate) || is_converted(source_.up)),
            "gate_up is given, and so is gate or up; give them either fused or apart");
    require(fused || !exists(source_.gate_up.bias),
            "gate_up.bias is given without gate_up's weights; give them together");
    require(gated || !is_converted(source_.gate), "gate is given, but activation {} has none; give only up",
            codegen::name_of(spec_.activation));
    require(!spec_.gemm_only || !is_converted(source_.down),
            "down is given, but a gemm_only spec has one matrix; give it as up, or as gate and up");
    if (gated && (fused || is_converted(source_.gate))) add(Role::gate, fused ? source_.gate_up : source_.gate);
    if (fused || is_converted(source_.up)) add(Role::up, fused ? source_.gate_up : source_.up);
    if (is_converted(source_.down)) add(Role::down, source_.down);
    require(!launches_.empty(), "none of gate, up, gate_up and down has weights; give at least one of them");
    check_.check_overlaps();
    return std::move(launches_);
  }

 private:
  [[nodiscard]] bool is_shared() const { return source_.shared != 0; }
  [[nodiscard]] int experts() const { return std::max(source_.stacked_experts, 1); }

  void check_experts() const {
    require(!is_shared() || spec_.shared_intermediate > 0, "shared is set, but the spec's shared_intermediate is 0");
    const int held = is_shared() ? 1 : codegen::local_experts(spec_);
    require(source_.stacked_experts >= 0 && source_.first_expert >= 0 && source_.first_expert <= held - experts(),
            "first_expert is {} and stacked_experts is {}; they must lie within this rank's {} {} experts",
            source_.first_expert, source_.stacked_experts, held, is_shared() ? "shared" : "routed");
  }

  [[nodiscard]] std::string_view name_of(const moejit_projection& given) const {
    return &given == &source_.gate   ? "gate"
           : &given == &source_.up   ? "up"
           : &given == &source_.down ? "down"
                                     : "gate_up";
  }

  /// Each tensor is admitted once, however many launches use it.
  device::u8* admit(const moejit_tensor& tensor, runtime::Wanted wanted) {
    if (std::ranges::find(admitted_, &tensor) == admitted_.end()) {
      wanted.name = names_.emplace_back(wanted.name);
      wanted.contiguous = true;
      check_.admit(tensor, wanted);
      admitted_.push_back(&tensor);
    }
    return static_cast<device::u8*>(tensor.data);
  }

  Stack input(const moejit_projection& given, moejit_tensor moejit_projection::*member, std::string_view field,
              Form form, bool required = true) {
    const moejit_tensor& tensor = given.*member;
    const std::string name = fmt::format("{}.{}", name_of(given), field);
    require(!exists(tensor) || !form.dtypes.empty(),
            "{} is given, but this spec and kind of checkpoint have none; leave it out", name);
    if (!exists(tensor) && (!required || form.dtypes.empty())) return {};
    const std::int64_t rows = form.shape.size() > 1 ? form.shape.front() : 1;
    if (source_.stacked_experts > 0) form.shape.insert(form.shape.begin(), experts());
    const bool vectorized = member == &moejit_projection::weights && codegen::is_bytewise(spec_);
    device::u8* data =
        admit(tensor, {.name = name, .shape = form.shape, .dtypes = form.dtypes, .vectorized = vectorized});
    const std::int64_t expert_bytes = bytes_of(tensor) / experts();
    return {data, expert_bytes, expert_bytes / rows};
  }

  Stack output(moejit_tensor moejit_args::*member, std::string_view field) {
    const moejit_tensor& wanted = described_.*member;
    if (!exists(wanted)) return {};
    device::u8* data = admit(layer_.*member, {.name = fmt::format("layer.{}{}", is_shared() ? "shared_" : "", field),
                                              .shape = runtime::shape_of(wanted),
                                              .dtypes = std::array{static_cast<DType>(wanted.dtype)},
                                              .vectorized = wanted.dtype != MOEJIT_FP32,
                                              .written = true});
    return Stack{data, bytes_of(wanted) / (is_shared() ? 1 : codegen::local_experts(spec_)), 0}.from(
        source_.first_expert);
  }

  Stack group_index(const moejit_projection& given) {
    const bool may_have_one = codegen::packing_of(spec_).is_integer() && setup_.checkpoint != Checkpoint::awq;
    const int depth = &given == &source_.down ? slice_.full_width : spec_.hidden;
    require(!spec_.act_order || exists(given.group_index),
            "{}.group_index is missing; with act_order, each projection needs its own, and gate and up also need "
            "gate's and down's",
            name_of(given));
    return input(given, &moejit_projection::group_index, "group_index",
                 may_have_one ? Form{{depth}, {DType::int32}} : Form{}, false);
  }

  /// A fused projection has one, or one for each half.
  Stack global_scale(const moejit_projection& given, const device::ImportJob& job) {
    const moejit_tensor& tensor = given.global_scale;
    const bool scalars = source_.stacked_experts > 0 && tensor.rank == 1;
    const bool each_half = &given == &source_.gate_up && job.halves == 2 && !scalars &&
                           !runtime::shape_of(tensor).empty() && runtime::shape_of(tensor).back() == 2;
    Form form{scalars ? Shape{} : Shape{each_half ? 2 : 1}, {DType::fp32}};
    Stack stack = input(given, &moejit_projection::global_scale, "global_scale",
                        spec_.weights == WeightFormat::nvfp4 ? form : Form{});
    if (each_half) stack.data += job.half() * sizeof(float);
    return stack;
  }

  void add_inputs(const moejit_projection& given, device::ImportJob& job) {
    const bool fused = &given == &source_.gate_up && job.halves == 2;
    const bool packed = codegen::is_packed(spec_);
    require(packed || !fused || job.full_width % device::scale_block == 0,
            "gate_up is fused, but full_width is {}, so a block of {} may span both; give gate and up apart",
            job.full_width, device::scale_block);
    const bool alternates = fused && job.interleaved;
    job.first_row = fused ? job.half() * (alternates ? 1 : job.full_width) : 0;
    job.row_step = alternates ? 2 : 1;

    const int rows = job.is_down() ? job.hidden : (fused ? 2 : 1) * job.full_width;
    const Forms forms = forms_of(spec_, setup_.checkpoint, rows, job.is_down() ? job.full_width : job.hidden);
    // FP8 weights that need no slicing may stay where they are.
    job.weights = input(given, &moejit_projection::weights, "weights", forms.weights, packed);
    job.scales = input(given, &moejit_projection::scales, "scales", forms.scales);
    job.scale_type = static_cast<device::Type>(given.scales.dtype);
    // GPTQ and AWQ always store zeros, and only they tell whether the weights are symmetric.
    job.zeros = input(given, &moejit_projection::zeros, "zeros", forms.zeros,
                      spec_.zero_points || setup_.checkpoint != Checkpoint::compressed_tensors);
    job.group_index = group_index(given);
    job.global_scale = global_scale(given, job);
    require(!exists(given.bias) || (packed && !job.is_down()),
            "{}.bias is given; it needs no import, so pass this rank's part of it to the layer", name_of(given));
    const bool has_bias = imports_bias(spec_) && !job.is_down() && !is_shared();
    job.bias = input(given, &moejit_projection::bias, "bias", has_bias ? Form{{rows}, {spec_.dtype}} : Form{});
  }

  void add_outputs(device::ImportJob& job) {
    const GemmTensors outputs = gemm_tensors(is_shared(), job.is_down());
    const std::string_view name = job.is_down() ? "down" : "gate_up";
    if (job.weights.exists()) job.out_weights = output(outputs.weights, name);
    job.out_scales = output(outputs.scales, fmt::format("{}_scales", name));
    if (job.bias.exists()) job.out_bias = output(&moejit_args::gate_up_bias, "gate_up_bias");
    if (!job.is_down()) job.input_order = output(&moejit_args::input_order, "input_order");
  }

  void add(Role role, const moejit_projection& given) {
    device::ImportJob job{};
    job.role = role;
    job.halves = role != Role::down && codegen::is_gated(spec_) ? 2 : 1;
    job.hidden = spec_.hidden;
    job.width = slice_.width;
    job.first_column = slice_.first_column;
    job.full_width = slice_.full_width;
    job.interleaved = spec_.interleaved && !is_shared();
    job.first_expert = is_shared() ? -1 : source_.first_expert;
    job.report = setup_.report;
    add_inputs(given, job);
    add_outputs(job);

    if (spec_.act_order) job.down_group_index = group_index(source_.down);
    if (spec_.act_order && launches_.empty() && role != Role::down) {
      job.gate_group_index = group_index(&given == &source_.up && job.halves == 2 ? source_.gate : given);
      launch(1, job.sorting_blocks(spec_.group_size), job);
    }
    launch(0, codegen::is_packed(spec_) ? job.strips() * job.pieces() : job.copying_blocks(), job);
  }

  void launch(int kernel, unsigned blocks_per_expert, const device::ImportJob& job) {
    launches_.push_back({kernel, blocks_per_expert * experts(), job});
  }

  const Setup& setup_;
  const Spec& spec_;
  const moejit_source& source_;
  const moejit_args& layer_;
  moejit_args described_ = moejit_default_args();
  Slice slice_{};
  runtime::TensorCheck check_;
  std::deque<std::string> names_;
  std::vector<const moejit_tensor*> admitted_;
  std::vector<Launch> launches_;
};

}  // namespace

std::vector<Launch> launches_for(const Setup& setup, const moejit_source& source, const moejit_args& layer) {
  return Call(setup, source, layer).launches();
}

void check_report(const Setup& setup, const device::DefectReport& report) {
  using enum device::Defect;
  if (report.defect == none) return;
  const std::string expert = report.expert < 0 ? "the shared expert" : fmt::format("expert {}", report.expert);
  const std::string_view role =
      report.defect == uneven_down_groups ? "down" : role_names.at(static_cast<int>(report.role));
  std::string reason;
  if (report.defect == zero_too_large) {
    reason = fmt::format(
        "row {} has the zero point {} + 1, which does not fit, and which loaders read as either {} or 0; convert the "
        "checkpoint to gptq_v2 with the tool that made it",
        report.place, report.value - 1, report.value);
  } else if (report.defect == zero_not_default) {
    reason = fmt::format("row {} has the zero point {}, not {}; set zero_points{}", report.place, report.value,
                         1 << (codegen::packing_of(setup.spec).code_bits() - 1),
                         setup.checkpoint <= Checkpoint::gptq_v2 ? ", or check whether it is gptq or gptq_v2" : "");
  } else if (report.defect == wrong_group) {
    reason = fmt::format("group_index puts column {} in group {}, {}", report.place, report.value,
                         setup.spec.act_order ? "unlike gate's; gate and up must have the same order"
                                              : "out of sequence; set act_order, or check group_size");
  } else {
    reason = fmt::format("group_index has a group that is out of range or does not have {} columns; check group_size",
                         setup.spec.group_size == 0 ? "all" : std::to_string(setup.spec.group_size));
  }
  throw Failure(Fault::invalid_argument, "the {} projection of {} cannot be converted exactly: {}", role, expert,
                reason);
}

}  // namespace moejit::importing
