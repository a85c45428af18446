#include <fmt/ranges.h>

#include <functional>
#include <memory>

#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/laws.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

struct Law {
  std::string_view name;
  const std::vector<Device>& devices;
  std::string_view trial;
  std::function<Verdict(Devices)> run;
};

std::string outcome(const Law& law, const Verdict& verdict) {
  if (law.devices.empty()) return "not promised on a GPU other than Hopper";
  if (!verdict.broken_by.empty()) return "BROKEN by " + verdict.broken_by;
  std::vector<std::string> names;
  names.reserve(law.devices.size());
  for (const Device device : law.devices) names.push_back(to_string(device));
  return formatted("holds on {}: {} ({} comparisons)", fmt::join(names, ", "), law.trial,
                   verdict.comparisons);
}

void check(const std::vector<Device>& all) {
  std::vector<Device> exact = all;
  std::erase_if(exact, [](Device device) { return !device_info(device).matches_cpu; });
  const auto with_cases = [](auto trial) { return std::bind_front(trial, stored_cases()); };
  const Law laws[] = {
      {"batch", all, "rows alone and batched", with_cases(try_batch_law)},
      {"rank", all, "sums on every rank, at several sizes", try_rank_law},
      {"split", all, "a layer on several world sizes", try_split_law},
      {"fusion", all, "fused steps and separate ones", with_cases(try_fusion_law)},
      {"device", exact, "the kernels and the scalar arithmetic", with_cases(try_device_law)},
      {"release", exact, "the kernels and the stored digests", with_cases(try_release_law)}};
  int number = 0;
  int broken = 0;
  for (const Law& law : laws) {
    const Verdict verdict = law.run(law.devices);
    broken += verdict.broken_by.empty() ? 0 : 1;
    print(formatted("law {} {:<8} {}\n", ++number, law.name, outcome(law, verdict)));
  }
  if (broken > 0) throw Error(formatted("{} of the {} laws do not hold here", broken, number));
}

}  // namespace

void add_check_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("check", "Try the six laws on this machine");
  const auto text = std::make_shared<std::string>();
  const CLI::Option* device =
      command.add_option("--device", *text, "Only this device (default: all)")
          ->type_name("cpu|cuda");
  command.callback([text, device] {
    check(device->count() > 0 ? std::vector{parse_device(*text)} : devices());
  });
}

}  // namespace samebits::cli
