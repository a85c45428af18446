// What `samebits reduce-norm` found, and how it is printed.
#pragma once

#include <optional>
#include <string>

#include "cli/pipeline_oracle.h"

namespace samebits::cli {

struct PipelineReport {
  Pipeline pipeline;
  DeviceInfo device;
  Repeats repeats;
  PipelineResult result;
  std::optional<PipelineCheck> check;

  // Why the command has failed, if it has.
  std::optional<std::string> failure() const;
};

std::string to_table(const PipelineReport& report);
std::string to_json(const PipelineReport& report);

}  // namespace samebits::cli
