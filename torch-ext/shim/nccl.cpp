// NCCL as one more backend. This is the only file that needs CUDA's headers.

#include <ATen/cuda/CUDAGraph.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "c10d.h"

// What `graph.cpp` assumes.
static_assert(sizeof(at::cuda::CUDAGraph) <= 512 && cudaStreamCaptureModeThreadLocal == 1);

extern "C" const char* baton_nccl_new(const Store* store, const char* prefix, int rank, int size,
                                      int most_blocks, Backend** out) {
  return guarded([&] {
    using Nccl = c10d::ProcessGroupNCCL;
    auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNever;
    options->group_name = prefix;
    options->config.maxCTAs = most_blocks;
    *out = new Backend(c10::make_intrusive<Nccl>(store->apart(prefix), rank, size, options));
    // libtorch keeps only that there was an error. After a line on its kind, this has NCCL's own words.
    (*out)->last_error = [] {
      std::string detail = c10d::getNcclErrorDetailStr(ncclSystemError);
      size_t words = detail.find("Last error:");
      return "NCCL error\nNCCL broke off a transfer. " + (words == detail.npos ? "" : detail.substr(words));
    };
  });
}
