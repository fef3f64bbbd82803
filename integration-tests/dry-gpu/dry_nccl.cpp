// A stand-in for NCCL, which carries nothing and waits for no peer. It logs each GPU's operations, so
// that their order can be checked afterwards, and fails where a test asks it to.

#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>
#include <thread>

#include "dry_gpu.h"

using namespace dry;

struct ncclComm {
  std::string name;
  int rank, size, device;
  void* buffers = nullptr;
  std::atomic<std::thread::id> launcher;
  std::atomic<bool> is_stuck = false, is_broken = false, is_aborted = false;
};

namespace {

constexpr size_t kCommunicatorBytes = 300 << 20;

std::atomic<long> operations = 0, stuck_communicators = 0, groups = 0;
std::atomic<const char*> last_error = "";
thread_local long group_depth = 0, group = 0;

bool is_this_rank(const char* variable) { return setting(variable, -1) == setting("RANK", 0); }

// A line has the GPU, the number of the launch, the communicator, this rank in it, its size, the
// operation, the peer or -1, and the elements.
void log(const ncclComm& comm, const char* operation, int peer, size_t elements) {
  static FILE* file = [] {
    const char* prefix = getenv("DRY_GPU_REPORT");
    return prefix ? fopen((prefix + ("." + std::to_string(getpid())) + ".nccl").c_str(), "w") : nullptr;
  }();
  if (!file) return;
  fprintf(file, "%d\t%ld\t%s\t%d\t%d\t%s\t%d\t%zu\n", comm.device, group_depth ? group : ++groups,
          comm.name.c_str(), comm.rank, comm.size, operation, peer, elements);
  fflush(file);
}

ncclResult_t fail(ncclResult_t result, const char* why) { return last_error = why, result; }

ncclResult_t launch(ncclComm_t comm, const char* operation, int peer, const void* data, size_t elements,
                    cudaStream_t stream) {
  if (comm->is_aborted) return fail(ncclInvalidArgument, "the communicator was aborted");
  if (!is_on_the_gpu_of(data, stream)) count("fault: NCCL uses another GPU's memory");
  comm->launcher = std::this_thread::get_id();
  if (++operations == setting("DRY_GPU_STUCK_TRANSFER", 0)) {
    if (is_this_rank("DRY_GPU_DYING_RANK")) raise(SIGKILL);
    if (is_this_rank("DRY_GPU_REFUSING_RANK")) return fail(ncclSystemError, "the dry link is down");
    if (is_this_rank("DRY_GPU_BROKEN_RANK")) comm->is_broken = true, last_error = "the dry link broke";
    comm->is_stuck = true, ++stuck_communicators;
  }
  log(*comm, operation, peer, elements);
  return ncclSuccess;
}

ncclResult_t collective(ncclComm_t comm, const char* operation, const void* data, size_t elements,
                        cudaStream_t stream) {
  count("nccl_collectives");
  return launch(comm, operation, -1, data, elements, stream);
}

}  // namespace

void dry::await_transfers() {
  while (stuck_communicators > 0) usleep(1000);
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* out) {
  static std::atomic<int> made;
  *out = {};
  return snprintf(out->internal, sizeof out->internal, "%d.%d", getpid(), ++made), ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  auto* comm = new ncclComm{id.internal, rank, size};
  cudaGetDevice(&comm->device);
  // Without a check against captures: NCCL's own threads allocate in relaxed mode.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaError_t error = cudaMalloc(&comm->buffers, kCommunicatorBytes);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error) return cudaGetLastError(), fail(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  count("communicators");
  if (config && config->maxCTAs > 0) count("communicators with maxCTAs");
  for (const char* name : {"NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}) {
    if (getenv(name)) count("communicators with " + (name + ("=" + std::string(getenv(name)))));
  }
  log(*comm, "init", -1, 0);
  return *out = comm, ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  count("communicators aborted");
  if (comm->is_stuck.exchange(false)) --stuck_communicators;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* out) { return *out = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* out) { return *out = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) {
  // Not to the thread that launches: a link breaks after the call has returned.
  bool is_seen = comm->is_broken && comm->launcher != std::this_thread::get_id();
  return *out = is_seen ? ncclRemoteError : ncclSuccess, ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGroupStart() {
  if (group_depth++ == 0) group = ++groups;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() { return --group_depth, ncclSuccess; }

ncclResult_t ncclSend(const void* data, size_t elements, ncclDataType_t, int to, ncclComm_t comm, cudaStream_t stream) {
  count("nccl_sends"), count("nccl_elements_sent", elements);
  return launch(comm, "send", to, data, elements, stream);
}
ncclResult_t ncclRecv(void* data, size_t elements, ncclDataType_t, int from, ncclComm_t comm, cudaStream_t stream) {
  count("nccl_receives"), count("nccl_elements_received", elements);
  return launch(comm, "receive", from, data, elements, stream);
}
ncclResult_t ncclAlltoAll(const void* data, void*, size_t elements, ncclDataType_t, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, "all-to-all", data, elements, stream);
}
ncclResult_t ncclAllGather(const void* data, void*, size_t elements, ncclDataType_t, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, "all-gather", data, elements, stream);
}
ncclResult_t ncclAllReduce(const void* data, void*, size_t elements, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(comm, "all-reduce", data, elements, stream);
}
ncclResult_t ncclReduceScatter(const void* data, void*, size_t elements, ncclDataType_t, ncclRedOp_t, ncclComm_t comm,
                               cudaStream_t stream) {
  return collective(comm, "reduce-scatter", data, elements, stream);
}
ncclResult_t ncclBcast(void* data, size_t elements, ncclDataType_t, int, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, "broadcast", data, elements, stream);
}
}
