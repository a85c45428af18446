#include <gtest/gtest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);  // a queue for each rank's stream
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
