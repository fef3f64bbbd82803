// CUDA graphs, and a stand-in for them on the CPU that replays a list of operations.
//
// The program links only libtorch's CPU half, so `at::cuda::CUDAGraph` is reached by the names
// that its functions have in libtorch 2.11 and 2.16.

#include "graph.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <optional>

#include "account.h"
#include "guarded.h"

namespace {

template <typename Function>
Function* in_libtorch_cuda(const char* name) {
  static void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  // As libtorch itself would find it: in a preloaded library first.
  void* function = dlsym(RTLD_DEFAULT, name);
  if (!function && library) function = dlsym(library, name);
  TORCH_CHECK(function, "this libtorch has no ", name);
  return reinterpret_cast<Function*>(function);
}

// Other threads may go on allocating and waiting meanwhile: `cudaStreamCaptureModeThreadLocal`.
constexpr int kThisThreadOnly = 1;

class CudaGraph {
 public:
  CudaGraph() { in_libtorch_cuda<void(void*, bool)>("_ZN2at4cuda9CUDAGraphC1Eb")(object_, false); }
  CudaGraph(const CudaGraph&) = delete;
  ~CudaGraph() { in_libtorch_cuda<void(void*)>("_ZN2at4cuda9CUDAGraphD1Ev")(object_); }

  void begin(c10::MempoolId_t pool) {
    in_libtorch_cuda<void(void*, c10::MempoolId_t, int)>(
        "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode")(object_, pool,
                                                                                   kThisThreadOnly);
  }

  void end(c10::Stream stream) {
    // It would warn of a graph without work, such as the backward pass of a view.
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } deaf;
    c10::WarningUtils::WarningHandlerGuard quiet(&deaf);
    auto* end = in_libtorch_cuda<void(void*)>("_ZN2at4cuda9CUDAGraph11capture_endEv");
    try {
      end(object_);
    } catch (...) {
      // After a capture that CUDA refused, libtorch's allocator and generator still take it to be
      // under way. Only the end of a sound one resets them, so they get an empty one.
      auto* begin = in_libtorch_cuda<int(void*, int)>("cudaStreamBeginCapture");
      if (begin(stream.native_handle(), kThisThreadOnly) == 0) guarded([&] { end(object_); });
      throw;
    }
  }

  void replay() {
    static auto* replay = in_libtorch_cuda<void(void*)>("_ZN2at4cuda9CUDAGraph6replayEv");
    replay(object_);
  }

 private:
  // `nccl.cpp`, which has CUDA's headers, asserts that this is enough.
  alignas(std::max_align_t) char object_[1024];
};

}  // namespace

struct Pool {
  at::Device device;
  c10::MempoolId_t id{};

  ~Pool() {
    if (device.is_cuda()) guarded([&] { c10::getDeviceAllocator(at::kCUDA)->emptyCache(id); });
  }
};

struct Captured {
  // First, so that it is released after the graph.
  std::shared_ptr<Pool> pool;
  std::optional<CudaGraph> on_gpu;
  std::vector<Call> on_cpu;
  std::optional<Watch> watch;
};

using PoolHandle = std::shared_ptr<Pool>;
using GraphHandle = std::shared_ptr<Captured>;

extern "C" {

const char* baton_pool_new(int64_t gpu, PoolHandle** out) {
  return guarded([&] {
    PoolHandle pool(new Pool{at::kCPU});
    if (gpu >= 0) {
      pool->id = in_libtorch_cuda<c10::MempoolId_t()>("_ZN2at4cuda17graph_pool_handleEv")();
      pool->device = {at::kCUDA, static_cast<c10::DeviceIndex>(gpu)};
    }
    *out = new PoolHandle(std::move(pool));
  });
}

void baton_pool_free(PoolHandle* pool) { delete pool; }

const char* baton_empty_gpu_cache() {
  return guarded([] { c10::getDeviceAllocator(at::kCUDA)->emptyCache(); });
}

int64_t baton_reserved_by_thread() { return reserved_by_thread; }

// On the thread's stream, which must not be the default one.
const char* baton_capture_begin(const PoolHandle* pool, GraphHandle** out) {
  return guarded([&] {
    auto graph = std::make_shared<Captured>();
    graph->pool = *pool;
    if (graph->pool->device.is_cuda()) graph->on_gpu.emplace().begin(graph->pool->id);
    graph->watch.emplace(graph->on_gpu ? nullptr : &graph->on_cpu);
    *out = new GraphHandle(std::move(graph));
  });
}

const char* baton_capture_end(const GraphHandle* handle) {
  return guarded([&] {
    Captured& graph = **handle;
    graph.watch.reset();
    if (!graph.on_gpu) return;
    graph.on_gpu->end(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(graph.pool->device));
  });
}

const char* baton_graph_replay(const GraphHandle* handle) {
  return guarded([&] {
    if ((*handle)->on_gpu) (*handle)->on_gpu->replay();
    for (const Call& call : (*handle)->on_cpu) call.repeat();
  });
}

void baton_graph_free(GraphHandle* graph) { delete graph; }

const char* baton_graph_input(const at::Tensor* like, at::Tensor** out) {
  return guarded([&] {
    // The stand-in computes while it captures, so it needs values, which it must not replay.
    c10::impl::ExcludeDispatchKeyGuard unwatched(c10::DispatchKey::Fake);
    *out = new at::Tensor(like->is_cuda() ? at::empty(like->sizes(), like->options())
                                          : like->detach().clone());
  });
}

const char* baton_graph_view(const GraphHandle* graph, const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] {
    TORCH_CHECK(tensor->device() == (*graph)->pool->device, "it gives a tensor of another device");
    if (tensor->is_cpu()) {
      *out = new at::Tensor(tensor->variable_data());
      return;
    }
    *out = new at::Tensor(at::from_blob(
        tensor->data_ptr(), tensor->sizes(), tensor->strides(), [keeps_the_pool = *graph](void*) {},
        tensor->options(), tensor->device()));
  });
}
}
