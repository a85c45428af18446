add_executable(samebits_tests
  cpp/arguments_test.cpp
  cpp/attention_test.cpp
  cpp/chain_probe_test.cpp
  cpp/collectives_test.cpp
  cpp/command_test.cpp
  cpp/environment_test.cpp
  cpp/experts_test.cpp
  cpp/faults_test.cpp
  cpp/join_test.cpp
  cpp/linear_attention_test.cpp
  cpp/linear_test.cpp
  cpp/main.cpp
  cpp/parallel_linear_test.cpp
  cpp/quantize_test.cpp
  cpp/quantized_linear_test.cpp
  cpp/reduce_norm_test.cpp
  cpp/rowwise_test.cpp
  cpp/sample_test.cpp
  cpp/stress_test.cpp
  cpp/support.cpp
  cpp/training_test.cpp
  cpp/waiting_test.cpp)
target_compile_options(samebits_tests PRIVATE -Og)  # builds sooner, and runs about as fast
target_include_directories(samebits_tests PRIVATE .)
target_link_libraries(samebits_tests PRIVATE samebits_cli samebits_internal dependency::googletest)
add_test(NAME samebits_tests COMMAND samebits_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_library(samebits_bridge MODULE bridge/bridge.cpp)
target_link_libraries(samebits_bridge PRIVATE samebits samebits_format)
