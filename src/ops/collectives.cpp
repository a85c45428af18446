#include "ops/collectives.h"

#include "comm/member.h"
#include "core/fail.h"
#include "ops/backends.h"

namespace samebits {
namespace {

Request sum_request(const Checks& check, Operation operation, const ConstView& x,
                    const ReduceOptions& options) {
  const bool widens = check_accumulate(check, x, options.accumulate);
  return Request::of(operation, x.dtype, x.shape, widens ? Request::kWidens : 0);
}

Collective summing(const Request& request) {
  Collective call;
  call.request = request;
  call.work = Collective::Work::kSum;
  call.widens = (request.options & Request::kWidens) != 0;
  return call;
}

// Whether `part` is the rows of `whole` that are this rank's.
bool is_own_part(const ConstView& part, const ConstView& whole, int rank) {
  return (rank + 1) * part.bytes() <= whole.bytes() &&
         part.data == static_cast<const std::byte*>(whole.data) + rank * part.bytes();
}

}  // namespace

void check_message(const Checks& check, const ConstView& x) {
  check.input("x", x);
  check.has_dimensions("x", x);
  check.contiguous("x", x);
}

void check_result(const Checks& check, std::string_view name, const ConstView& view,
                  const Dims& shape, DType dtype) {
  check.output(name, view, shape);
  check.dtype(name, view, dtype);
  check.contiguous(name, view);
}

bool check_accumulate(const Checks& check, const ConstView& x, std::optional<DType> accumulate) {
  check.floating("x", x);
  if (accumulate.value_or(x.dtype) == x.dtype) return false;
  if (accumulate != DType::kFloat32) {
    fail(check.op(), "accumulate is {} and x is {}; expected fp32, or x's type",
         to_string(*accumulate), to_string(x.dtype));
  }
  return true;
}

Collective reducing(const Request& request, const View& out, const ConstView& x,
                    const Group::Member& member) {
  const int world_size = member.heap().world_size;
  Collective call = summing(request);
  call.x = own_part(x);
  auto& result = call.outputs[Collective::kData] = own_part(out);
  // One-shot: each rank sums everything. Two-shot: each sums a part, and they collect those.
  if (x.bytes() * world_size > member.tuning().one_shot_bytes) {
    call.x.part_bytes = result.part_bytes = round_up(ceil_div(x.bytes(), world_size), kUnitBytes);
    call.x.has_all = result.has_all = call.collects = true;
  }
  return call;
}

Collective scattering(const Request& request, const View& out, const ConstView& x, int world_size) {
  Collective call = summing(request);
  call.x = all_parts(x, world_size);
  call.outputs[Collective::kData] = own_part(out);
  return call;
}

Collective gathering(const Request& request, const View& out, const ConstView& x) {
  Collective call;
  call.request = request;
  call.x = own_part(x);
  auto& all = call.outputs[Collective::kData] = own_part(out);
  all.part_bytes = x.bytes();
  all.has_all = true;
  return call;
}

void Group::all_reduce(const View& out, const ConstView& x, Stream stream,
                       const ReduceOptions& options) {
  const Checks check("all_reduce", device());
  check.input("x", x);
  check.contiguous("x", x);
  const Request request = sum_request(check, Operation::kAllReduce, x, options);
  check_result(check, "out", out, x.shape, x.dtype);
  if (out.data != x.data) check.apart(out, "x", x);
  member_->run(reducing(request, out, x, *member_), stream);
}

void Group::reduce_scatter(const View& out, const ConstView& x, Stream stream,
                           const ReduceOptions& options) {
  const Checks check("reduce_scatter", device());
  check_message(check, x);
  const Request request = sum_request(check, Operation::kReduceScatter, x, options);
  check_result(check, "out", out, with_rows(x.shape, rows_per_rank(x.shape[0], world_size())),
               x.dtype);
  if (!is_own_part(out, x, rank())) check.apart(out, "x", x);
  member_->run(scattering(request, out, x, world_size()), stream);
}

void Group::reduce_scatter_integers(std::span<std::int64_t> out, std::span<const std::int64_t> x,
                                    Stream stream) {
  const Checks check("reduce_scatter", device());
  const std::int64_t count = std::ssize(x);
  const std::int64_t own = rows_per_rank(count, world_size());
  // Each travels as two words.
  const ConstView terms{x.data(), DType::kFloat32, device(), {count, 2}};
  const View sums{check.results("out", out, own, "sums"), DType::kFloat32, device(), {own, 2}};
  check.input("x", terms);
  check.input("out", sums);
  check.apart(sums, "x", terms);
  Collective call =
      scattering(Request::of(Operation::kReduceScatter, terms.dtype, {count}, Request::kIntegers),
                 sums, terms, world_size());
  call.work = Collective::Work::kAddIntegers;
  member_->run(call, stream);
}

void Group::all_gather(const View& out, const ConstView& x, Stream stream) {
  const Checks check("all_gather", device());
  check_message(check, x);
  check_result(check, "out", out, with_rows(x.shape, x.shape[0] * world_size()), x.dtype);
  if (!is_own_part(x, out, rank())) check.apart(out, "x", x);
  member_->run(gathering(Request::of(Operation::kAllGather, x.dtype, x.shape), out, x), stream);
}

void sum_parts(const View& out, const ConstView& parts, Stream stream,
               const ReduceOptions& options) {
  const Checks check("sum_parts", parts.device);
  check_message(check, parts);
  const bool widens = check_accumulate(check, parts, options.accumulate);
  const std::int64_t count = parts.shape[0];
  if (count < 1 || count > 1 << kPartLevels) {
    fail(check.op(), "there are {} parts; expected 1 to {}", count, 1 << kPartLevels);
  }
  check_result(check, "out", out, Dims(std::span(parts.shape.begin() + 1, parts.shape.end())),
               parts.dtype);
  check.apart(out, "the parts", parts);
  if (out.count() == 0) return;
  backend_for(parts.device)
      .sum_parts({out.data, parts.data, parts.dtype, widens, count, out.count()}, stream);
}

}  // namespace samebits
