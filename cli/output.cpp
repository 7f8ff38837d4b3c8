#include "cli/output.hpp"

#include <nlohmann/json.hpp>

#include "cli/csv.hpp"
#include "codegen/names.hpp"

namespace moejit::cli {

Json to_json(const Spec& spec) {
  Json fields;
  codegen::for_each_field(spec, [&]<class T>(std::string_view name, const T& value) {
    Json& field = fields[std::string(name)];
    if constexpr (std::is_enum_v<T>) {
      field = codegen::name_of(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      field = parse_number(fmt::to_string(value)).value_or(value);  // 1.702, not 1.7020000219345093
    } else {
      field = value;
    }
  });
  fields["weights"] = codegen::weights_name(spec);
  return fields;
}

void print_json(const Json& report) {
  // A path need not be UTF-8.
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace moejit::cli
