#include "samebits/group.h"

#include "comm/member.h"
#include "core/fail.h"
#include "ops/checks.h"

namespace samebits {
namespace {

void check_message(const Checks& check, const ConstView& x) {
  check.input("x", x);
  check.has_dimensions("x", x);
  check.contiguous("x", x);
}

void check_result(const Checks& check, const View& out, const ConstView& x, std::int64_t rows) {
  Dims shape = x.shape;
  shape[0] = rows;
  check.output("out", out, shape);
  check.dtype("out", out, x.dtype);
  check.contiguous("out", out);
}

std::string describe(const ConstView& x) {
  return fmt::format("{} {}", to_string(x.dtype), to_string(x.shape));
}

Collective collective(Collective::Kind kind, const View& out, const ConstView& x,
                      std::int64_t part_bytes) {
  return {.kind = kind,
          .dtype = x.dtype,
          .x = static_cast<const std::byte*>(x.data),
          .out = static_cast<std::byte*>(out.data),
          .x_bytes = x.bytes(),
          .part_bytes = part_bytes};
}

}  // namespace

Group::Group(std::unique_ptr<Member> member) : member_(std::move(member)) {}
Group::~Group() = default;

int Group::rank() const { return member_->heap().rank; }
int Group::world_size() const { return member_->heap().world_size; }
Device Group::device() const { return member_->device(); }
Stream Group::stream() const { return member_->stream(); }
void Group::synchronize() { member_->synchronize("synchronize"); }
void Group::barrier() { member_->barrier(); }

void Group::reduce_scatter(const View& out, const ConstView& x, Stream stream) {
  const Checks check("reduce_scatter", device());
  check_message(check, x);
  check.floating("x", x);
  check_result(check, out, x, rows_per_rank(x.shape[0], world_size()));
  check.apart(out, "x", x);
  member_->run(check.op(), describe(x),
               collective(Collective::Kind::kReduceScatter, out, x, out.bytes()), stream);
}

void Group::all_gather(const View& out, const ConstView& x, Stream stream) {
  const Checks check("all_gather", device());
  check_message(check, x);
  check_result(check, out, x, x.shape[0] * world_size());
  if (x.data != out.narrow(0, rank() * x.shape[0], x.shape[0]).data) check.apart(out, "x", x);
  member_->run(check.op(), describe(x), collective(Collective::Kind::kAllGather, out, x, x.bytes()),
               stream);
}

}  // namespace samebits
