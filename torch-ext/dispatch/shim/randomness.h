// Gives a thread its own random numbers in every CPU operator.
//
// The CPU has one default generator for all threads, and operators such as attention take no other.
// But all of them end in a few kernels that do. A dispatch key in front of those, which is on only for
// a thread that asks, fills in the thread's generator.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include <mutex>

#include "../../shim/guarded.h"

// `src/randomness.rs` has the same.
enum class Source : int64_t { Shared, Seeded, Steady };

namespace {

// `CustomRNGKeyId` would not do. It counts as a backend, so every operator that also has a generic
// kernel would take that in place of the CPU's or the GPU's own.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local Source source = Source::Shared;
// Seeding takes longer than most operators, so it waits for the first draw.
thread_local std::optional<uint64_t> pending_seed;

// Gives every element the same value, if this is a distribution that has an obvious one. A
// permutation is the reversal, since the identity would hide a shuffle of the rows.
bool fill_steadily(const c10::OperatorName& name, c10::ArrayRef<c10::IValue> arguments,
                   at::Tensor& result) {
  if (name.name == "aten::bernoulli_") {
    result = arguments[0].toTensor().fill_(1);
  } else if (name.name == "aten::bernoulli") {
    result = arguments.back().toTensor().resize_as_(arguments[0].toTensor()).fill_(1);
  } else if (name.name == "aten::uniform_") {
    result = arguments[0].toTensor().fill_(arguments[1].toDouble() / 4 + arguments[2].toDouble() * 0.75);
  } else if (name.name == "aten::normal_") {
    result = arguments[0].toTensor().fill_(arguments[1].toDouble() + arguments[2].toDouble() / 2);
  } else if (name.name == "aten::random_") {
    result = arguments[0].toTensor().fill_(name.overload_name == "from" ? arguments[1].toInt() : 0);
  } else if (name.name == "aten::randperm") {
    result = arguments.back().toTensor();
    at::arange_out(result, arguments[0].toInt() - 1, -1, -1);
  }
  return result.defined();
}

void draw(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  size_t count = schema.arguments().size();
  if (!keys.has_backend(c10::BackendComponent::CUDABit)) {
    at::Tensor filled;
    if (source == Source::Steady &&
        fill_steadily(schema.operator_name(), torch::jit::last(*stack, count), filled)) {
      torch::jit::drop(*stack, count);
      return stack->push_back(std::move(filled));
    }
    thread_local at::Generator own = at::detail::createCPUGenerator();
    if (source == Source::Steady) pending_seed = 0;
    if (pending_seed) own.set_current_seed(*std::exchange(pending_seed, std::nullopt));
    torch::jit::peek(*stack, *schema.argumentIndexWithName("generator"), count) = own;
  }
  handle.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

// The libraries are never destroyed, since a thread may outlive static objects.
void register_kernels() {
  auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, kKey, __FILE__, __LINE__);
  };
  library("_")->fallback(torch::CppFunction::makeFallthrough());
  torch::Library* aten = library("aten");
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto handle = c10::Dispatcher::singleton().findSchema(name);
    if (handle && name.getNamespace() == "aten" &&
        handle->schema().argumentIndexWithName("generator") &&
        handle->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&draw>());
    }
  }
}

}  // namespace

extern "C" const char* baton_set_randomness(Source next, uint64_t seed) {
  return guarded([&] {
    static std::once_flag once;
    std::call_once(once, register_kernels);
    source = next;
    pending_seed = seed;
    c10::impl::tls_set_dispatch_key_included(kKey, next != Source::Shared);
  });
}

extern "C" const char* baton_reseed_gpu(int64_t gpu, uint64_t seed) {
  return guarded([&] {
    at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generator.set_current_seed(seed);
  });
}
