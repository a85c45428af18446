#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "cli/mapped_file.h"
#include "samebits/view.h"

namespace samebits::cli {

// Throws "cannot use <path>: <reason>".
[[noreturn]] void refuse_file(const std::string& path, const std::string& reason);
void refuse_lfs_pointer(const std::string& path, std::string_view contents);

// A safetensors file: 8 bytes that give the length of a JSON header, the header, then the data.
// Nothing in it is trusted.
class Safetensors {
 public:
  struct Entry {
    std::string dtype;
    std::vector<std::uint64_t> shape;
    std::vector<std::uint64_t> offsets;  // where it starts and ends in the data
  };

  explicit Safetensors(std::string path);

  const std::map<std::string, Entry>& entries() const { return entries_; }

  // One of those, of bf16, fp16, fp32 or e4m3. It points into the file, and may be unaligned.
  ConstView tensor(const std::string& name) const;

 private:
  [[noreturn]] void refuse(const std::string& reason) const;
  std::string_view header() const;

  std::string path_;
  MappedFile file_;
  std::string_view data_;
  std::map<std::string, Entry> entries_;
};

}  // namespace samebits::cli
