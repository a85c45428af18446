#include "cuda/port.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "core/fail.h"
#include "cuda/collective/collective_kernels.h"
#include "cuda/fused/peer_plan.h"
#include "cuda/fused/reduce_norm.h"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {
namespace {

constexpr std::string_view kOp = "Group";

// Calls `release` with the GPU current.
template <class T, class Release>
std::shared_ptr<T> owned(const Gpu& gpu, T* resource, Release release) {
  return {resource, [&gpu, release](T* it) { clean_up(gpu.index, [&] { release(it); }); }};
}

class GpuBlock final : public Block {
 public:
  GpuBlock(const Name& name, std::shared_ptr<void> memory)
      : Block(name), memory_(std::move(memory)) {
    data_ = static_cast<std::byte*>(memory_.get());
  }

 private:
  std::shared_ptr<void> memory_;
};

// A lazy load could wait for a peer's kernel that waits for it.
void load_kernels() {
  const auto load = [](const void* kernel) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), kOp);
  };
  load(exchange_kernel());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    load(small_all_reduce_kernel(dtype));
    load(reduce_norm_kernel(dtype, RowProblem::Sink::kStore, Scheme::kToken));
    load(reduce_norm_kernel(dtype, RowProblem::Sink::kQuantize, Scheme::kToken));
    load(reduce_norm_kernel(dtype, RowProblem::Sink::kQuantize, Scheme::kGroup));
  }
}

bool is_small_all_reduce(const Collective& call, const HeapLayout& layout) {
  return call.work == Collective::Work::kSum && !call.x.has_all && !call.widens &&
         call.is_aligned && is_aligned(call.outputs[Collective::kData].data, sizeof(uint4)) &&
         call.units * call.x.unit_bytes == kSmallPieceBytes && call.pieces <= layout.channels;
}

std::optional<int> index_of(const Token& uuid) {
  static const std::vector<Token> visible = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count), kOp);
    std::vector<Token> uuids;
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, index), kOp);
      uuids.push_back(std::bit_cast<Token>(properties.uuid));
    }
    return uuids;
  }();
  const auto found = std::ranges::find(visible, uuid);
  return found == visible.end() ? std::nullopt : std::optional<int>(found - visible.begin());
}

// Zero if there is none.
unsigned long long capture_of(Stream stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id), kOp);
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

bool has_finished(cudaError_t status) {
  if (status != cudaErrorNotReady) check(status, "synchronize");
  return status == cudaSuccess;
}

class GpuPort final : public Port {
 public:
  explicit GpuPort(const Gpu& gpu) : gpu_(gpu) {
    const DeviceScope scope(gpu_.index);
    load_kernels();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kOp);
    stream_ = owned(gpu_, stream, cudaStreamDestroy);
    for (Latest* latest : {&eager_, &captured_}) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), kOp);
      latest->event = owned(gpu_, event, cudaEventDestroy);
    }
    void* status = nullptr;
    check(cudaHostAlloc(&status, sizeof(Status), cudaHostAllocMapped), kOp);
    status_ = owned(gpu_, new (status) Status, cudaFreeHost);
  }

  Site site() const override {
    return {.gpu = gpu_.uuid,
            .multiprocessors = gpu_.multiprocessors,
            .most_channels = gpu_.multiprocessors * (kResidentThreads / kExchangeThreads)};
  }

  // Larger pieces need fewer meetings, and smaller ones stay in L2.
  Tuning tuning() const override {
    return {.least_piece = kSmallPieceBytes,
            .piece = 32 << 10,
            .piece_of_rows = 64 << 10,
            .one_shot_bytes = 2 << 20,
            .lending_bytes = 1 << 20};
  }

  Status& status() override { return *status_; }

  std::shared_ptr<Block> allocate(const HeapLayout& layout, bool for_other_processes) override {
    const DeviceScope scope(gpu_.index);
    // CUDA shares whole pages, with whatever else it has put on them.
    constexpr std::int64_t kPageBytes = 2 << 20;
    Block::Name name{new_token(),
                     round_up(layout.block_bytes(), for_other_processes ? kPageBytes : 1)};
    void* data = try_allocate(name.bytes);
    if (data == nullptr) return nullptr;
    const auto memory = owned(gpu_, data, cudaFree);
    check(cudaMemsetAsync(data, 0, layout.outboxes_start(), stream_.get()), kOp);
    check(cudaStreamSynchronize(stream_.get()), kOp);
    // If this fails, so does a peer's `open`, which is where another transport gets its turn.
    cudaIpcMemHandle_t handle{};
    static_assert(sizeof(handle) == sizeof(name.handle));
    if (for_other_processes && cudaIpcGetMemHandle(&handle, data) != cudaSuccess)
      cudaGetLastError();
    std::memcpy(name.handle.data(), &handle, sizeof(handle));
    return std::make_shared<GpuBlock>(name, memory);
  }

  std::shared_ptr<Block> open(const Block::Name& name) override {
    const DeviceScope scope(gpu_.index);
    cudaIpcMemHandle_t handle{};
    std::memcpy(&handle, name.handle.data(), sizeof(handle));
    void* data = nullptr;
    check(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess), "CUDA IPC");
    return std::make_shared<GpuBlock>(name, owned(gpu_, data, cudaIpcCloseMemHandle));
  }

  void reach(const Site& other, bool is_in_process) override {
    // CUDA cannot be asked about a GPU that is hidden from this process.
    const std::optional<int> peer = index_of(other.gpu);
    if (!peer || peer == gpu_.index) return;
    int has_atomics = 0;
    check(cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported, gpu_.index,
                                    *peer),
          "peer access");
    if (has_atomics == 0) {
      fail("peer access", "the link from cuda:{} to cuda:{} has no native atomics", gpu_.index,
           *peer);
    }
    if (!is_in_process) return;
    const DeviceScope scope(gpu_.index);
    const cudaError_t status = cudaDeviceEnablePeerAccess(*peer, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "peer access");
    cudaGetLastError();
  }

  Stream stream() const override { return {stream_.get()}; }

  bool follow(Stream stream) override {
    const DeviceScope scope(gpu_.index);
    capture_ = capture_of(stream);
    const Latest& before = latest();
    if (before.stream && before.stream != stream && before.capture == capture_) {
      check(cudaStreamWaitEvent(native(stream), before.event.get()), kOp);
    }
    return capture_ != 0;
  }

  void lead(Stream stream) override {
    const DeviceScope scope(gpu_.index);
    check(cudaEventRecord(latest().event.get(), native(stream)), kOp);
    latest().stream = stream;
    latest().capture = capture_;
  }

  void run(const HeapHandle& heap, const Collective& call, Stream stream,
           const std::function<void()>&) override {
    const DeviceScope scope(gpu_.index);
    const std::string_view op = to_string(call.request.operation);
    Launch launch{.kernel = exchange_kernel(),
                  .blocks = channels_for(call, heap.layout),
                  .threads = kExchangeThreads,
                  .overlaps_previous = gpu_.is_hopper()};
    if (is_small_all_reduce(call, heap.layout))
      launch.kernel = small_all_reduce_kernel(call.x.dtype);
    if (call.norm == nullptr) return launch_kernel(gpu_, op, launch, stream, heap, call);

    RowProblem norm = *call.norm;
    if (call.outputs[Collective::kData].has_all) norm.out.data = heap.blocks[heap.rank];
    if (call.outputs[Collective::kScale].has_all) norm.summary.data = heap.blocks[heap.rank];
    // Narrow rows still have enough warps to copy them.
    const int warps = static_cast<int>(
        greater(ceil_div(norm.width, kWarpSize * kUsualPacks * kPackColumns), kLeastNormWarps));
    launch.kernel = reduce_norm_kernel(call.x.dtype, norm.sink, norm.scheme);
    launch.threads = warps * kWarpSize;
    launch.shared_bytes = static_cast<int>(2 * sizeof(float)) * warps;
    launch.blocks =
        lesser(launch.blocks, heap.layout.multiprocessors * (kResidentThreads / kWarpSize / warps));
    launch_kernel(gpu_, op, launch, stream, heap, call, norm);
  }

  std::optional<Fusion> fuse(const HeapHandle& heap, const SummedProduct& product) const override {
    return gpu::fuse(gpu_, heap, product);
  }

  bool is_idle(Stream stream) override {
    const DeviceScope scope(gpu_.index);
    // Otherwise asking would spoil what another rank's thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t of_collectives = cudaEventQuery(eager_.event.get());
    const cudaError_t of_stream = cudaStreamQuery(native(stream));
    cudaThreadExchangeStreamCaptureMode(&mode);
    return has_finished(of_collectives) && has_finished(of_stream);
  }

 private:
  static constexpr int kLeastNormWarps = 4;

  // The last collective. Nothing outside a capture can wait for one inside it, or the reverse.
  struct Latest {
    std::shared_ptr<CUevent_st> event;
    std::optional<Stream> stream;
    unsigned long long capture = 0;
  };

  Latest& latest() { return capture_ == 0 ? eager_ : captured_; }

  const Gpu& gpu_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<Status> status_;
  Latest eager_;
  Latest captured_;
  unsigned long long capture_ = 0;  // of the collective that is being started
};

}  // namespace

std::unique_ptr<Port> open_port(const Gpu& gpu) { return std::make_unique<GpuPort>(gpu); }

}  // namespace samebits::gpu
