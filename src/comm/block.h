#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace samebits {

// A random number that tells one thing from all others, on any machine.
using Token = std::array<std::uint64_t, 2>;
Token new_token();

// Memory that other ranks map. It goes with its last owner.
class Block {
 public:
  // How another process finds it.
  struct Name {
    Token token{};
    std::int64_t bytes = 0;
    std::array<std::byte, 64> handle{};
  };

  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  std::byte* data() const { return data_; }
  const Name& name() const { return name_; }

 protected:
  explicit Block(const Name& name) : name_(name) {}

  std::byte* data_ = nullptr;
  Name name_;
};

// The block of this name that the process already has, or else what `make` returns, which others
// then find in turn. Ranks that are threads of one process so share one mapping, and keep it alive.
std::shared_ptr<Block> find_block(const Token& token,
                                  const std::function<std::shared_ptr<Block>()>& make);

}  // namespace samebits
