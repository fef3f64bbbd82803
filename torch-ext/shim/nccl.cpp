// NCCL as one more backend. This is the only file that needs CUDA's headers.

#include <ATen/cuda/CUDAGraph.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "c10d.h"

// What `graph.cpp` assumes.
static_assert(sizeof(at::cuda::CUDAGraph) <= 512 && cudaStreamCaptureModeThreadLocal == 1);

extern "C" const char* baton_nccl_new(const Store* store, const char* prefix, int rank, int size,
                                      Backend** out) {
  return guarded([&] {
    using Nccl = c10d::ProcessGroupNCCL;
    auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNever;
    options->group_name = prefix;
    *out = new Backend(c10::make_intrusive<Nccl>(store->apart(prefix), rank, size, options));
  });
}
