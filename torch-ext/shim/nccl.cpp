// NCCL as one more backend. This is the only file that needs CUDA's headers.

#include <ATen/cuda/CUDAGraph.h>
#include <torch/headeronly/version.h>

#if TORCH_VERSION_MINOR > 11
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#endif

#include "c10d.h"

// What `graph.cpp` assumes.
static_assert(sizeof(at::cuda::CUDAGraph) <= 1024 && cudaStreamCaptureModeThreadLocal == 1);

extern "C" const char* baton_nccl_new(const Store* store, const char* prefix, int rank, int size,
                                      int most_blocks, Backend** out) {
  return guarded([&] {
    auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kNever;
    options->group_name = prefix;
    options->config.maxCTAs = most_blocks;
#if TORCH_VERSION_MINOR > 11
    options->lazy_init = true;
#endif
    *out = new Backend(c10::make_intrusive<Nccl>(store->apart(prefix), rank, size, options));
    // libtorch keeps only that there was an error. After a line on its kind, this has NCCL's own words.
    (*out)->last_error = [] {
      std::string detail = c10d::getNcclErrorDetailStr(ncclSystemError);
      size_t words = detail.find("Last error:");
      return "NCCL error\nNCCL broke off a transfer. " + (words == detail.npos ? "" : detail.substr(words));
    };
  });
}
