// What `memory.cpp` and `gpu_memory.cpp` share.

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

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

// One block's bytes, and who pays for them.
struct Charge {
  int64_t bytes;
  Account* account = nullptr;

  void move_to(Account* next) {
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

// Pays for what the thread allocates. It may be null.
inline thread_local Account* charged = nullptr;

// While this is set, the thread's new blocks read as zeros; see `imitation.cpp`.
inline thread_local bool imitates_gpu = false;

// All that the thread has made a GPU's allocator take from the driver.
inline thread_local int64_t reserved_by_thread = 0;

void recharge_on_gpu(const at::Tensor& tensor, Account* account);
