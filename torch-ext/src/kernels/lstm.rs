//! One step of an LSTM, after its products. On a GPU that is one kernel each way.

use std::ptr;

use tch::{Device, Kind, TchError, Tensor};
use torch_sys::C_tensor;

use super::vetted::{Vetted, gradients, is_close, wave};
use crate::ffi::Status;

pub(super) static FUSED_CELL: Vetted = Vetted::new("the fused LSTM cell", agrees);

unsafe extern "C" {
    fn baton_lstm_cell(
        input_gates: *const C_tensor,
        hidden_gates: *const C_tensor,
        cell: *const C_tensor,
        out: *mut *mut C_tensor,
    ) -> Status;
}

/// Returns the next hidden state and cell, both f32 `[rows, width]`.
///
/// `gates` are the input's share, f32 `[rows, 4 * width]` in the order input, forget, cell, output.
/// `before` has the last hidden state's share, in any precision, and the last cell. Without it both
/// count as zeros.
pub fn lstm_cell(gates: &Tensor, before: Option<[&Tensor; 2]>) -> [Tensor; 2] {
    let path = if FUSED_CELL.serves(gates.device(), Kind::Float) { fused } else { plain };
    path(gates, before).unwrap_or_else(|error| panic!("{error}"))
}

fn plain(gates: &Tensor, before: Option<[&Tensor; 2]>) -> Result<[Tensor; 2], TchError> {
    let gates = match before {
        Some([hidden_gates, _]) => hidden_gates.f_add(gates)?.f_chunk(4, 1)?,
        None => gates.f_chunk(4, 1)?,
    };
    let (admitted, candidate) = (gates[0].f_sigmoid()?, gates[2].f_tanh()?);
    let cell = match before {
        Some([_, cell]) => gates[1].f_sigmoid()?.f_mul(cell)?.f_addcmul(&admitted, &candidate)?,
        None => admitted.f_mul(&candidate)?,
    };
    Ok([gates[3].f_sigmoid()?.f_mul(&cell.f_tanh()?)?, cell])
}

fn fused(gates: &Tensor, before: Option<[&Tensor; 2]>) -> Result<[Tensor; 2], TchError> {
    let (hidden_gates, cell) = match before {
        Some([hidden_gates, cell]) => (hidden_gates.f_to_kind(Kind::Float)?, cell.shallow_clone()),
        None => {
            let (rows, columns) = gates.size2()?;
            let cell = Tensor::f_zeros([rows, columns / 4], (Kind::Float, gates.device()))?;
            (gates.f_zeros_like()?, cell)
        }
    };
    let mut state = [ptr::null_mut(); 2];
    // SAFETY: the tensors are live, and on success the shim hands over two new ones.
    unsafe {
        baton_lstm_cell(gates.as_ptr(), hidden_gates.as_ptr(), cell.as_ptr(), state.as_mut_ptr())
            .check()?;
        Ok(state.map(|tensor| Tensor::from_ptr(tensor)))
    }
}

type Path = fn(&Tensor, Option<[&Tensor; 2]>) -> Result<[Tensor; 2], TchError>;

fn agrees(device: Device, kind: Kind) -> Result<bool, TchError> {
    Ok(kind != Kind::Float || gives_the_plain_results(fused, device)?)
}

fn gives_the_plain_results(path: Path, device: Device) -> Result<bool, TchError> {
    let mut agrees = true;
    for (got, expected) in two_steps(path, device)?.iter().zip(two_steps(plain, device)?) {
        agrees &= is_close(got, &expected, 1e-4)?;
    }
    Ok(agrees)
}

/// Returns the gradients and the last state of a first step, and of a second that has lost some rows.
fn two_steps(path: Path, device: Device) -> Result<Vec<Tensor>, TchError> {
    const WIDTH: i64 = 6;
    let waves = wave(&[11, 4 * WIDTH], Kind::Float, device)?.f_mul_scalar(3.0)?;
    let inputs: Vec<_> = waves.f_split_with_sizes([5, 3, 3], 0)?;
    let inputs: Vec<_> = inputs.iter().map(|it| it.detach().set_requires_grad(true)).collect();
    let [first, cell] = path(&inputs[0], None)?;
    let [second, cell] = path(&inputs[1], Some([&inputs[2], &cell.f_narrow(0, 0, 3)?]))?;
    let loss = Tensor::f_cat(&[&first, &second], 0)?.f_square()?.f_sum(None)?;
    let mut results = gradients(&loss, &inputs)?;
    results.extend([second.f_detach()?, cell.f_detach()?]);
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs libtorch's own cell. On the CPU that has no fused kernel, but takes its gates in the same
    /// order.
    fn of_libtorch(gates: &Tensor, before: Option<[&Tensor; 2]>) -> Result<[Tensor; 2], TchError> {
        let (rows, columns) = gates.size2()?;
        let zeros = |shape: [i64; 2]| Tensor::zeros(shape, tch::kind::FLOAT_CPU);
        let (gates, cell) = match before {
            Some([hidden_gates, cell]) => (gates + hidden_gates, cell.shallow_clone()),
            None => (gates.shallow_clone(), zeros([rows, columns / 4])),
        };
        let (identity, none) = (Tensor::eye(columns, tch::kind::FLOAT_CPU), None::<Tensor>);
        let (state, recurrent) = ([cell.zeros_like(), cell], zeros([columns, columns / 4]));
        Ok(gates.f_lstm_cell(&state, &identity, &recurrent, none, None)?.into())
    }

    #[test]
    fn the_comparison_passes_libtorchs_own_cell_and_fails_one_with_a_wrong_gradient() {
        assert!(gives_the_plain_results(of_libtorch, Device::Cpu).unwrap());
        let forgetful: Path = |gates, before| {
            let cell = before.map(|[_, cell]| cell.detach());
            plain(gates, before.zip(cell.as_ref()).map(|([hidden, _], cell)| [hidden, cell]))
        };
        assert!(!gives_the_plain_results(forgetful, Device::Cpu).unwrap());
    }
}
