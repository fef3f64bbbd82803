// CUDA's fused LSTM cell, which tch does not bind.

#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell_backward_impl.h>
#include <torch/csrc/autograd/custom_function.h>

#include "guarded.h"

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace {

// libtorch's own rule also keeps both shares of the gates, for a second derivative. That more than
// doubles what a step holds.
struct Cell : torch::autograd::Function<Cell> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input_gates,
                               const at::Tensor& hidden_gates, const at::Tensor& before) {
    auto [hidden, cell, gates] = at::_thnn_fused_lstm_cell(input_gates, hidden_gates, before);
    context->set_materialize_grads(false);
    context->save_for_backward({before, cell, gates});
    return {hidden, cell};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    variable_list saved = context->get_saved_variables();
    auto [of_gates, of_before, of_bias] = at::_thnn_fused_lstm_cell_backward_impl(
        gradients[0], gradients[1], saved[0], saved[1], saved[2], /*has_bias=*/false);
    return {of_gates, of_gates, of_before};
  }
};

}  // namespace

// Hands over the hidden state and the cell.
extern "C" const char* baton_lstm_cell(const at::Tensor* input_gates,
                                       const at::Tensor* hidden_gates, const at::Tensor* cell,
                                       at::Tensor** out) {
  return guarded([&] {
    variable_list state = Cell::apply(*input_gates, *hidden_gates, *cell);
    for (size_t i = 0; i < 2; ++i) out[i] = new at::Tensor(std::move(state[i]));
  });
}
