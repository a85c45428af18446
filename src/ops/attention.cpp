#include "samebits/attention.h"

#include <cmath>
#include <string>
#include <utility>

#include "arith/attention.h"
#include "core/attention_problem.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/problems.h"
#include "ops/workspace.h"

namespace samebits {
namespace {

constexpr std::string_view kOp = "attention";
constexpr std::string_view kBackward = "attention_backward";

// Which dimension of a tensor is which, or kAbsent.
struct Layout {
  static constexpr int kAbsent = -1;

  std::string_view name;
  int rank;
  int batch;
  int token;
  int head;
  int page;

  template <class Void>
  Heads<Void> heads(const BasicView<Void>& view) const {
    const auto stride = [&](int dim) { return dim == kAbsent ? 0 : view.strides[dim]; };
    return {view.data, stride(batch), stride(token), stride(head), view.strides[-1], stride(page)};
  }
};

constexpr Layout kPadded{"[batch, heads, tokens, dim]", 4, 0, 2, 1, Layout::kAbsent};
constexpr Layout kPacked{"[tokens, heads, dim]", 3, Layout::kAbsent, 0, 1, Layout::kAbsent};
constexpr Layout kPaged{"[pages, page size, heads, dim]", 4, Layout::kAbsent, 1, 2, 0};

const Layout& query_layout(const AttentionOptions& options) {
  return options.cu_seqlens_q ? kPacked : kPadded;
}

const Layout& key_layout(const AttentionOptions& options) {
  if (options.block_table) return kPaged;
  return options.cu_seqlens_k ? kPacked : kPadded;
}

template <class Void>
Heads<Void> key_heads(const BasicView<Void>& view, const AttentionOptions& options) {
  Heads<Void> heads = key_layout(options).heads(view);
  if (options.key_order) heads.page_stride = heads.token_stride;
  return heads;
}

int counted(std::string_view what, std::int64_t count, std::int64_t each = 1) {
  if (each > 0 && count > AttentionProblem::kLargestCount / each) {
    fail(kOp, "there are more than {} {}; split the call", AttentionProblem::kLargestCount, what);
  }
  return static_cast<int>(count * each);
}

void check_tensors(const Checks& check, const ConstView& q, const ConstView& k, const ConstView& v,
                   const AttentionOptions& options) {
  const auto laid_out = [&](std::string_view name, const ConstView& view, const Layout& layout) {
    check.input(name, view);
    if (view.rank() != layout.rank) {
      fail(kOp, "{} has shape {}; expected {}", name, to_string(view.shape), layout.name);
    }
  };
  laid_out("q", q, query_layout(options));
  laid_out("k", k, key_layout(options));
  check.input("v", v);
  check.shape("v", v, k.shape);
  if (q.dtype != DType::kBFloat16 && q.dtype != DType::kFloat16) {
    fail(kOp, "q is {}; expected bf16 or fp16", to_string(q.dtype));
  }
  check.dtype("k", k, q.dtype);
  check.dtype("v", v, q.dtype);
  const std::int64_t size = q.shape[-1];
  if (size == 0 || size % kHeadStep != 0 || size > kLargestHead || k.shape[-1] != size) {
    fail(kOp, "q has a head size of {} and k of {}; expected one multiple of {}, up to {}", size,
         k.shape[-1], kHeadStep, kLargestHead);
  }
  const std::int64_t kv_heads = k.shape[key_layout(options).head];
  if (kv_heads == 0 ? q.shape[1] != 0 : q.shape[1] % kv_heads != 0) {
    fail(kOp, "k's {} heads do not divide q's {}; k is taken as {}", kv_heads, q.shape[1],
         key_layout(options).name);
  }
}

// The volatiles keep the arithmetic within the environment.
void describe_scores(AttentionProblem& p, const Checks& check, const AttentionOptions& options) {
  const FloatEnvironment environment;
  const volatile double wide = options.scale.value_or(p.head_size);
  const volatile double scale = options.scale ? wide : 1 / std::sqrt(wide);
  volatile auto rate = static_cast<float>(scale * arith::kRatePerScale);
  if (scale < 0 || !std::isfinite(rate)) {
    fail(kOp, "scale={}; it must be at least 0, and finite in fp32", *options.scale);
  }
  if (options.softcap) {
    const volatile double cap = *options.softcap;
    const volatile auto scale_over_cap = static_cast<float>(scale / cap);
    rate = static_cast<float>(scale == 0 ? 0 : cap * arith::kRatePerScale);
    if (!(cap > 0) || !std::isfinite(cap) ||
        (scale != 0 && !(std::isnormal(rate) && std::isnormal(scale_over_cap)))) {
      fail(kOp, "softcap={}; it must be above 0 and within fp32's range, or be left out",
           *options.softcap);
    }
    p.scale_over_cap = scale_over_cap;
  }
  p.rate = rate;
  if (!options.sinks) return;
  p.sinks = check.numbers("sinks", *options.sinks, p.heads()).of_rows;
  check.contiguous("sinks", *options.sinks);
}

int window_of(const AttentionOptions& options) {
  if (!options.window) return AttentionProblem::kNoWindow;
  if (*options.window < 1) {
    fail(kOp, "window={}; it counts a query's own key, so it must be at least 1, or be left out",
         *options.window);
  }
  if (!options.causal && !options.keys_seen) {
    fail(kOp, "window={} ends at each query's own key, so it needs causal attention",
         *options.window);
  }
  return static_cast<int>(lesser(*options.window, AttentionProblem::kNoWindow));
}

// The last size of `shape` is left to the argument if it is kAny.
constexpr std::int64_t kAny = -1;

Indices indices(const Checks& check, std::string_view name, const std::optional<IndexView>& view,
                Dims shape) {
  if (!view) return {};
  if (shape[-1] == kAny) shape[-1] = view->shape.size() > 0 ? view->shape[-1] : 1;
  return check.indices(name, *view, shape);
}

void describe_slots(AttentionProblem& p, const Checks& check, const ConstView& k,
                    const AttentionOptions& options) {
  const Layout& layout = key_layout(options);
  if (&layout == &kPadded && k.shape[0] != p.batch) {
    fail(kOp, "k has shape {}, but the batch has {} rows", to_string(k.shape), p.batch);
  }
  p.slots = counted("keys", k.shape[layout.token]);
  if (options.block_table) {
    p.table = indices(check, "block_table", options.block_table, {p.batch, kAny});
    p.pages = counted("pages", k.shape[0]);
    p.is_paged = true;
    p.page_size = p.slots;
    p.slots = counted("keys", options.block_table->shape[1], p.page_size);
  } else if (options.key_order) {
    p.table = indices(check, "key_order", options.key_order, {p.batch, kAny});
    p.pages = p.slots;
    p.slots = counted("keys", options.key_order->shape[1]);
  }
}

// All but `out`. There may be no queries.
AttentionProblem describe(const Checks& check, const ConstView& q, const ConstView& k,
                          const ConstView& v, const AttentionOptions& options) {
  const Layout& of_q = query_layout(options);
  const Layout& of_k = key_layout(options);
  if (options.key_order && (&of_q != &kPadded || &of_k != &kPadded)) {
    fail(kOp, "key_order needs tensors that are neither packed nor paged");
  }
  check_tensors(check, q, k, v, options);
  AttentionProblem p;
  p.dtype = q.dtype;
  p.head_size = static_cast<int>(q.shape[-1]);
  p.kv_heads = counted("heads", k.shape[of_k.head]);
  p.group = p.kv_heads == 0 ? 0 : counted("heads", q.shape[1]) / p.kv_heads;
  counted("queries", q.count() / p.head_size);
  p.queries = counted("queries", q.shape[of_q.token]);
  p.query_offsets = indices(check, "cu_seqlens_q", options.cu_seqlens_q, {kAny});
  const std::int64_t batch = options.cu_seqlens_q ? options.cu_seqlens_q->shape[0] - 1 : q.shape[0];
  if (batch < 0) fail(kOp, "cu_seqlens_q is empty; expected [batch + 1], rising from 0");
  p.batch = counted("rows", batch);
  p.causal = options.causal;
  p.window = window_of(options);
  describe_scores(p, check, options);
  p.q = of_q.heads(q);
  p.k = key_heads(k, options);
  p.v = key_heads(v, options);
  p.key_start = indices(check, "key_start", options.key_start, {batch});
  p.key_end = indices(check, "key_end", options.key_end, {batch});
  p.keys_dropped = indices(check, "keys_dropped", options.keys_dropped, {batch});
  p.key_offsets = indices(check, "cu_seqlens_k", options.cu_seqlens_k, {batch + 1});
  p.keys_seen =
      indices(check, "keys_seen", options.keys_seen, {p.is_packed() ? 1 : batch, p.queries});
  if (p.is_packed()) p.keys_seen.row_stride = 0;
  describe_slots(p, check, k, options);
  return p;
}

[[noreturn]] void refuse_row(const AttentionProblem& p, int row) {
  std::string values;
  const auto show = [&](std::string_view name, const Indices& of, bool with_next) {
    if (!of.exists()) return;
    values += formatted("{}{} gives {}", values.empty() ? "" : "; ", name, of.at(row));
    if (with_next) values += formatted(" to {}", of.at(row + 1));
  };
  show("cu_seqlens_q", p.query_offsets, row < p.batch);
  if (row < p.batch) {
    show("cu_seqlens_k", p.key_offsets, true);
    show("key_start", p.key_start, false);
    show("key_end", p.key_end, false);
    show("keys_dropped", p.keys_dropped, false);
  }
  fail(kOp,
       "row {} is out of range or runs backward: {}. There are {} queries and {} slots for keys, "
       "counted from 0",
       row, values, p.queries, p.slots);
}

// Where the host can read them.
void check_index_values(const AttentionProblem& p) {
  for (int row = 0; row < p.sequences(); ++row) {
    const Sequence s = p.sequence(row);
    if (!s.is_valid) refuse_row(p, row);
    for (int query = 0; p.keys_seen.exists() && query < s.queries; ++query) {
      if (p.seen(s, query) >= 0) continue;
      fail(kOp, "keys_seen is {} for query {} of row {}, which has {} keys",
           p.keys_seen.at(row, s.first_query + query), query, row, s.keys - s.first_key);
    }
    if (!p.table.exists() || s.keys == s.first_key) continue;
    const int first_slot = s.first_slot + s.first_key;
    for (int i = first_slot / p.page_size; i * p.page_size < s.first_slot + s.keys; ++i) {
      const std::int64_t page = p.table.at(row, i);
      if (page >= 0 && page < p.pages) continue;
      fail(kOp, "{}[{}, {}] is {}, but k has {} to choose from",
           p.is_paged ? "block_table" : "key_order", row, i, page, p.pages);
    }
  }
}

// Of a number for each query, as `lse` has.
float* per_query(const Checks& check, std::string_view name, const ConstView& view,
                 const AttentionProblem& p) {
  check.output(name, view,
               p.is_packed() ? Dims{p.queries, p.heads()} : Dims{p.batch, p.queries, p.heads()});
  check.dtype(name, view, DType::kFloat32);
  check.contiguous(name, view);
  return static_cast<float*>(const_cast<void*>(view.data));
}

void check_gradient_of(const Checks& check, std::string_view name, View view,
                       const ConstView& like) {
  check.output(name, view, like.shape);
  check.dtype(name, view, like.dtype);
  const Dims strides = view.strides;
  for (int first = 0; first < view.rank() - 1; ++first) {
    for (int second = first + 1; second < view.rank() - 1; ++second) {
      if (view.strides[first] < view.strides[second]) view = view.transpose(first, second);
    }
  }
  if (!view.is_contiguous() || !is_aligned(view.data, 16)) {
    fail(check.op(),
         "{} has strides {}; it must have no gaps, have contiguous vectors, and be aligned to 16 "
         "bytes",
         name, to_string(strides));
  }
}

void run(const View& out, const std::optional<View>& lse, const ConstView& q, const ConstView& k,
         const ConstView& v, Stream stream, const AttentionOptions& options) {
  const auto problem = attention_problem(q.device, out, lse, q, k, v, options);
  if (!problem) return;
  Backend& backend = backend_for(q.device);
  const ConstView tensors[] = {out, q, k, v};
  Workspace::checked({kOp, q.device}, options.workspace,
                     backend.attention_workspace_bytes(*problem), tensors);
  backend.attention(*problem, options.workspace.data(), stream);
}

}  // namespace

std::int64_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                       const AttentionOptions& options) {
  const AttentionProblem problem = describe({kOp, q.device}, q, k, v, options);
  return q.count() == 0 ? 0 : backend_for(q.device).attention_workspace_bytes(problem);
}

std::optional<AttentionProblem> attention_problem(Device device, const View& out,
                                                  const std::optional<View>& lse,
                                                  const ConstView& q, const ConstView& k,
                                                  const ConstView& v,
                                                  const AttentionOptions& options) {
  const Checks check(kOp, device);
  AttentionProblem problem = describe(check, q, k, v, options);
  check.output("out", out, q.shape);
  check.dtype("out", out, q.dtype);
  check.apart(out, "q", q);
  check.apart(out, "k", k);
  check.apart(out, "v", v);
  if (lse) {
    problem.lse = per_query(check, "lse", *lse, problem);
    for (const ConstView& other : {q, k, v, ConstView(out)})
      check.apart(*lse, "another tensor", other);
  }
  if (q.count() == 0) return std::nullopt;
  problem.out = query_layout(options).heads(out);
  if (device.type == DeviceType::kCpu) check_index_values(problem);
  return problem;
}

void attention(const View& out, const ConstView& q, const ConstView& k, const ConstView& v,
               Stream stream, const AttentionOptions& options) {
  run(out, std::nullopt, q, k, v, stream, options);
}

void attention(const View& out, const View& lse, const ConstView& q, const ConstView& k,
               const ConstView& v, Stream stream, const AttentionOptions& options) {
  run(out, lse, q, k, v, stream, options);
}

std::int64_t attention_backward_workspace_bytes(const AttentionPass& forward,
                                                const AttentionOptions& options) {
  const ConstView& q = forward.q;
  const AttentionProblem problem =
      describe({kBackward, q.device}, q, forward.k, forward.v, options);
  return q.count() == 0 ? 0 : backend_for(q.device).attention_gradients_workspace_bytes(problem);
}

std::optional<AttentionGradientProblem> attention_gradient_problem(
    Device device, const AttentionGradients& out, const ConstView& gradient,
    const AttentionPass& forward, const AttentionOptions& options) {
  const Checks check(kBackward, device);
  const auto& [q, k, v, result, lse, lse_gradient] = forward;
  AttentionProblem p = describe(check, q, k, v, options);
  for (const auto& [name, view] : {std::pair{"gradient", gradient}, {"out", result}}) {
    check.input(name, view);
    check.shape(name, view, q.shape);
    check.dtype(name, view, q.dtype);
  }
  p.lse = per_query(check, "lse", lse, p);
  const float* of_lse = lse_gradient ? per_query(check, "lse_gradient", *lse_gradient, p) : nullptr;
  float* of_sinks = out.of_sinks ? per_query(check, "of_sinks", *out.of_sinks, p) : nullptr;
  if (out.of_sinks && !options.sinks) fail(kBackward, "of_sinks is given, but sinks is not");
  check_gradient_of(check, "of_q", out.of_q, q);
  check_gradient_of(check, "of_k", out.of_k, k);
  check_gradient_of(check, "of_v", out.of_v, v);
  const ConstView tensors[] = {out.of_q, out.of_k, out.of_v, gradient, q, k, v, result, lse};
  for (std::size_t written = 0; written < 3; ++written) {
    for (const ConstView& other : std::span(tensors).subspan(written + 1)) {
      check.apart(tensors[written], "another tensor", other);
    }
  }
  for (const ConstView& other : tensors) {
    if (out.of_sinks) check.apart(*out.of_sinks, "another tensor", other);
  }
  if (q.count() == 0) return std::nullopt;
  if (device.type == DeviceType::kCpu) check_index_values(p);
  const Layout& of_queries = query_layout(options);
  p.out = of_queries.heads(
      View{const_cast<void*>(result.data), result.dtype, device, result.shape, result.strides});
  return AttentionGradientProblem{p,
                                  of_queries.heads(gradient),
                                  of_queries.heads(out.of_q),
                                  key_heads(out.of_k, options),
                                  key_heads(out.of_v, options),
                                  of_lse,
                                  of_sinks};
}

void attention_backward(const AttentionGradients& out, const ConstView& gradient,
                        const AttentionPass& forward, Stream stream,
                        const AttentionOptions& options) {
  const Device device = forward.q.device;
  const auto problem = attention_gradient_problem(device, out, gradient, forward, options);
  Backend& backend = backend_for(device);
  const ConstView tensors[] = {out.of_q,  out.of_k,  out.of_v,    gradient,   forward.q,
                               forward.k, forward.v, forward.out, forward.lse};
  Workspace::checked({kBackward, device}, options.workspace,
                     problem ? backend.attention_gradients_workspace_bytes(problem->forward) : 0,
                     tensors);
  for (const View& of : {out.of_k, out.of_v}) backend.clear(of.data, of.bytes(), stream);
  if (problem) backend.attention_gradients(*problem, options.workspace.data(), stream);
}

}  // namespace samebits
