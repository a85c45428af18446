include(${CMAKE_CURRENT_LIST_DIR}/fetch.cmake)
find_package(Threads REQUIRED)

samebits_header_library(fmt
  HEADER fmt/format.h SUBDIRECTORY include DEBIAN libfmt-dev
  URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
target_compile_definitions(dependency::fmt INTERFACE FMT_HEADER_ONLY)

samebits_header_library(cli11
  HEADER CLI/CLI.hpp SUBDIRECTORY include DEBIAN libcli11-dev
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
  SHA256 26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)

samebits_header_library(json
  HEADER nlohmann/json.hpp SUBDIRECTORY include DEBIAN nlohmann-json3-dev
  URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
  SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)

samebits_header_library(xxhash
  HEADER xxhash.h SUBDIRECTORY . DEBIAN libxxhash-dev
  URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.1.tar.gz
  SHA256 3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c)

# Highway's run-time dispatch needs its small library. From a release that is built and linked
# statically. A packaged one is shared, and SAMEBITS_BUNDLED_LIBRARIES has it installed beside ours.
samebits_header_library(highway
  HEADER hwy/highway.h SUBDIRECTORY . DEBIAN "^libhwy(-dev|1|1t64)$"
  URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
  SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
get_target_property(highway_headers dependency::highway INTERFACE_INCLUDE_DIRECTORIES)
if(EXISTS "${highway_headers}/hwy/targets.cc")
  add_library(highway_dispatch STATIC "${highway_headers}/hwy/targets.cc"
                                      "${highway_headers}/hwy/per_target.cc")
  target_include_directories(highway_dispatch SYSTEM PRIVATE "${highway_headers}")
  target_link_libraries(dependency::highway INTERFACE highway_dispatch)
else()
  find_library(highway_LIBRARY hwy REQUIRED
    HINTS "${highway_headers}/../lib/${CMAKE_LIBRARY_ARCHITECTURE}" "${highway_headers}/../lib")
  target_link_libraries(dependency::highway INTERFACE "${highway_LIBRARY}")
  file(GLOB SAMEBITS_BUNDLED_LIBRARIES "${highway_LIBRARY}.?")  # the name that the loader asks for
endif()

if(SAMEBITS_WITH_CUDA)
  samebits_locate_in_wheel(cutlass
    HEADER cute/arch/mma_sm90_gmma.hpp SUBDIRECTORY cutlass_library/source/include
    REQUIREMENT nvidia-cutlass==4.2.0.0
    SHA256 f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6)
endif()

if(SAMEBITS_BUILD_TESTS)
  samebits_header_library(googletest
    HEADER gtest/gtest.h SUBDIRECTORY googletest/include DEBIAN libgtest-dev
    URL https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
    SHA256 81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)
  get_target_property(gtest_headers dependency::googletest INTERFACE_INCLUDE_DIRECTORIES)
  if(EXISTS "${gtest_headers}/../src/gtest-all.cc")
    add_library(gtest STATIC "${gtest_headers}/../src/gtest-all.cc")
    target_include_directories(gtest SYSTEM PRIVATE "${gtest_headers}" "${gtest_headers}/..")
    set(gtest_LIBRARY gtest)
  else()
    find_library(gtest_LIBRARY gtest REQUIRED
      HINTS "${gtest_headers}/../lib/${CMAKE_LIBRARY_ARCHITECTURE}" "${gtest_headers}/../lib")
  endif()
  target_link_libraries(dependency::googletest INTERFACE "${gtest_LIBRARY}")
endif()
