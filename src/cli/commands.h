// Each subcommand adds itself to the parser, and runs when it has been parsed. It fails by
// throwing.
#pragma once

#include <CLI/CLI.hpp>
#include <string_view>

namespace samebits::cli {

void add_run_command(CLI::App& app);
void add_reduce_norm_command(CLI::App& app);
void add_check_command(CLI::App& app);
void add_info_command(CLI::App& app);

// To standard output, at once. Throws if that fails, so that a full disk is not taken for success.
void print(std::string_view text);

}  // namespace samebits::cli
