// Group::reduce_scatter_norm. The ranks have to take the same steps, so the choice of those never
// depends on an address.
#include <vector>

#include "comm/member.h"
#include "core/fail.h"
#include "ops/collectives.h"
#include "ops/workspace.h"
#include "samebits/norm.h"

namespace samebits {
namespace {

constexpr std::string_view kOp = "reduce_scatter_norm";

// An output that may be quantized.
struct Result {
  View data;
  std::optional<View> scale = std::nullopt;
  Scheme scheme = Scheme::kToken;

  QuantizedView quantized() const { return {data, *scale, scheme}; }
  bool is(Scheme other) const { return scale && scheme == other; }
};

void check_x(const Checks& check, const ConstView& x) {
  check_message(check, x);
  if (x.rank() < 2) fail(kOp, "x has shape {}; expected [M, ..., N]", to_string(x.shape));
}

// What each way of running it keeps between its steps.
struct Scratch {
  Scratch(Workspace& workspace, const HeapHandle& heap, const ConstView& x,
          std::optional<Scheme> scheme, bool gather) {
    const Dims own = with_rows(x.shape, rows_per_rank(x.shape[0], heap.world_size));
    fuses = x.count() > 0 && can_fuse(heap, x.shape[-1], x.dtype);
    // A block's rows may be of two ranks.
    const bool quantizes_last = scheme == Scheme::kBlock || (scheme == Scheme::kTensor && !fuses);
    if (quantizes_last) plain = workspace.take(gather ? x.shape : own, x.dtype);
    if (!fuses || scheme == Scheme::kTensor) rows = workspace.take(own, x.dtype);
    if (fuses && scheme == Scheme::kTensor) {
      row_scales = workspace.take(scale_shape(own, Scheme::kToken), DType::kFloat32);
    }
    if (!fuses && scheme && gather) {
      encoded = {workspace.take(own, DType::kFloat8E4M3),
                 workspace.take(scale_shape(own, *scheme), scale_dtype(*scheme)), *scheme};
    }
  }

  bool fuses;
  std::optional<View> plain;  // the result, before it is quantized
  View rows;                  // this rank's
  View row_scales;
  QuantizedView encoded;  // this rank's
};

class Pipeline {
 public:
  Pipeline(Group::Member& member, const Result& out, const ConstView& x, Stream stream,
           const ReduceNormOptions& options)
      : member_(member),
        check_(kOp, member.device()),
        world_size_(member.heap().world_size),
        out_(out),
        x_(x),
        stream_(stream),
        options_(options) {}

  void run() {
    const Scratch scratch = check_arguments();
    if (scratch.plain && !scales_each_rank_) {
      run({*scratch.plain}, scratch);
      return quantize(out_.quantized(), *scratch.plain, stream_);
    }
    run(out_, scratch);
  }

 private:
  Scratch check_arguments() {
    check_x(check_, x_);
    const bool widens = check_accumulate(check_, x_, options_.accumulate);
    eps_ = check_.eps(options_.eps);
    own_shape_ = with_rows(x_.shape, rows_per_rank(x_.shape[0], world_size_));
    std::vector<ConstView> tensors = {x_};
    check_inputs(tensors);
    check_outputs(tensors);
    const auto scheme = out_.scale ? std::optional(out_.scheme) : std::nullopt;
    request_ =
        Request::of(Operation::kReduceScatterNorm, x_.dtype, x_.shape,
                    (widens ? Request::kWidens : 0) | (options_.gather ? Request::kGathers : 0) |
                        (options_.residual ? Request::kAddsResidual : 0) |
                        (scales_each_rank_ ? Request::kScalesEachRank : 0),
                    scheme);
    Workspace counted(x_.device);
    const Scratch unplaced(counted, member_.heap(), x_, scheme, options_.gather);
    Workspace workspace = Workspace::checked(check_, options_.workspace, counted.used(), tensors);
    return {workspace, member_.heap(), x_, scheme, options_.gather};
  }

  void check_inputs(std::vector<ConstView>& tensors) const {
    if (const auto& weight = options_.weight) {
      check_.input("weight", *weight);
      check_.floating("weight", *weight);
      check_rows("weight", *weight, {x_.shape[-1]}, weight->dtype);
      tensors.push_back(*weight);
    }
    if (options_.residual.has_value() != options_.total.has_value()) {
      fail(kOp, "give both a residual and a total, or neither");
    }
    if (!options_.residual) return;
    check_rows("residual", *options_.residual, own_shape_, x_.dtype);
    check_rows("total", *options_.total, own_shape_, x_.dtype);
    for (const ConstView& input : tensors) check_.apart(*options_.total, "an input", input);
    if (options_.total->data != options_.residual->data) {
      check_.apart(*options_.total, "residual", *options_.residual);
    }
    tensors.insert(tensors.end(), {*options_.residual, *options_.total});
  }

  void check_outputs(std::vector<ConstView>& tensors) {
    const auto add = [&](const View& output) {
      for (const ConstView& other : tensors) check_.apart(output, "another tensor", other);
      tensors.push_back(output);
    };
    check_rows("out", out_.data, options_.gather ? x_.shape : own_shape_,
               out_.scale ? DType::kFloat8E4M3 : x_.dtype);
    add(out_.data);
    if (!out_.scale) return;
    check_.input("scale", *out_.scale);
    check_.contiguous("scale", *out_.scale);
    QuantizedView checked = out_.quantized();
    scales_each_rank_ = out_.is(Scheme::kTensor) && options_.gather && world_size_ > 1 &&
                        checked.scale.shape == Dims{world_size_};
    if (scales_each_rank_) checked.scale = checked.scale.narrow(0, 0, 1);
    check_.quantized("", checked);
    add(*out_.scale);
  }

  void check_rows(std::string_view name, const ConstView& view, const Dims& shape,
                  DType dtype) const {
    check_result(check_, name, view, shape, dtype);
    const std::int64_t bytes = std::min<std::int64_t>(16, kFusedWidthMultiple * size_of(dtype));
    if (x_.shape[-1] % kFusedWidthMultiple == 0 && view.count() > 0 &&
        !is_aligned(view.data, bytes)) {
      fail(kOp, "{}'s address is not a multiple of {}; copy it", name, bytes);
    }
  }

  void run(const Result& out, const Scratch& scratch) const {
    if (!scratch.fuses) return run_stages(out, scratch);
    if (!out.is(Scheme::kTensor)) return normalize(out, options_.gather);
    // No value can be encoded before all have been measured.
    normalize({scratch.rows}, false, &scratch.row_scales);
    encode(out, scratch);
  }

  // `view` has a row for each of x's, or of this rank's.
  PartsOf<void> rows_of(const View& view, bool gathers) const {
    const std::int64_t row_bytes = view.shape[-1] * size_of(view.dtype);
    return gathers ? all_parts(view, world_size_, row_bytes) : own_part(view, row_bytes);
  }

  void normalize(const Result& out, bool gathers, const View* row_scales = nullptr) const {
    RowProblem norm;
    norm.producer =
        options_.residual ? RowProblem::Producer::kAddRmsNorm : RowProblem::Producer::kRmsNorm;
    norm.sink = out.scale ? RowProblem::Sink::kQuantize : RowProblem::Sink::kStore;
    norm.scheme = out.scheme;
    norm.width = x_.shape[-1];
    norm.eps = eps_;
    norm.x = {nullptr, x_.dtype, 1};
    norm.out = {out.data.data, out.data.dtype, 1};
    if (const auto& weight = options_.weight) norm.weight = {weight->data, weight->dtype, 1};

    Collective call = scattering(request_, out.data, x_, world_size_);
    call.work = Collective::Work::kNormalize;
    call.collects = gathers;
    call.norm = &norm;
    call.x.unit_bytes = static_cast<int>(norm.width * size_of(x_.dtype));
    call.outputs[Collective::kData] = rows_of(out.data, gathers);
    if (const View* scale = out.scale ? &*out.scale : row_scales) {
      norm.summary = {scale->data, scale->dtype, has_groups(out.scheme) ? 1 : 0};
      if (!out.is(Scheme::kStatic)) call.outputs[Collective::kScale] = rows_of(*scale, gathers);
    }
    if (options_.residual) {
      norm.second = {options_.residual->data, x_.dtype, 1};
      norm.total = {options_.total->data, x_.dtype, 1};
      call.outputs[Collective::kTotal] = rows_of(*options_.total, false);
    }
    member_.run(call, stream_);
  }

  void encode(const Result& out, const Scratch& scratch) const {
    Collective call;
    call.request = request_;
    call.work = Collective::Work::kEncode;
    call.follows_meeting = true;
    call.collects = options_.gather;
    call.shares_scale = options_.gather && !scales_each_rank_;
    call.x = own_part<const void>(scratch.rows);
    const std::int64_t unit = kUnitBytes / size_of(x_.dtype);
    call.outputs[Collective::kData] =
        options_.gather ? all_parts(out.data, world_size_, unit) : own_part(out.data, unit);
    call.outputs[Collective::kScale] = scales_each_rank_
                                           ? all_parts(*out.scale, world_size_, sizeof(float))
                                           : own_part(*out.scale, sizeof(float));
    call.scales = static_cast<const float*>(scratch.row_scales.data);
    call.scale_count = scratch.row_scales.count();
    if (call.shares_scale) {  // padding is no part of the result
      const std::int64_t before = member_.heap().rank * call.scale_count;
      call.scale_count =
          std::clamp<std::int64_t>(x_.count() / x_.shape[-1] - before, 0, call.scale_count);
    }
    member_.run(call, stream_);
  }

  // For rows that no one kernel takes.
  void run_stages(const Result& out, const Scratch& scratch) const {
    member_.run(scattering(request_, scratch.rows, x_, world_size_), stream_);
    const auto apply_norm = [&](const auto& to) {
      const NormOptions norm{options_.weight, options_.eps};
      if (!options_.residual) return rms_norm(to, scratch.rows, stream_, norm);
      add_rms_norm(to, *options_.total, scratch.rows, *options_.residual, stream_, norm);
    };
    if (!options_.gather) return out.scale ? apply_norm(out.quantized()) : apply_norm(out.data);
    if (!out.scale) {
      apply_norm(scratch.rows);
      return member_.run(gathering(request_, out.data, scratch.rows), stream_);
    }
    QuantizedView own = scratch.encoded;
    if (out.is(Scheme::kStatic)) own.scale = *out.scale;
    apply_norm(own);
    member_.run(gathering(request_, out.data, own.data), stream_);
    if (!out.is(Scheme::kStatic)) member_.run(gathering(request_, *out.scale, own.scale), stream_);
  }

  Group::Member& member_;
  Checks check_;
  int world_size_;
  const Result& out_;
  const ConstView& x_;
  Stream stream_;
  const ReduceNormOptions& options_;
  float eps_ = 0;
  Dims own_shape_;
  bool scales_each_rank_ = false;
  Request request_;
};

}  // namespace

void Group::reduce_scatter_norm(const View& out, const ConstView& x, Stream stream,
                                const ReduceNormOptions& options) {
  Pipeline(*member_, {out}, x, stream, options).run();
}

void Group::reduce_scatter_norm(const QuantizedView& out, const ConstView& x, Stream stream,
                                const ReduceNormOptions& options) {
  Pipeline(*member_, {out.data, out.scale, out.scheme}, x, stream, options).run();
}

std::int64_t Group::reduce_scatter_norm_workspace_bytes(const ConstView& x,
                                                        std::optional<Scheme> scheme,
                                                        bool gather) const {
  check_x({kOp, device()}, x);
  Workspace counted(device());
  const Scratch unplaced(counted, member_->heap(), x, scheme, gather);
  return counted.used();
}

}  // namespace samebits
