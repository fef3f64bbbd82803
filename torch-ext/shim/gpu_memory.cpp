// Charges each block of a GPU to an account, by listening to libtorch's caching allocator.
//
// Its statistics would not do: they go on counting a freed block for as long as another stream may
// use it, and they do not say whose it was.

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/headeronly/version.h>

#include <array>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "account.h"
#include "guarded.h"

using c10::CachingDeviceAllocator::AllocatorTraceTracker;
using c10::CachingDeviceAllocator::TraceEntry;

// The table of virtual functions of libtorch's `CUDAAllocator`, as far as the one that is
// needed. Its own header needs CUDA's, which a build for CPUs lacks.
template <int kCount>
struct UnusedFunctions : UnusedFunctions<kCount - 1> {
  virtual void unused(std::integral_constant<int, kCount>) = 0;
};
template <>
struct UnusedFunctions<0> : c10::DeviceAllocator {};
struct CudaAllocator : UnusedFunctions<TORCH_VERSION_MINOR == 11 ? 31 : 38> {
  virtual void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) = 0;
};

namespace {

// One GPU's charged blocks, by address.
struct Ledger {
  std::mutex mutex;
  std::unordered_map<size_t, Charge> blocks;

  void charge(size_t address, size_t bytes, Account* account) {
    std::lock_guard held(mutex);
    auto block = blocks.try_emplace(address, Charge{static_cast<int64_t>(bytes)}).first;
    block->second.move_to(account);
    if (!account) blocks.erase(block);
  }
};

Ledger& ledger(c10::DeviceIndex gpu) {
  // Never destroyed, because tensors may outlive static objects.
  static auto* all = new std::array<Ledger, std::numeric_limits<c10::DeviceIndex>::max()>;
  return (*all)[gpu];
}

// Runs on the thread that allocates or frees.
void hear(const TraceEntry& entry) {
  switch (entry.action_) {
    case TraceEntry::ALLOC:
      if (charged) ledger(entry.device_).charge(entry.addr_, entry.size_, charged);
      break;
    case TraceEntry::FREE_REQUESTED:
      ledger(entry.device_).charge(entry.addr_, entry.size_, nullptr);
      break;
    case TraceEntry::SEGMENT_ALLOC:
    case TraceEntry::SEGMENT_MAP:
      reserved_by_thread += static_cast<int64_t>(entry.size_);
      break;
    default:
      break;
  }
}

}  // namespace

void recharge_on_gpu(const at::Tensor& tensor, Account* account) {
  const c10::Storage& storage = tensor.storage();
  if (!storage.data()) return;
  auto address = reinterpret_cast<size_t>(storage.data());
  ledger(tensor.device().index()).charge(address, storage.nbytes(), account);
}

// Once for the process.
extern "C" const char* baton_count_gpu_memory() {
  return guarded([] {
    at::globalContext().lazyInitDevice(at::kCUDA);
    auto* allocator = static_cast<CudaAllocator*>(c10::getDeviceAllocator(at::kCUDA));
    allocator->attachAllocatorTraceTracker(hear);
  });
}
