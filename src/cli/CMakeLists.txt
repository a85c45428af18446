# All of the command but its flags, which the tests link too. It calls the public API only.
add_library(samebits_cli STATIC
  case_memory.cpp
  cases.cpp
  check.cpp
  checkpoint.cpp
  delta_cases.cpp
  digest.cpp
  expert_cases.cpp
  job.cpp
  laws.cpp
  layer.cpp
  mapped_file.cpp
  oracle.cpp
  pipeline.cpp
  pipeline_oracle.cpp
  pipeline_report.cpp
  report.cpp
  safetensors.cpp
  seeded.cpp
  text.cpp
  training_trial.cpp)
target_include_directories(samebits_cli PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(samebits_cli PUBLIC samebits_format dependency::json dependency::xxhash)

add_executable(samebits_command
  arguments.cpp check_command.cpp info_command.cpp main.cpp reduce_norm_command.cpp run_command.cpp)
# These only parse flags, and optimizing or sanitizing the parser would take most of the build.
target_compile_options(samebits_command PRIVATE -O0 -fno-sanitize=all)
set_target_properties(samebits_command PROPERTIES OUTPUT_NAME samebits)
target_link_libraries(samebits_command PRIVATE samebits_cli samebits dependency::cli11)
