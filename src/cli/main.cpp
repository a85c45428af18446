#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "cli/commands.h"
#include "cli/text.h"
#include "core/format.h"
#include "samebits/device.h"

namespace samebits::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error("cannot write the output: " + std::generic_category().message(errno));
  }
}

namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

// Every message passes through here, so none of what they quote can command the terminal.
int complain(std::string_view message, int status) {
  std::fputs(formatted("samebits: {}\n", printable(message)).c_str(), stderr);
  return status;
}

// The command that pip installs runs these itself, and starts this program for the rest.
void add_python_command(CLI::App& app, const std::string& name, const std::string& description) {
  app.add_subcommand(name, description)->allow_extras()->callback([name] {
    throw CLI::ValidationError(name, "only the command that `pip install` makes has this");
  });
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Tensor-parallel layers with the same bits on any batch, world size and device.",
               "samebits");
  app.set_version_flag("--version", formatted("samebits {}", version()));
  app.require_subcommand(0, 1);
  add_run_command(app);
  add_reduce_norm_command(app);
  add_check_command(app);
  add_info_command(app);
  add_python_command(app, "verify", "Check a server's completions against a model");
  add_python_command(app, "diff", "Find where two traces first differ");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);  // --help or --version
    return complain(formatted("{}; see --help", error.what()), kBadUsage);
  }
  if (app.get_subcommands().empty()) print(app.help());
  return 0;
}

}  // namespace
}  // namespace samebits::cli

int main(int argc, char** argv) {
  using namespace samebits::cli;
  // Ranks that share a GPU run side by side only if their streams have queues of their own.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  try {
    return parse_and_run(argc, argv);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", kFailure);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailure);
  }
}
