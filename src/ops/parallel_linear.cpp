// Group::linear_all_reduce and linear_reduce_scatter: in one kernel where the device has one, and
// otherwise as `linear` and the collective.
#include <array>
#include <bitset>

#include "comm/member.h"
#include "core/fail.h"
#include "ops/backends.h"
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

// A call's tensors, any of which a dense copy can stand in for.
struct Tensors {
  static constexpr int kCount = 6;
  static constexpr int kOut = 2;

  // The costliest to copy come first. One that is absent is null.
  std::array<ConstView*, kCount> all() {
    const auto scale = [](Operand& operand) {
      auto* quantized = std::get_if<ConstQuantizedView>(&operand);
      return quantized != nullptr ? &quantized->scale : nullptr;
    };
    const auto data = [](Operand& operand) { return const_cast<ConstView*>(&data_of(operand)); };
    return {data(weight), data(x), &out, scale(weight), scale(x), bias ? &*bias : nullptr};
  }

  View writable_out() const {
    return {const_cast<void*>(out.data), out.dtype, out.device, out.shape};
  }

  Operand weight;
  Operand x;
  ConstView out;
  std::optional<ConstView> bias;
};

bool is_dense(const ConstView& view) {
  return is_aligned(view.data, 16) && view.strides == contiguous_strides(view.shape);
}

// For planning only: nothing is there.
ConstView as_if_dense(const ConstView& view) {
  alignas(16) static constexpr std::byte kNowhere{};
  return {&kNowhere, view.dtype, view.device, view.shape};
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
    Route route = choose_route();
    // Ranks that all lack the room for their copies still agree on the stages.
    const auto has_room = [&](const Route& it) {
      return it.workspace_bytes <= std::ssize(options_.workspace);
    };
    if (route.copies.any() && !has_room(route) && has_room(staged_route())) route = staged_route();
    Workspace workspace = Workspace::checked(check_, options_.workspace, route.workspace_bytes,
                                             tensors_of(out_, x_, weight_, options_));
    if (route.is_fused) return run_fused(route, workspace, stream);
    run(Stages(*this, workspace), stream);
  }

 private:
  struct Route {
    bool is_fused;
    std::int64_t workspace_bytes;
    std::bitset<Tensors::kCount> copies =
        {};  // those of Tensors::all that go through the workspace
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

  // Strides and addresses differ between ranks, so all plan as if their tensors were dense. A rank
  // then copies those of its own with which it would come to another plan.
  Route choose_route() const {
    if (world_size_ == 1) return staged_route();
    Tensors own = tensors();
    Tensors planned = own;
    const auto given = own.all();
    const auto assumed = planned.all();
    for (ConstView* view : assumed) {
      if (view != nullptr && !is_dense(*view)) *view = as_if_dense(*view);
    }
    const std::optional<Plan> plan = plan_for(planned);
    if (!plan) return staged_route();
    Workspace copies(check_.device());
    Route route{.is_fused = true, .workspace_bytes = 0};
    for (int i = 0; i < Tensors::kCount; ++i) {
      if (given[i] == nullptr || is_dense(*given[i])) continue;
      *assumed[i] = *given[i];
      if (plan_for(planned) == plan) continue;
      *assumed[i] = as_if_dense(*given[i]);
      copies.take(given[i]->shape, given[i]->dtype);
      route.copies.set(i);
    }
    route.workspace_bytes = copies.used() + plan->workspace_bytes;
    return route;
  }

  Route staged_route() const {
    Workspace counted(check_.device());
    const Stages unplaced(*this, counted);
    return {.is_fused = false, .workspace_bytes = counted.used()};
  }

  struct Plan {
    std::uint64_t signature;
    std::int64_t workspace_bytes;

    friend bool operator==(const Plan&, const Plan&) = default;
  };

  // Empty if no one kernel is to run it.
  std::optional<Plan> plan_for(const Tensors& tensors) const {
    Workspace counted(check_.device());
    const auto product = summed_product(tensors, counted);
    const auto fusion = product ? member_.fuse(*product) : std::nullopt;
    return fusion ? std::optional(Plan{fusion->signature, counted.used()}) : std::nullopt;
  }

  Tensors tensors() const { return {weight_, x_, out_, options_.bias}; }

  void run_fused(const Route& route, Workspace& workspace, Stream stream) {
    Backend& backend = backend_for(check_.device());
    Tensors used = tensors();
    const auto views = used.all();
    for (int i = 0; i < Tensors::kCount; ++i) {
      if (!route.copies[i]) continue;
      const View copy = workspace.take(views[i]->shape, views[i]->dtype);
      if (i != Tensors::kOut) backend.make_contiguous({copy.data, *views[i]}, stream);
      *views[i] = copy;
    }
    const SummedProduct product = *summed_product(used, workspace);
    const Fusion fusion = *member_.fuse(product);
    request_.mix(fusion.signature);
    member_.run(request_, fusion, stream);
    if (has_all_ && fusion.scatters) gather(product.out, stream);
    if (route.copies[Tensors::kOut]) backend.make_contiguous({out_.data, used.out}, stream);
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

  std::optional<SummedProduct> summed_product(const Tensors& tensors, Workspace& workspace) const {
    const View out = tensors.writable_out();
    const View whole{out.data, out.dtype, out.device, whole_};
    const LinearProblem problem =
        linear_problem(whole, tensors.x, tensors.weight,
                       {.bias = tensors.bias, .shards = options_.shards}, workspace);
    if (!problem.gemm) return std::nullopt;
    const std::int64_t rows = problem.gemm->m;
    return SummedProduct{*problem.gemm, problem.prepare,
                         has_all_ ? rows_per_rank(rows, world_size_) : out_.count() / whole_[-1],
                         has_all_, out};
  }

  // The second shot of an all-reduce.
  void gather(const View& out, Stream stream) const {
    const std::int64_t columns = whole_[-1];
    const View all{out.data, out.dtype, out.device, {out.count() / columns, columns}};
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
