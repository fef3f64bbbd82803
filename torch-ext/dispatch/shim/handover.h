// Tensors pass between Python and Rust through two operators, and so need no code of either side's
// binding. Each thread has one list.

#pragma once

#include <torch/library.h>

namespace {

thread_local std::vector<at::Tensor> handed_over;

}  // namespace

TORCH_LIBRARY_FRAGMENT(baton, library) {
  library.def("put(Tensor[] tensors) -> ()",
              [](at::TensorList tensors) { handed_over = tensors.vec(); });
  library.def("take() -> Tensor[]", [] { return std::exchange(handed_over, {}); });
}
