#include "cli/checkpoint.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestIndex = 100'000'000;  // as for a file's header
constexpr int kDeepestIndex = 16;

// Each tensor's file, relative to the index.
std::map<std::string, std::string> weight_map(const std::string& index) {
  using Json = nlohmann::json;
  const MappedFile file(index);
  const std::string_view text = file.bytes();
  if (text.size() > kLargestIndex)
    refuse_file(index, "it is over the limit of 100 MB for an index");
  refuse_lfs_pointer(index, text);
  try {
    const Json json = Json::parse(text, [&](int depth, Json::parse_event_t, const Json&) {
      if (depth > kDeepestIndex) refuse_file(index, "it is nested too deeply");
      return true;
    });
    return json.at("weight_map");
  } catch (const Json::parse_error& error) {
    refuse_file(index, formatted("it is not valid JSON in UTF-8, at byte {}", error.byte));
  } catch (const Json::exception&) {
    refuse_file(index,
                "it has no \"weight_map\" from tensors to files; name "
                "model.safetensors.index.json, or the model's folder");
  }
}

}  // namespace

Checkpoint::Checkpoint(std::string path) : path_(std::move(path)) {
  std::error_code ignored;  // reading it will say what is wrong
  if (fs::is_directory(path_, ignored)) {
    add_folder(path_);
  } else if (path_.ends_with(".json")) {
    add_index(path_);
  } else {
    add_file(path_);
  }
  if (paths_.empty()) refuse_file(path_, "it has no tensors");
}

// The first two are those that transformers would load.
void Checkpoint::add_folder(const fs::path& folder) {
  std::set<fs::path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error))
    found.insert(entry.path().filename());
  if (error) refuse_file(path_, error.message());
  if (found.contains("model.safetensors")) return add_file(folder / "model.safetensors");
  if (found.contains("model.safetensors.index.json"))
    return add_index(folder / "model.safetensors.index.json");
  for (const fs::path& name : found) {
    if (name.extension() == ".safetensors" && !name.native().starts_with('.'))
      add_file(folder / name);
  }
  if (files_.empty()) refuse_file(path_, "the directory has no .safetensors file");
}

void Checkpoint::add_index(const fs::path& index) {
  for (const auto& [name, text] : weight_map(index)) {
    const fs::path relative = fs::path(text).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      refuse_file(index, formatted("it puts {} in {}, which is outside its folder", in_quotes(name),
                                   in_quotes(text)));
    }
    paths_[name] = index.parent_path() / relative;
  }
}

void Checkpoint::add_file(const std::string& path) {
  for (const auto& [name, entry] : file(path).entries()) {
    const auto [earlier, is_new] = paths_.try_emplace(name, path);
    if (is_new) continue;
    refuse_file(path_, formatted("both {} and {} have {}; name one of them",
                                 in_quotes(earlier->second), in_quotes(path), in_quotes(name)));
  }
}

const Safetensors& Checkpoint::file(const std::string& path) {
  return files_.try_emplace(path, path).first->second;
}

const Safetensors& Checkpoint::file_with(const std::string& name) {
  const auto found = paths_.find(name);
  if (found == paths_.end()) {
    std::vector<std::string> names;
    names.reserve(paths_.size());
    for (const auto& [known, path] : paths_) names.push_back(known);
    names = nearest_names(name, names);
    for (std::string& near : names) near = in_quotes(near);
    refuse_file(path_, formatted("it has no tensor {}; the nearest names are {}", in_quotes(name),
                                 fmt::join(names, ", ")));
  }
  const Safetensors& result = file(found->second);
  if (!result.entries().contains(name)) {
    refuse_file(found->second,
                formatted("it has no tensor {}, though the index says so", in_quotes(name)));
  }
  return result;
}

ConstView Checkpoint::tensor(const std::string& name) { return file_with(name).tensor(name); }

std::string Checkpoint::to_table() {
  constexpr std::size_t kWidestColumn = 80;
  std::size_t width = 0;
  for (const auto& [name, path] : paths_)
    width = std::max(width, std::min(name.size(), kWidestColumn));
  std::string text;
  for (const auto& [name, path] : paths_) {
    const Safetensors::Entry& entry = file_with(name).entries().at(name);
    text += formatted("{:<{}}  {:<7}  [{}]\n", printable(name), width, printable(entry.dtype),
                      fmt::join(entry.shape, ", "));
  }
  return text + "\nTo run one of the matrices, add --tensor NAME.\n";
}

std::string Checkpoint::to_json() {
  using Json = nlohmann::ordered_json;
  Json tensors = Json::array();
  for (const auto& [name, path] : paths_) {
    const Safetensors::Entry& entry = file_with(name).entries().at(name);
    tensors.push_back({{"name", name}, {"dtype", entry.dtype}, {"shape", entry.shape}});
  }
  return Json{{"tensors", tensors}}.dump(2, ' ', /*ensure_ascii=*/true) + "\n";
}

}  // namespace samebits::cli
