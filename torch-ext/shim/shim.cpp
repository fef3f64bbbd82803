// The libtorch calls that tch does not bind. `src/ffi.rs` declares them for Rust.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include "guarded.h"

using torch::autograd::Edge;

namespace {

at::Generator seeded_generator(at::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  generator.set_current_seed(seed);
  return generator;
}

}  // namespace

extern "C" {

const char* baton_gradient_edge(const at::Tensor* tensor, Edge** out) {
  return guarded([&] {
    *out = tensor->requires_grad() ? new Edge(torch::autograd::impl::gradient_edge(*tensor))
                                   : nullptr;
  });
}

void baton_free_edge(Edge* edge) { delete edge; }

const char* baton_backward(const Edge* const* roots, const at::Tensor* const* root_gradients,
                           size_t root_count, const Edge* const* targets, size_t target_count,
                           at::Tensor** out) {
  return guarded([&] {
    // Otherwise a GPU's pass is handed to another thread and waited for, once for each layer.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    auto gradients = torch::autograd::Engine::get_default_engine().execute(
        gather(roots, root_count), gather(root_gradients, root_count), /*keep_graph=*/false,
        /*create_graph=*/false, /*accumulate_grad=*/false, gather(targets, target_count));
    for (size_t i = 0; i < target_count; ++i) {
      out[i] = gradients[i].defined() ? new at::Tensor(std::move(gradients[i])) : nullptr;
    }
  });
}

const char* baton_compact(const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] {
    at::Tensor plain = tensor->detach();
    bool whole = plain.is_contiguous() && plain.storage_offset() == 0 &&
                 plain.storage().nbytes() == plain.nbytes();
    if (!whole) plain = plain.clone(at::MemoryFormat::Contiguous);
    // A contiguous tensor may still have any stride on a dimension of size one.
    *out = new at::Tensor(plain.view({-1}).view(plain.sizes()));
  });
}

const char* baton_fused_adamw(const at::Tensor* const* weights, const at::Tensor* const* gradients,
                              const at::Tensor* const* first_moments,
                              const at::Tensor* const* second_moments, size_t count, double step,
                              double learning_rate, double beta1, double beta2,
                              double weight_decay, double epsilon, double gradient_divisor) {
  return guarded([&] {
    auto options = weights[0]->options();
    std::vector<at::Tensor> steps(count, at::full({}, step, options));
    std::optional<at::Tensor> divisor;
    if (gradient_divisor != 1.0) divisor = at::full({}, gradient_divisor, options);
    at::_fused_adamw_(gather(weights, count), gather(gradients, count),
                      gather(first_moments, count), gather(second_moments, count), {}, steps,
                      learning_rate, beta1, beta2, weight_decay, epsilon, /*amsgrad=*/false,
                      /*maximize=*/false, divisor, std::nullopt);
  });
}

const char* baton_fill_uniform(at::Tensor* tensor, uint64_t seed, double low, double high) {
  return guarded([&] { tensor->uniform_(low, high, seeded_generator(tensor->device(), seed)); });
}

const char* baton_fill_normal(at::Tensor* tensor, uint64_t seed, double deviation) {
  return guarded([&] { tensor->normal_(0, deviation, seeded_generator(tensor->device(), seed)); });
}

// A `gpu` of -1 is the CPU.
const char* baton_seed_default_generator(int64_t gpu, uint64_t seed) {
  return guarded([&] {
    at::Device device(gpu < 0 ? at::kCPU : at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
    at::Generator generator = at::globalContext().defaultGenerator(device);
    std::lock_guard held(generator.mutex());
    generator.set_current_seed(seed);
  });
}

const char* baton_storage_holders(const at::Tensor* tensor, size_t* out) {
  return guarded([&] { *out = tensor->storage().use_count(); });
}

void baton_use_deterministic_kernels() {
  // With warnings alone, attention keeps its other kernel.
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

const char* baton_allow_tf32(bool allowed) {
  return guarded([&] { at::globalContext().setAllowTF32CuBLAS(allowed); });
}

const char* baton_cuda_free_bytes(int64_t index, uint64_t* out) {
  return guarded(
      [&] { *out = at::accelerator::getMemoryInfo(static_cast<c10::DeviceIndex>(index)).first; });
}
}
