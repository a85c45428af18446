// What the subcommands' flags have in common.
#pragma once

#include <CLI/CLI.hpp>
#include <limits>
#include <optional>
#include <string>

#include "cli/arguments.h"
#include "core/format.h"

namespace samebits::cli {

// Adds a flag whose text goes to `take`.
template <class Take>
CLI::Option* add_value(CLI::App& command, const std::string& flag, const std::string& placeholder,
                       const std::string& help, const Take& take) {
  return command.add_option_function<std::string>(flag, take, help)->type_name(placeholder);
}

// `names` may have aliases, after commas.
template <class Size>
CLI::Option* add_size(CLI::App& command, const std::string& names, const std::string& help,
                      Size& size, std::int64_t most = std::numeric_limits<std::int64_t>::max(),
                      std::int64_t least = 1) {
  return add_value(command, names, "INT", help, [=, &size](const std::string& text) {
    size = static_cast<std::int64_t>(parse_integer(names, text, least, most));
  });
}

inline void add_eps(CLI::App& command, float& eps) {
  add_value(command, "--eps", "FLOAT", "RMSNorm's epsilon", [&](const std::string& text) {
    eps = parse_non_negative("--eps", text);
  })->default_str(formatted("{}", eps));
}

inline void add_seed(CLI::App& command, std::uint64_t& seed) {
  add_value(command, "--seed", "INT", "Seeds the inputs", [&](const std::string& text) {
    seed = parse_integer("--seed", text, 0, std::numeric_limits<std::uint64_t>::max());
  })->default_str(std::to_string(seed));
}

inline void add_device(CLI::App& command, std::optional<Device>& device) {
  add_value(command, "--device", "cpu|cuda", "Where to run (default: the GPU if there is one)",
            [&](const std::string& text) { device = parse_device(text); });
}

inline DeviceInfo chosen_device(std::optional<Device> device) {
  if (device) return device_info(*device);
  const std::vector<Device> found = devices();
  return device_info(found.size() > 1 ? found[1] : found[0]);
}

}  // namespace samebits::cli
