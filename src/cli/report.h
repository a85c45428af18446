// What `samebits run` found, and how it is printed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/job.h"
#include "cli/layer.h"

namespace samebits::cli {

struct Run {
  int world_size = 0;
  std::string digest;
  bool ranks_agree = true;
  double error = 0;
  double milliseconds = 0;
  std::optional<std::int64_t> wrong_row;  // against the scalar arithmetic
};

struct Report {
  Layer layer;
  DeviceInfo device;
  std::string weights;  // the file, or empty if they are seeded
  std::string tensor;
  Repeats repeats;
  std::int64_t error_rows = 0;
  std::int64_t verified_rows = 0;  // 0 without --verify
  std::vector<Run> runs;

  bool same_bits() const;
  // Why the command has failed, if it has.
  std::optional<std::string> failure() const;
};

// The table is printed as the runs finish.
std::string table_heading(const Report& report);
std::string table_line(const Report& report, const Run& run);
std::string table_ending(const Report& report);

std::string to_json(const Report& report);

}  // namespace samebits::cli
