// A CPU allocator that charges each block to an account.

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <dlfcn.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "account.h"
#include "guarded.h"

namespace {

// Sits in front of each block's data, and keeps that aligned.
struct alignas(c10::gAlignment) Header {
  void* block;
  Charge charge;
};

void free_block(void* data) {
  if (!data) return;
  Header* header = static_cast<Header*>(data) - 1;
  header->charge.move_to(nullptr);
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

struct CountingAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0) {
      // Aligned by hand: glibc's posix_memalign asks for more than it keeps, so the block that one
      // tensor frees is too small for the next of the same size, and the heap fills with holes.
      size_t space = sizeof(Header) + bytes + alignof(Header);
      void* block = space < bytes ? nullptr : imitates_gpu ? std::calloc(space, 1) : std::malloc(space);
      TORCH_CHECK_WITH(OutOfMemoryError, block, "out of memory: cannot allocate ", bytes, " bytes");
      prefer_huge_pages(block, space);
      void* place = block;
      std::align(alignof(Header), sizeof(Header) + bytes, place, space);
      auto* header = new (place) Header{block, {static_cast<int64_t>(bytes)}};
      header->charge.move_to(charged);
      data = header + 1;
    }
    return {data, data, free_block, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

thread_local bool is_own_thread = false;

// Serves Baton's own threads in a process that is another program's, and passes the others on to the
// allocator that was there. oneDNN frees a block through whichever allocator is current by then, so
// this one knows its own blocks by their addresses.
struct GuestAllocator final : CountingAllocator {
  struct Shard {
    std::mutex mutex;
    std::unordered_set<void*> blocks;
  };

  static inline c10::Allocator* host = nullptr;

  static Shard& shard_of(void* data) {
    static auto* shards = new std::array<Shard, 61>;
    return (*shards)[reinterpret_cast<uintptr_t>(data) / c10::gAlignment % shards->size()];
  }

  static void free_any(void* data) {
    Shard& shard = shard_of(data);
    std::unique_lock held(shard.mutex);
    bool is_own = shard.blocks.erase(data);
    held.unlock();
    is_own ? free_block(data) : host->raw_deallocate(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0 || !(is_own_thread || charged)) return host->allocate(bytes);
    void* data = CountingAllocator::allocate(bytes).release_context();
    Shard& shard = shard_of(data);
    std::lock_guard held(shard.mutex);
    shard.blocks.insert(data);
    return {data, data, free_any, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_any; }
};

bool is_in_a_library() {
  Dl_info own, program;
  return dladdr(reinterpret_cast<void*>(free_block), &own) &&
         dladdr(reinterpret_cast<void*>(getauxval(AT_PHDR)), &program) &&
         own.dli_fbase != program.dli_fbase;
}

const bool is_guest = is_in_a_library();

// A program's allocator is there before `main`, and so before any block. Neither allocator is ever
// destroyed, because tensors may outlive static objects.
const bool installed =
    !is_guest && (c10::SetCPUAllocator(new CountingAllocator, /*priority=*/1), true);

void install_as_guest() {
  static std::once_flag once;
  std::call_once(once, [] {
    GuestAllocator::host = c10::GetCPUAllocator();
    c10::SetCPUAllocator(new GuestAllocator, /*priority=*/1);
  });
}

}  // namespace

extern "C" {

bool baton_is_guest() { return is_guest; }

void baton_claim_thread() {
  if (is_guest) install_as_guest();
  is_own_thread = true;
}

Account* baton_account_new() { return new Account; }

void baton_account_release(Account* account) { account->release(); }

void baton_account_add(Account* account, int64_t bytes) { account->add(bytes); }

int64_t baton_account_live(const Account* account) { return account->live; }

int64_t baton_account_take_peak(Account* account) { return account->peak.exchange(account->live); }

void baton_charge_thread(Account* account) { charged = account; }

// Moves a tensor's block to the account, which may be null.
const char* baton_recharge(const at::Tensor* tensor, Account* account) {
  return guarded([&] {
    const c10::DataPtr& block = tensor->storage().data_ptr();
    if (tensor->is_cuda()) {
      recharge_on_gpu(*tensor, account);
    } else if (block.get() && (block.get_deleter() == free_block ||
                               block.get_deleter() == GuestAllocator::free_any)) {
      (static_cast<Header*>(block.get()) - 1)->charge.move_to(account);
    }
  });
}
}
