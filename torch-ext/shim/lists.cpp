// Operations on lists of tensors, which on a GPU take one launch for many.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include "guarded.h"

using List = const at::Tensor* const*;

extern "C" {

const char* baton_add_each(List to, List from, size_t count) {
  return guarded([&] { at::_foreach_add_(gather(to, count), gather(from, count)); });
}

const char* baton_copy_each(List to, List from, size_t count) {
  return guarded([&] {
    c10::NoGradGuard outside_autograd;
    // One alone is quicker as a plain copy.
    if (count == 1) return void(to[0]->copy_(*from[0], /*non_blocking=*/true));
    at::_foreach_copy_(gather(to, count), gather(from, count), /*non_blocking=*/true);
  });
}

const char* baton_zero_each(List tensors, size_t count) {
  return guarded([&] { at::_foreach_zero_(gather(tensors, count)); });
}

const char* baton_norm_of_each(List tensors, size_t count, double order, at::Tensor** out) {
  return guarded(
      [&] { *out = new at::Tensor(at::stack(at::_foreach_norm(gather(tensors, count), order))); });
}
}
