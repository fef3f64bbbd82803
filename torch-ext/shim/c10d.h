// What `c10d.cpp` and `nccl.cpp` share. `src/c10d.rs` declares their functions for Rust.

#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "guarded.h"

// A backend that times out ends all its transfers without saying whose fault it was, so none ever
// does. The caller watches the other ranks, and aborts.
constexpr std::chrono::milliseconds kNever = std::chrono::hours(24 * 365);

struct Store {
  c10::intrusive_ptr<c10d::Store> inner;

  // Keys under `prefix`, over a connection of its own: a client that waits for a key blocks all
  // other threads that share it.
  c10::intrusive_ptr<c10d::Store> apart(const char* prefix) const {
    return c10::make_intrusive<c10d::PrefixStore>(prefix, inner->clone());
  }
};

struct Backend {
  explicit Backend(c10::intrusive_ptr<c10d::Backend> backend) : inner(std::move(backend)) {}

  c10::intrusive_ptr<c10d::Backend> inner;
  // Held while an operation starts, and not while it is waited for.
  std::mutex mutex;
  std::set<c10d::Work*> running;
  std::atomic<bool> aborted = false;
  // A backend that can fail between calls has this, which then says why.
  std::string (*last_error)() = nullptr;
};
