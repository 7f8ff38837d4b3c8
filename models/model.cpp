#include "models/model.hpp"

#include <algorithm>
#include <cctype>

#include "codegen/error.hpp"
#include "models/config.hpp"

namespace moejit::models {

Model read_model(const std::filesystem::path& path) {
  std::error_code ignored;  // Opening the file gives the better message
  const std::filesystem::path file = is_directory(path, ignored) ? path / "config.json" : path;
  const std::filesystem::path side_file = file.parent_path() / "hf_quant_config.json";
  try {
    const Node top = Node::read(file);
    Model model =
        read_config(top, exists(side_file, ignored) ? Node::read(side_file, "hf_quant_config.json: ") : Node());
    model.name = path.string();
    return model;
  } catch (const Failure& failure) {
    throw Failure(failure.fault(), "{}: {}", file.string(), failure.what());
  }
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::vector<Layer> distinct(std::vector<Layer> layers) {
  std::vector<Layer> joined;
  for (Layer& layer : layers) {
    const auto same = std::ranges::find(joined, layer.spec, &Layer::spec);
    if (same == joined.end()) {
      joined.push_back(std::move(layer));
      continue;
    }
    std::vector<int> indices;
    std::ranges::set_union(same->indices, layer.indices, std::back_inserter(indices));
    same->indices = std::move(indices);
  }
  return joined;
}

}  // namespace moejit::models
