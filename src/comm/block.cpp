#include "comm/block.h"

#include <map>
#include <mutex>
#include <random>

namespace samebits {

Token new_token() {
  std::random_device source;
  Token token;
  for (std::uint64_t& word : token) word = std::uint64_t{source()} << 32 | source();
  return token;
}

std::shared_ptr<Block> find_block(const Token& token,
                                  const std::function<std::shared_ptr<Block>()>& make) {
  struct Known {
    std::mutex mutex;
    std::map<Token, std::weak_ptr<Block>> blocks;
  };
  static auto* const known = new Known;  // a Group with static storage may outlive main
  const std::lock_guard lock(known->mutex);
  std::erase_if(known->blocks, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Block>& entry = known->blocks[token];
  std::shared_ptr<Block> block = entry.lock();
  if (!block) entry = block = make();
  return block;
}

}  // namespace samebits
