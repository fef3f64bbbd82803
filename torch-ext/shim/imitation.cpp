// Makes the CPU's operations allocate what a GPU's would, and reports their work without doing it.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <torch/headeronly/version.h>

#include <optional>

#include "account.h"
#include "graph.h"

using torch::jit::Stack;
using Report = void (*)(double flops, double bytes, int dtype);

extern "C" const char* baton_recharge(const at::Tensor* tensor, Account* account);

namespace {

// Work on fewer elements is really done, since it may decide shapes.
constexpr int64_t kLarge = 1 << 16;
// FlashAttention's deterministic gradient has a buffer for each multiprocessor. An H100 has these.
constexpr int64_t kMultiprocessors = 132;
// libtorch 2.11 keeps cuBLAS's workspace, and 2.16 takes one for each product. An H100's is the largest.
constexpr int64_t kProductWorkspace = TORCH_VERSION_MINOR > 11 ? 32 << 20 : 0;

thread_local Report report = nullptr;
thread_local std::optional<c10::impl::IncludeDispatchKeyGuard> key;

int64_t rounded(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name.substr(sizeof "aten:")) != names.end();
}

std::vector<at::Tensor> tensors_of(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (const at::Tensor& inner : tensors_of(value.toListRef())) found.push_back(inner);
  }
  return found;
}

// What an operation does besides reading its arguments and writing its results.
struct Work {
  double flops = 0;
  int64_t scratch_bytes = 0;
  // Absent if the operation has yet to be run.
  std::optional<Stack> results = {};
};

// `arguments` start at the query. CUDA takes FlashAttention for half precision without a mask, and
// else the memory-efficient kernel.
Work attention(c10::ArrayRef<c10::IValue> arguments, bool has_mask, bool is_backward) {
  const at::Tensor &query = arguments[0].toTensor(), &keys = arguments[1].toTensor();
  int64_t heads = query.size(0) * query.size(1), length = query.size(2), width = query.size(3);
  bool is_flash = !has_mask && query.element_size() == 2;
  double product = 2.0 * query.numel() * keys.size(2);
  // The heads of a token lie side by side.
  auto like = [](const at::Tensor& it) {
    return at::empty({it.size(0), it.size(2), it.size(1), it.size(3)}, it.options()).transpose(1, 2);
  };
  if (!is_backward) {
    at::Tensor sums = at::empty({heads, rounded(length, is_flash ? 1 : 32)}, at::kFloat);
    return {2 * product, 0, Stack{like(query), sums}};
  }
  int64_t splits = (kMultiprocessors + heads - 1) / std::max<int64_t>(heads, 1);
  int64_t sums = is_flash ? rounded(length, 128) * (splits * rounded(width, 32) + 1)
                          : rounded(length, 64) * (rounded(width, 64) + 1);
  return {5 * product, 4 * heads * sums + static_cast<int64_t>(query.nbytes()),
          Stack{like(query), like(keys), like(arguments[2].toTensor())}};
}

// The operations that the CPU lacks, or whose work is not their bytes.
Work particular_work(const std::string& name, const Stack& arguments) {
  auto like = [&](size_t index) { return at::empty_like(arguments[index].toTensor()); };
  bool adds = is_among(name, {"addmm", "addmm_", "baddbmm", "baddbmm_"});
  if (adds || is_among(name, {"mm", "bmm"})) {
    return {2.0 * arguments[adds].toTensor().numel() * arguments[adds + 1].toTensor().size(-1)};
  } else if (is_among(name, {"_scaled_dot_product_flash_attention_for_cpu"})) {
    return attention(arguments, !tensors_of(arguments[5]).empty(), false);
  } else if (is_among(name, {"_scaled_dot_product_flash_attention_for_cpu_backward"})) {
    return attention(c10::ArrayRef(arguments).slice(1), !tensors_of(arguments[8]).empty(), true);
  } else if (is_among(name, {"_thnn_fused_lstm_cell"})) {
    return {0, 0, Stack{like(2), like(2), like(0)}};
  } else if (is_among(name, {"_thnn_fused_lstm_cell_backward_impl"})) {
    return {0, 0, Stack{like(4), like(2), at::Tensor()}};
  }
  return {};
}

// Blank results of common operations whose shapes libtorch cannot tell without running them.
std::optional<Stack> known_results(const std::string& name, const Stack& arguments) {
  auto given = [&](size_t index) -> const at::Tensor& { return arguments[index].toTensor(); };
  auto like = [&](size_t index) {
    return tensors_of(arguments[index]).empty() ? at::Tensor() : at::empty_like(given(index));
  };
  if (is_among(name, {"native_dropout"})) return Stack{like(0), at::empty_like(given(0), at::kBool)};
  if (is_among(name, {"native_dropout_backward"})) return Stack{like(0)};
  if (is_among(name, {"native_layer_norm_backward"})) {
    auto wanted = arguments[7].toBoolList();
    auto gradient = [&](size_t place, size_t of) { return wanted[place] ? like(of) : at::Tensor(); };
    return Stack{gradient(0, 1), gradient(1, 5), gradient(2, 6)};
  }
  if (is_among(name, {"native_layer_norm"})) {
    std::vector<int64_t> rows = given(0).sizes().vec();
    std::fill(rows.end() - std::min(rows.size(), arguments[1].toIntVector().size()), rows.end(), 1);
    return Stack{like(0), at::empty(rows, at::kFloat), at::empty(rows, at::kFloat)};
  }
  if (is_among(name, {"index_select"}) && given(0).is_floating_point()) {
    std::vector<int64_t> sizes = given(0).sizes().vec();
    sizes.at(at::maybe_wrap_dim(arguments[1].toInt(), given(0).dim())) = given(2).numel();
    return Stack{at::empty(sizes, given(0).options())};
  }
  return {};
}

// The arguments that the operation writes to, if it makes no tensor of its own.
std::optional<Stack> written(const c10::FunctionSchema& schema, const Stack& arguments) {
  Stack targets;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias && alias->isWrite()) targets.push_back(arguments[i]);
  }
  auto is_alias = [](const c10::Argument& it) { return it.alias_info() != nullptr; };
  if (targets.empty() || !std::all_of(schema.returns().begin(), schema.returns().end(), is_alias)) {
    return {};
  }
  return targets;
}

c10::IValue moved(const c10::IValue& value, at::Device device) {
  if (value.isTensorList()) {
    std::vector<at::Tensor> list;
    for (const c10::IValue& inner : value.toListRef()) list.push_back(moved(inner, device).toTensor());
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& tensor = value.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return value;
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

// Blank results of the right shapes, if libtorch can tell those.
std::optional<Stack> blank_results(const c10::OperatorHandle& operation, Stack stack) {
  if (!operation.hasKernelForDispatchKey(c10::DispatchKey::Meta)) return {};
  for (c10::IValue& value : stack) value = moved(value, at::kMeta);
  operation.callBoxed(stack);
  for (c10::IValue& value : stack) value = moved(value, at::kCPU);
  return stack;
}

// Integers wider than a pixel are always computed, since they may be indices. A target with no elements has yet to be sized.
bool may_stay_blank(const Stack& results) {
  auto tensors = tensors_of(results);
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const at::Tensor& it) {
                       return (it.is_floating_point() || it.scalar_type() == at::kByte) && it.numel() > 0;
                     });
}

double bytes_moved(const std::string& name, const std::vector<at::Tensor>& tensors) {
  // These touch only some rows of their first argument.
  bool is_sparse = is_among(name, {"index_select", "index", "gather", "index_add_", "_index_put_impl_"});
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (is_sparse && tensor.is_same(tensors[0])) continue;
    bytes += std::min(tensor.nbytes(), tensor.storage().nbytes());
  }
  return bytes;
}

}  // namespace

void imitate(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  const std::string& name = schema.name();
  Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  std::optional<Stack> targets = written(schema, arguments);
  bool is_view = operation.hasTag(at::Tag::inplace_view) || name.rfind("aten::empty", 0) == 0 ||
                 (!targets && !schema.returns().empty() && schema.returns()[0].alias_info());
  // The parts of a composite come here one by one.
  bool is_composite = !targets && !operation.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                      name.rfind("aten::_thnn_fused_lstm_cell", 0) != 0;
  if (is_view || is_composite) return operation.redispatchBoxed(keys, stack);

  c10::impl::ExcludeDispatchKeyGuard unseen(c10::DispatchKey::Fake);
  // What the CPU's kernel takes for itself is not charged.
  Account* payer = std::exchange(charged, nullptr);
  auto restore = c10::make_scope_exit([&] { charged = payer; });
  std::vector<at::Tensor> tensors = tensors_of(arguments);
  Work work = particular_work(name, arguments);
  bool is_costly = work.flops > 0 || std::any_of(tensors.begin(), tensors.end(),
                                                 [](const at::Tensor& it) { return it.numel() >= kLarge; });
  if (!work.results && is_costly) work.results = known_results(name, arguments);
  if (!work.results && is_costly) {
    std::optional<Stack> blank = targets ? targets : blank_results(operation, arguments);
    if (blank && may_stay_blank(*blank)) work.results = blank;
  }
  if (work.results) {
    TORCH_CHECK(work.results->size() >= schema.returns().size(), name, " cannot be imitated");
    torch::jit::drop(*stack, arguments.size());
    stack->insert(stack->end(), work.results->begin(), work.results->begin() + schema.returns().size());
  } else {
    operation.redispatchBoxed(keys, stack);
  }

  for (const at::Tensor& result : tensors_of(targets ? *targets : torch::jit::last(*stack, schema.returns().size()))) {
    auto is_given = [&](const at::Tensor& it) { return it.is_alias_of(result); };
    if (std::none_of(tensors.begin(), tensors.end(), is_given)) baton_recharge(&result, payer);
    tensors.push_back(result);
  }
  bool is_product = work.flops > 0 && name.find("attention") == name.npos;
  int64_t transient = work.scratch_bytes + (is_product ? kProductWorkspace : 0);
  if (payer) payer->add(transient), payer->add(-transient);
  // The second tensor of a product or of attention is always a factor.
  at::ScalarType dtype = work.flops > 0 ? tensors[1].scalar_type() : at::kFloat;
  report(work.flops, bytes_moved(name, tensors) + 2.0 * work.scratch_bytes, static_cast<int>(dtype));
}

// Begins the thread's imitation, or ends it if `to` is null.
extern "C" void baton_imitate_gpu(Report to) {
  report = to;
  imitates_gpu = to != nullptr;
  key.reset();
  if (to) key.emplace(c10::DispatchKey::Fake);
}
