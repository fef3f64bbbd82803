// What the stand-ins for CUDA and for NCCL need of each other.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <string>

namespace dry {

inline long setting(const char* name, long usual) {
  const char* value = getenv(name);
  return value ? atol(value) : usual;
}

// Adds to a row of the process's report.
void count(const std::string& what, double amount = 1);
bool is_on_the_gpu_of(const void* address, cudaStream_t stream);
// Returns once no transfer of this process is stuck.
void await_transfers();

}  // namespace dry
