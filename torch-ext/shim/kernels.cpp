// What kernels written in Rust need of libtorch: a node in autograd's graph, and its threads.

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/headeronly/version.h>

#include "guarded.h"

using torch::autograd::variable_list;

// Takes over `gradient`, and hands over a new tensor for each input. Fails as `guarded` does.
using RunRule = const char* (*)(void* rule, at::Tensor* gradient, at::Tensor** out, size_t count);
using FreeRule = void (*)(void* rule);

namespace {

struct KernelBackward final : torch::autograd::Node {
  std::shared_ptr<void> rule;
  RunRule run = nullptr;

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(rule, "the backward pass of a kernel ran twice");
    TORCH_CHECK(!c10::GradMode::is_enabled(), "a kernel has no second derivative");
    variable_list results(num_outputs());
    // libtorch's symbolic zeros have no memory to read, and count as no gradient.
    if (!gradients[0].defined() || gradients[0]._is_zerotensor()) return results;
    std::vector<at::Tensor*> made(results.size());
    auto* gradient = new at::Tensor(gradients[0].resolve_neg().contiguous());
    const char* error = run(rule.get(), gradient, made.data(), made.size());
    TORCH_CHECK(!error, error);
    for (size_t i = 0; i < made.size(); ++i) results[i] = *std::unique_ptr<at::Tensor>(made[i]);
    return results;
  }

  void release_variables() override { rule.reset(); }
};

}  // namespace

extern "C" {

bool baton_records(const at::Tensor* tensor) {
  return c10::GradMode::is_enabled() && tensor->requires_grad();
}

bool baton_is_dense_cpu_f32(const at::Tensor* tensor) {
  return tensor->is_cpu() && tensor->scalar_type() == at::kFloat &&
         tensor->layout() == at::kStrided && tensor->numel() > 0 && !tensor->is_neg() &&
         !tensor->_is_zerotensor();
}

// Takes over `rule`, even if it fails.
const char* baton_set_backward(const at::Tensor* output, const at::Tensor* const* inputs,
                               size_t count, void* rule, RunRule run, FreeRule free) {
  return guarded([&] {
    std::shared_ptr<void> owned(rule, free);
#if TORCH_VERSION_MINOR > 11
    auto node = c10::make_intrusive<KernelBackward>();
#else
    auto node = std::make_shared<KernelBackward>();
#endif
    node->rule = std::move(owned);
    node->run = run;
    for (size_t i = 0; i < count; ++i) {
      node->add_next_edge(torch::autograd::impl::gradient_edge(*inputs[i]));
    }
    torch::autograd::create_gradient_edge(const_cast<at::Tensor&>(*output), std::move(node));
  });
}

// `at::parallel_for` is inline, and would tie this file to the OpenMP runtime that libtorch was
// built with. An iterator's loop runs on the same threads from inside the library.
const char* baton_run_parts(int64_t count, const void* body, void (*run)(const void*, size_t)) {
  return guarded([&] {
    at::Tensor parts = at::empty({count}, at::kByte);
    auto* first = static_cast<const char*>(parts.const_data_ptr());
    auto loop = [&](char** data, const int64_t*, int64_t length, int64_t /*rows: one*/) {
      for (int64_t i = 0; i < length; ++i) run(body, data[0] - first + i);
    };
    at::TensorIteratorConfig().add_const_input(parts).build().for_each(loop, /*grain_size=*/1);
  });
}
}
