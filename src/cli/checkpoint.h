// The weights that `--weights` names: a safetensors file, an index of several, or a model's folder.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "cli/safetensors.h"

namespace samebits::cli {

// A file that an index names is opened only when one of its tensors is wanted.
class Checkpoint {
 public:
  explicit Checkpoint(std::string path);

  // See Safetensors::tensor. It lasts as long as this does.
  ConstView tensor(const std::string& name);

  // Every tensor's name, type and shape.
  std::string to_table();
  std::string to_json();

 private:
  void add_folder(const std::filesystem::path& folder);
  void add_index(const std::filesystem::path& index);
  void add_file(const std::string& path);
  const Safetensors& file(const std::string& path);
  const Safetensors& file_with(const std::string& name);

  std::string path_;
  std::map<std::string, std::string> paths_;  // of each tensor's file
  std::map<std::string, Safetensors> files_;
};

}  // namespace samebits::cli
