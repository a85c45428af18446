#include "cli/commands.h"
#include "cli/text.h"
#include "core/format.h"
#include "samebits/device.h"

namespace samebits::cli {
namespace {

std::string describe(const DeviceInfo& info) {
  const bool is_cpu = info.device.type == DeviceType::kCpu;
  return formatted(
      "\n{}  {}\n"
      "  instruction set  {}\n"
      "  {:<15}  {}\n"
      "  memory           {} free of {}\n"
      "  laws that hold   {}\n",
      to_string(info.device), printable(info.name), info.instruction_set,
      is_cpu ? "threads" : "multiprocessors", info.processors,
      readable_bytes(static_cast<double>(info.free_memory)),
      readable_bytes(static_cast<double>(info.total_memory)),
      info.matches_cpu
          ? "1 batch, 2 rank, 3 split, 4 fusion, 5 device, 6 release, 7 training"
          : "1 batch, 2 rank, 3 split, 4 fusion, 7 training (its tensor cores round otherwise "
            "than the CPU's model)");
}

void show_devices() {
  std::string text = formatted("samebits {}\n", version());
  const std::vector<Device> found = devices();
  for (const Device device : found) text += describe(device_info(device));
  try {
    if (found.size() == 1) device_info(Device::cuda());
  } catch (const Error& reason) {
    text += formatted("\n{}\n", printable(reason.what()));
  }
  print(text);
}

}  // namespace

void add_info_command(CLI::App& app) {
  app.add_subcommand("info",
                     "Show the devices, their instruction sets and the laws that hold there")
      ->callback(show_devices);
}

}  // namespace samebits::cli
