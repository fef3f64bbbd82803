// What `graph.cpp`, `graph_watch.cpp` and `imitation.cpp` share.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

// One call of an operation, which holds on to its tensors.
struct Call {
  c10::OperatorHandle operation;
  torch::jit::Stack arguments, results;

  // Runs it again, and leaves its results where they were.
  void repeat() const;
};

// Takes an operation of a thread that imitates a GPU. `keys` are those that remain.
void imitate(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// While it lives, the thread's operations are refused if no graph could replay them. That has to
// be known before CUDA sees them: it takes a copy from the host's memory without complaint.
class Watch {
 public:
  // With `calls`, the operations are also listed there.
  explicit Watch(std::vector<Call>* calls);
  ~Watch();

 private:
  c10::impl::IncludeDispatchKeyGuard key_;
};
