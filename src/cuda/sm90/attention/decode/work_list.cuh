// How decode is cut into parts, from lengths that only the device knows.
//
// Each segment of a token's keys is a part, so a long sequence among short ones keeps nothing
// waiting. But all of a token's segments are one part, which needs no merge, if the GPU is evenly
// filled without that or if the partials have no more room.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/sm90/attention/decode/params.h"

namespace samebits::gpu::attention::decode {

struct Token {
  int index;
  int sequence;
  int first_slot;
  int first_key;  // that it sees
  TokenParts parts;
};

// Each warp walks the list for itself, and a lane holds one of 32 tokens.
template <class Config>
class WorkList {
 public:
  SAMEBITS_DEVICE explicit WorkList(const Params& params) : params_(params) {}

  // Whether there is such a part. It must not come before the last one asked for.
  SAMEBITS_DEVICE bool reach(int part) {
    while (part >= end_part_) {
      if (end_token_ >= params_.problem.tokens()) return false;
      read_tokens();
    }
    return true;
  }

  // That of the part that was reached.
  SAMEBITS_DEVICE Token token_of(int part) const {
    const int holder = __popc(__ballot_sync(~0U, own_.parts.first + own_.parts.count <= part));
    const auto held = [&](int value) { return __shfl_sync(~0U, value, holder); };
    return {held(own_.index),
            held(own_.sequence),
            held(own_.first_slot),
            Config::first(held(own_.first_key)),
            {held(own_.parts.first), held(own_.parts.count), held(own_.parts.seen)}};
  }

 private:
  // Over this lane and those before it.
  SAMEBITS_DEVICE static int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0U, value, distance);
      if (lane() >= distance) value += before;
    }
    return value;
  }

  // Whether the warp's tokens alone give most blocks work, and none far more than the others.
  SAMEBITS_DEVICE bool fill_evenly(int segments) const {
    const unsigned tokens = __popc(__ballot_sync(~0U, segments > 0));
    const bool are_even =
        2 * tokens * __reduce_max_sync(~0U, segments) <= 3 * __reduce_add_sync(~0U, segments);
    return are_even && tokens * params_.problem.kv_heads >= gridDim.x * 3 / 4;
  }

  // A token most often has its sequence's number.
  SAMEBITS_DEVICE Sequence sequence_of(int token) const {
    const AttentionProblem& p = params_.problem;
    int index = token;
    if (p.is_packed() &&
        unlikely(p.first_query_of(token) > token | p.first_query_of(token + 1) <= token)) {
      index = 0;
      for (int end = p.sequences(); end - index > 1;) {
        const int middle = (index + end) / 2;
        (p.first_query_of(middle) <= token ? index : end) = middle;
      }
    }
    return p.sequence(index);
  }

  SAMEBITS_DEVICE void read_tokens() {
    const AttentionProblem& p = params_.problem;
    const bool exists = end_token_ + lane() < p.tokens();
    const int token = min(end_token_ + lane(), p.tokens() - 1);
    const Sequence s = sequence_of(token);
    // In a rehearsal the offsets can change between two reads, and leave the token outside `s`.
    const int seen = min(p.seen(s, p.is_packed() ? token - s.first_query : 0), s.keys);
    const int first_key = Config::first(seen > 0 ? p.span(s, seen).first : 0);
    // A token that sees no key still has a result.
    const int segments =
        exists ? max(ceil_div(seen, kSegmentKeys) - first_key / kSegmentKeys, 1) : 0;
    const bool has_room = running_sum(segments) <= params_.room - end_part_;
    const int count = !fill_evenly(segments) && has_room ? segments : int{exists};
    const int end = end_part_ + running_sum(count);
    own_ = {token, s.index, s.first_slot, first_key, {end - count, count, seen}};
    end_token_ += 32;
    end_part_ = __shfl_sync(~0U, end, 31);
  }

  const Params& params_;
  Token own_{};
  int end_token_ = 0;
  int end_part_ = 0;
};

}  // namespace samebits::gpu::attention::decode
