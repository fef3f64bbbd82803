// A CPU allocator that charges each block to an account, and the CUDA allocator's figures.

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>

#include "guarded.h"

// It lives for as long as its owner or any block that is charged to it.
struct Account {
  std::atomic<int64_t> live{0}, peak{0}, holders{1};

  void add(int64_t bytes) {
    int64_t now = live += bytes, highest = peak;
    while (now > highest && !peak.compare_exchange_weak(highest, now)) {
    }
  }

  void release() {
    if (--holders == 0) delete this;
  }
};

namespace {

thread_local Account* charged = nullptr;

// Sits in front of each block's data, and keeps that aligned.
struct alignas(c10::gAlignment) Header {
  void* block;
  int64_t bytes;
  Account* account;

  void charge_to(Account* next) {
    if (next == account) return;
    if (account) {
      account->add(-bytes);
      account->release();
    }
    if ((account = next)) {
      ++account->holders;
      account->add(bytes);
    }
  }
};

void free_block(void* data) {
  if (!data) return;
  Header* header = static_cast<Header*>(data) - 1;
  header->charge_to(nullptr);
  std::free(header->block);
}

// A product walks a matrix across its rows, and with small pages misses the TLB at almost each.
// The advice reaches past the block, because malloc writes there before the next one is advised.
// It may fail for a part that is not mapped, and holds for the rest all the same.
void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  if (bytes < page / 8) return;
  uintptr_t start = reinterpret_cast<uintptr_t>(block), first = start / page;
  madvise(reinterpret_cast<void*>(first * page), ((start + bytes) / page + 2 - first) * page,
          MADV_HUGEPAGE);
#endif
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0) {
      // Aligned by hand: glibc's posix_memalign asks for more than it keeps, so the block that one
      // tensor frees is too small for the next of the same size, and the heap fills with holes.
      size_t space = sizeof(Header) + bytes + alignof(Header);
      void* block = space > bytes ? std::malloc(space) : nullptr;
      TORCH_CHECK_WITH(OutOfMemoryError, block, "out of memory: cannot allocate ", bytes, " bytes");
      prefer_huge_pages(block, space);
      void* place = block;
      std::align(alignof(Header), sizeof(Header) + bytes, place, space);
      auto* header = new (place) Header{block, static_cast<int64_t>(bytes), nullptr};
      header->charge_to(charged);
      data = header + 1;
    }
    return {data, data, free_block, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Before `main`, because oneDNN frees a block through whichever allocator is current by then.
// Never destroyed, because tensors may outlive static objects.
const bool installed = (c10::SetCPUAllocator(new CountingAllocator, /*priority=*/1), true);

}  // namespace

extern "C" {

Account* baton_account_new() { return new Account; }

void baton_account_release(Account* account) { account->release(); }

void baton_account_add(Account* account, int64_t bytes) { account->add(bytes); }

int64_t baton_account_live(const Account* account) { return account->live; }

int64_t baton_account_take_peak(Account* account) { return account->peak.exchange(account->live); }

void baton_charge_thread(Account* account) { charged = account; }

// Moves a CPU tensor's block to the account, and gives the size of any tensor's storage.
const char* baton_recharge(const at::Tensor* tensor, Account* account, int64_t* bytes) {
  return guarded([&] {
    const c10::DataPtr& block = tensor->storage().data_ptr();
    if (block.get() && block.get_deleter() == free_block) {
      (static_cast<Header*>(block.get()) - 1)->charge_to(account);
    }
    *bytes = static_cast<int64_t>(tensor->storage().nbytes());
  });
}

// The bytes that tensors hold on a GPU, now and at most since the last call. Both include blocks
// that were freed while another stream may still use them: `waiting` has their size, rounded up.
const char* baton_cuda_take_usage(int64_t index, int64_t* live, int64_t* peak, int64_t* waiting) {
  return guarded([&] {
    auto device = static_cast<c10::DeviceIndex>(index);
    auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    auto stats = at::accelerator::getDeviceStats(device);
    at::accelerator::resetPeakStats(device);
    *live = stats.requested_bytes[all].current;
    *peak = stats.requested_bytes[all].peak;
    *waiting = stats.active_bytes[all].current - stats.allocated_bytes[all].current;
  });
}
}
