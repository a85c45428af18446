// Group::linear_all_reduce and linear_reduce_scatter: in one kernel where the device has one, and
// otherwise as `linear` and the collective.
#include "comm/member.h"
#include "core/fail.h"
#include "ops/collectives.h"
#include "ops/product.h"
#include "ops/shards.h"

namespace samebits {
namespace {

Operand rows_of(const Operand& x, std::int64_t first, std::int64_t count) {
  return std::visit([&](const auto& view) { return Operand(view.narrow(0, first, count)); }, x);
}

std::optional<Scheme> scheme_of(const Operand& operand) {
  const auto* quantized = std::get_if<ConstQuantizedView>(&operand);
  return quantized != nullptr ? std::optional(quantized->scheme) : std::nullopt;
}

class ParallelLinear {
 public:
  ParallelLinear(Group::Member& member, Operation operation, const View& out, const Operand& x,
                 const Operand& weight, std::int64_t shards, const ParallelLinearOptions& options)
      : member_(member),
        check_(to_string(operation), member.device()),
        rank_(member.heap().rank),
        world_size_(member.heap().world_size),
        has_all_(operation == Operation::kLinearAllReduce),
        out_(out),
        x_(x),
        weight_(weight),
        options_{.bias = options.bias, .workspace = options.workspace} {
    check_arguments(shards);
    whole_ = data_of(x).shape;
    whole_[-1] = out.shape[-1];
    request_ = Request::of(operation, out.dtype, whole_);
    for (const Operand* operand : {&x, &weight}) {
      request_.mix(static_cast<int>(data_of(*operand).dtype));
      request_.mix(scheme_of(*operand) ? 1 + static_cast<int>(*scheme_of(*operand)) : 0);
    }
    request_.mix(data_of(x).shape[-1]);
    request_.mix(shards);
    request_.mix(options.bias ? 1 : 0);
  }

  std::int64_t workspace_bytes() const { return choose_route().workspace_bytes; }

  void run(Stream stream) {
    const Route route = choose_route();
    std::vector<ConstView> tensors = tensors_of(out_, x_, weight_, options_);
    Workspace workspace =
        Workspace::checked(check_, options_.workspace, route.workspace_bytes, tensors);
    if (!route.is_fused) return run(Stages(*this, workspace), stream);

    const SummedProduct product = *summed_product(workspace);
    const Fusion fusion = *member_.fuse(product);
    request_.mix(fusion.signature);
    member_.run(request_, fusion, stream);
    if (has_all_ && fusion.scatters) gather(stream);
  }

 private:
  struct Route {
    bool is_fused;
    std::int64_t workspace_bytes;
  };

  // A reduce-scatter takes `step` of each rank's rows at a time, so that its partial sums are no
  // more than the heap's outboxes hold.
  struct Stages {
    Stages(const ParallelLinear& call, Workspace& workspace) {
      const ConstView& x = data_of(call.x_);
      std::int64_t rows = x.shape[0];
      if (call.scatters()) {
        const HeapLayout& layout = call.member_.heap().layout;
        const std::int64_t own = call.out_.shape[0];
        // A block's rows may be of two ranks.
        const bool is_whole = call.out_.count() == 0 || scheme_of(call.x_) == Scheme::kBlock;
        const std::int64_t room = 2 * layout.channels * layout.outbox_bytes / call.world_size_;
        step = is_whole ? own : std::clamp<std::int64_t>(room / (call.out_.bytes() / own), 1, own);
        if (step < own) rows = step;
        partial = workspace.take(with_rows(call.whole_, step * call.world_size_), call.out_.dtype);
      }
      const Operand largest = rows < x.shape[0] ? rows_of(call.x_, 0, rows) : call.x_;
      of_linear = workspace.take({workspace_bytes_of(largest, call.weight_)}, DType::kFloat8E4M3);
    }

    std::int64_t step = 0;
    View partial;
    View of_linear;
  };

  Route choose_route() const {
    Workspace counted(check_.device());
    if (const auto product = summed_product(counted); product && member_.fuse(*product)) {
      return {.is_fused = true, .workspace_bytes = counted.used()};
    }
    Workspace for_stages(check_.device());
    const Stages unplaced(*this, for_stages);
    return {.is_fused = false, .workspace_bytes = for_stages.used()};
  }

  bool scatters() const { return !has_all_ && world_size_ > 1; }

  void check_arguments(std::int64_t shards) {
    const ConstView& x = data_of(x_);
    check_.input("x", x);
    if (!has_all_ && x.rank() < 2) {
      fail(check_.op(), "x has shape {}; expected [M, ..., K]", to_string(x.shape));
    }
    check_operands(check_, out_, x_, weight_, options_, has_all_ ? 1 : world_size_);
    check_.contiguous("out", out_);
    const std::int64_t k = x.shape[-1];
    check_shards(check_.op(), k * world_size_, shards, world_size_, shard_multiple(x_, weight_));
    options_.shards = shards / world_size_;
    if (scheme_of(weight_) == Scheme::kMxfp8 && world_size_ > 1 && k % (1 << kMxfp8Shift) != 0) {
      fail(check_.op(), "{} ranks cut K={} inside a group of {} that shares a scale", world_size_,
           k * world_size_, 1 << kMxfp8Shift);
    }
  }

  std::optional<SummedProduct> summed_product(Workspace& workspace) const {
    if (world_size_ == 1) return std::nullopt;
    const View whole{out_.data, out_.dtype, out_.device, whole_};
    const LinearProblem problem = linear_problem(whole, x_, weight_, options_, workspace);
    if (!problem.gemm) return std::nullopt;
    const std::int64_t rows = problem.gemm->m;
    return SummedProduct{*problem.gemm, problem.prepare,
                         has_all_ ? rows_per_rank(rows, world_size_) : out_.count() / whole_[-1],
                         has_all_, out_};
  }

  // The second shot of an all-reduce.
  void gather(Stream stream) const {
    const std::int64_t columns = whole_[-1];
    const View all{out_.data, out_.dtype, out_.device, {out_.count() / columns, columns}};
    const std::int64_t own = rows_per_rank(all.shape[0], world_size_);
    Collective call = gathering(
        request_, all, all.narrow(0, rank_ * own, std::min(own, all.shape[0] - rank_ * own)));
    call.x.part_bytes = call.outputs[Collective::kData].part_bytes =
        own * columns * size_of(all.dtype);
    call.follows_meeting = true;
    member_.run(call, stream);
  }

  void run(const Stages& stages, Stream stream) const {
    LinearOptions options{.bias = rank_ == 0 ? options_.bias : std::nullopt,
                          .shards = options_.shards,
                          .workspace = {static_cast<std::byte*>(stages.of_linear.data),
                                        static_cast<std::size_t>(stages.of_linear.bytes())}};
    if (!scatters()) {
      run_linear(out_, x_, weight_, stream, options);
      if (world_size_ > 1) member_.run(reducing(request_, out_, out_, member_), stream);
      return;
    }
    const std::int64_t own = out_.shape[0];
    if (stages.step == own) {
      const View partial = stages.partial.narrow(0, 0, whole_[0]);
      run_linear(partial, x_, weight_, stream, options);
      return member_.run(scattering(request_, out_, partial, world_size_), stream);
    }
    for (std::int64_t first = 0; first < own; first += stages.step) {
      const View out = out_.narrow(0, first, std::min(stages.step, own - first));
      std::int64_t filled = 0;
      for (std::int64_t start = first; start < whole_[0]; start += own) {
        const std::int64_t rows = std::min(out.shape[0], whole_[0] - start);
        run_linear(stages.partial.narrow(0, filled, rows), rows_of(x_, start, rows), weight_,
                   stream, options);
        filled += rows;
      }
      Collective call = scattering(request_, out, stages.partial.narrow(0, 0, filled), world_size_);
      call.x.part_bytes = out.bytes();
      member_.run(call, stream);
    }
  }

  Group::Member& member_;
  Checks check_;
  int rank_;
  int world_size_;
  bool has_all_;
  const View& out_;
  const Operand& x_;
  const Operand& weight_;
  LinearOptions options_;  // with this rank's shards
  Dims whole_;             // of the product
  Request request_;
};

}  // namespace

void Group::linear_all_reduce(const View& out, const Operand& x, const Operand& weight,
                              std::int64_t shards, Stream stream,
                              const ParallelLinearOptions& options) {
  ParallelLinear(*member_, Operation::kLinearAllReduce, out, x, weight, shards, options)
      .run(stream);
}

void Group::linear_reduce_scatter(const View& out, const Operand& x, const Operand& weight,
                                  std::int64_t shards, Stream stream,
                                  const ParallelLinearOptions& options) {
  ParallelLinear(*member_, Operation::kLinearReduceScatter, out, x, weight, shards, options)
      .run(stream);
}

std::int64_t Group::linear_all_reduce_workspace_bytes(const View& out, const Operand& x,
                                                      const Operand& weight, std::int64_t shards,
                                                      const ParallelLinearOptions& options) const {
  return ParallelLinear(*member_, Operation::kLinearAllReduce, out, x, weight, shards, options)
      .workspace_bytes();
}

std::int64_t Group::linear_reduce_scatter_workspace_bytes(
    const View& out, const Operand& x, const Operand& weight, std::int64_t shards,
    const ParallelLinearOptions& options) const {
  return ParallelLinear(*member_, Operation::kLinearReduceScatter, out, x, weight, shards, options)
      .workspace_bytes();
}

}  // namespace samebits
