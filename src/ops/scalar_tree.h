// The tree to the letter of its definition, unlike the kernels' streaming forms of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "arith/formats.h"

namespace samebits::scalar {

template <class T>
T tree_of(std::vector<T>& parts) {
  for (std::size_t count = parts.size(); count > 1; count = (count + 1) / 2) {
    for (std::size_t i = 0; i < count; i += 2) {
      parts[i / 2] = i + 1 < count ? arith::add(parts[i], parts[i + 1]) : parts[i];
    }
  }
  return parts.front();
}

template <class Map>
float tree_of(std::vector<float> values, const Map& map) {
  std::ranges::transform(values, values.begin(), map);
  return values.empty() ? 0.0F : tree_of(values);
}

}  // namespace samebits::scalar
