// Boxed calls into libtorch's dispatcher. It is one file with its two parts, since each would take as
// long to compile as the whole.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "../../shim/guarded.h"
#include "handover.h"
#include "randomness.h"

// The header of these includes every operator's.
namespace at::autocast {
bool is_autocast_enabled(at::DeviceType device);
void set_autocast_enabled(at::DeviceType device, bool enabled);
at::ScalarType get_autocast_dtype(at::DeviceType device);
void set_autocast_dtype(at::DeviceType device, at::ScalarType dtype);
bool is_autocast_cache_enabled();
void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

// `src/value.rs` has the same two.
enum class Tag : int64_t { None, Tensor, Int, Float, Bool, Text, Device, List };

// The items of a list follow it.
struct Cell {
  Tag tag;
  int64_t integer = 0;
  double real = 0;
  const void* pointer = nullptr;
};

// The dispatcher frees an operator when its library is dropped, as happens when a notebook defines it
// again. So only those of `aten` keep their handles, and any other is found at each call.
class Operator {
 public:
  explicit Operator(c10::OperatorName name) : name_(std::move(name)) {
    c10::OperatorHandle found = handle();
    if (name_.getNamespace() == "aten") lasting_ = found;
  }

  c10::OperatorHandle handle() const {
    if (lasting_) return *lasting_;
    auto found = c10::Dispatcher::singleton().findSchema(name_);
    TORCH_CHECK(found, "the operator ", name_, " is not defined");
    return *found;
  }

 private:
  c10::OperatorName name_;
  std::optional<c10::OperatorHandle> lasting_;
};

namespace {

c10::IValue number(const Cell& cell, c10::TypeKind wanted) {
  at::Scalar value = cell.tag == Tag::Float  ? at::Scalar(cell.real)
                     : cell.tag == Tag::Bool ? at::Scalar(cell.integer != 0)
                                             : at::Scalar(cell.integer);
  switch (wanted) {
    case c10::TypeKind::TensorType:
      // Such a tensor takes part in type promotion as a number does.
      return at::native::wrapped_scalar_tensor(value);
    case c10::TypeKind::FloatType:
      return value.toDouble();
    case c10::TypeKind::BoolType:
      return value.toBool();
    case c10::TypeKind::IntType:
      return value.toLong();
    default:
      return value;
  }
}

// Takes the next value, as the schema's type. One number stands for a list of `length`.
c10::IValue take(const Cell*& next, const c10::TypePtr& declared, int64_t length) {
  const Cell& cell = *next++;
  if (cell.tag == Tag::None) return {};
  bool is_optional = declared->kind() == c10::TypeKind::OptionalType;
  c10::TypePtr type = is_optional ? declared->containedType(0) : declared;
  if (type->kind() == c10::TypeKind::ListType) {
    c10::TypePtr item = type->containedType(0);
    c10::impl::GenericList list(item);
    if (cell.tag == Tag::List) {
      for (int64_t i = 0; i < cell.integer; ++i) list.push_back(take(next, item, 1));
    } else {
      list.resize(length, take(--next, item, 1));
    }
    return list;
  }
  switch (cell.tag) {
    case Tag::Tensor:
      return *static_cast<const at::Tensor*>(cell.pointer);
    case Tag::Text:
      return std::string(static_cast<const char*>(cell.pointer), cell.integer);
    case Tag::Device:
      return at::Device(cell.integer < 0 ? at::kCPU : at::kCUDA,
                        static_cast<c10::DeviceIndex>(cell.integer));
    default:
      TORCH_CHECK(cell.tag != Tag::List, "a list is given for ", type->str());
      return number(cell, type->kind());
  }
}

// Each tensor is a new one, for Rust to own.
void give(const c10::IValue& value, std::vector<Cell>& cells) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    cells.push_back({Tag::None});
  } else if (value.isTensor()) {
    cells.push_back({Tag::Tensor, 0, 0, new at::Tensor(value.toTensor())});
  } else if (value.isBool()) {
    cells.push_back({Tag::Bool, value.toBool()});
  } else if (value.isDouble()) {
    cells.push_back({Tag::Float, 0, value.toDouble()});
  } else if (value.isList()) {
    cells.push_back({Tag::List, static_cast<int64_t>(value.toListRef().size())});
    for (const c10::IValue& item : value.toListRef()) give(item, cells);
  } else {
    cells.push_back({Tag::Int, value.toInt()});
  }
}

// Autocast's cache would keep casts beyond their pass, so it is off.
class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType dtype) : device_(device) { set(true, dtype, false); }
  ~Autocast() { set(was_enabled_, dtype_before_, did_cache_); }

 private:
  void set(bool enabled, at::ScalarType dtype, bool caches) {
    at::autocast::set_autocast_enabled(device_, enabled);
    at::autocast::set_autocast_dtype(device_, dtype);
    at::autocast::set_autocast_cache_enabled(caches);
  }

  at::DeviceType device_;
  bool was_enabled_ = at::autocast::is_autocast_enabled(device_);
  at::ScalarType dtype_before_ = at::autocast::get_autocast_dtype(device_);
  bool did_cache_ = at::autocast::is_autocast_cache_enabled();
};

}  // namespace

extern "C" {

const char* baton_find_operator(const char* name, const char* overload, Operator** out) {
  return guarded([&] { *out = new Operator(c10::OperatorName(name, overload)); });
}

void baton_free_operator(Operator* called) { delete called; }

// An `autocast` of -1 is none. The results last until the thread's next call.
const char* baton_call_operator(const Operator* called, const Cell* arguments,
                                size_t count, bool no_grad, int64_t autocast, bool on_gpu,
                                const Cell** results, size_t* result_count) {
  return guarded([&] {
    c10::OperatorHandle handle = called->handle();
    const auto& declared = handle.schema().arguments();
    TORCH_CHECK(count == declared.size(), count, " arguments are given for ", handle.schema());
    torch::jit::Stack stack;
    stack.reserve(count);
    for (const c10::Argument& argument : declared) {
      stack.push_back(take(arguments, argument.type(), argument.N().value_or(1)));
    }
    c10::AutoGradMode grad_mode(!no_grad && c10::GradMode::is_enabled());
    std::optional<Autocast> casting;
    if (autocast >= 0) {
      casting.emplace(on_gpu ? at::kCUDA : at::kCPU, static_cast<at::ScalarType>(autocast));
    }
    handle.callBoxed(stack);
    thread_local std::vector<Cell> cells;
    cells.clear();
    for (const c10::IValue& result : stack) give(result, cells);
    *results = cells.data();
    *result_count = stack.size();
  });
}
}
