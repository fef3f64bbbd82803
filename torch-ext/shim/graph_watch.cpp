// Sees each operation of a capture, through a dispatch key below autograd that libtorch leaves to others.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>
#if TORCH_VERSION_MINOR > 11
#include <ATen/FakeTensor.h>
#endif

#include "account.h"
#include "graph.h"

namespace {

constexpr auto kKey = c10::DispatchKey::Fake;

thread_local std::vector<Call>* listed = nullptr;
// Whether the thread is inside an operation that was listed.
thread_local bool nested = false;

void refuse_the_host(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  if (name == "aten::_local_scalar_dense" || name == "aten::nonzero") {
    bool on_device = listed ? !nested : arguments[0].toTensor().is_cuda();
    TORCH_CHECK(!on_device, "it reads a tensor's values on the host");
  } else if (name == "aten::copy_") {
    TORCH_CHECK(arguments[0].toTensor().device() == arguments[1].toTensor().device(),
                "it copies a tensor between devices");
  }
}

// The same memory under the sizes that it has now, and outside autograd.
torch::jit::Stack snapshot(c10::ArrayRef<c10::IValue> values) {
  torch::jit::Stack stack = values.vec();
  for (c10::IValue& value : stack) {
    if (value.isTensor() && value.toTensor().defined()) value = value.toTensor().variable_data();
  }
  return stack;
}

void watch(const c10::OperatorHandle& operation, c10::DispatchKeySet keys,
           torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  if (imitates_gpu) return imitate(operation, keys, stack);
  const c10::FunctionSchema& schema = operation.schema();
  auto arguments = torch::jit::last(*stack, schema.arguments().size());
  refuse_the_host(schema.name(), arguments);
  if (!listed || nested || operation.hasTag(at::Tag::inplace_view)) {
    return operation.redispatchBoxed(keys, stack);
  }
  nested = true;
  auto leave = c10::make_scope_exit([] { nested = false; });
  Call call{operation, snapshot(arguments), {}};
  operation.redispatchBoxed(keys, stack);
  call.results = snapshot(torch::jit::last(*stack, schema.returns().size()));
  listed->push_back(std::move(call));
}

void put(const c10::IValue& place, const c10::IValue& result) {
  if (result.isTensorList()) {
    auto places = place.toListRef(), results = result.toListRef();
    for (size_t i = 0; i < results.size(); ++i) put(places[i], results[i]);
  } else if (result.isTensor() && result.toTensor().defined()) {
    if (!result.toTensor().is_alias_of(place.toTensor())) place.toTensor().copy_(result.toTensor());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, Fake, library) {
#if TORCH_VERSION_MINOR > 11
  // Python's half of libtorch takes the key, and passes on what none of its own fake modes claims.
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) {
    return at::impl::setModelessFakeFallback(&watch);
  }
#endif
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&watch>());
}

void Call::repeat() const {
  at::AutoDispatchBelowADInplaceOrView without_autograd;
  torch::jit::Stack stack = arguments;
  operation.callBoxed(stack);
  for (size_t i = 0; i < results.size(); ++i) put(results[i], stack[i]);
}

Watch::Watch(std::vector<Call>* calls) : key_(kKey) { listed = calls; }

Watch::~Watch() { listed = nullptr; }
