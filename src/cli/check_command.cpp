#include <memory>

#include "cli/arguments.h"
#include "cli/check.h"
#include "cli/commands.h"

namespace samebits::cli {
namespace {

// "cuda" is every GPU.
std::vector<Device> named_devices(std::string_view text) {
  std::vector<Device> gpus = devices();
  std::erase(gpus, Device::cpu());
  return text == "cuda" && !gpus.empty() ? gpus : std::vector{parse_device(text)};
}

}  // namespace

void add_check_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("check", "Try the seven laws on this machine");
  const auto text = std::make_shared<std::string>();
  const CLI::Option* device =
      command.add_option("--device", *text, "Only the CPU, the GPUs, or one GPU (default: all)")
          ->type_name("cpu|cuda|cuda:N");
  command.callback([text, device] {
    check_laws(device->count() > 0 ? named_devices(*text) : devices(), print);
  });
}

}  // namespace samebits::cli
