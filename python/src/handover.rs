//! Takes the tensors that Python has `put` on this thread, and puts those that it will `take`.

use anyhow::{Result, ensure};
use baton_runtime::Batch;
use baton_torch_dispatch::{Arguments, Mode, Operator, Value};
use tch::{Device, Tensor};

/// These are the names of some micro-batches' fields, and the rows of each micro-batch.
pub type Layout = (Vec<String>, Vec<usize>);

pub fn take() -> Result<Vec<Tensor>> {
    let taken = Operator::find("baton::take")?.call(&Arguments::default(), Mode::default())?;
    let Value::List(values) = taken else { unreachable!("its schema says so") };
    let tensor = |value| if let Value::Tensor(tensor) = value { Some(tensor) } else { None };
    Ok(values.into_iter().filter_map(tensor).collect())
}

/// Takes copies on the CPU. A device's thread would need the GIL to free a tensor that Python has seen,
/// and a loader may write into its tensors again.
pub fn take_copies() -> Result<Vec<Tensor>> {
    let copy = |tensor: &Tensor| {
        let mut copy = Tensor::f_empty(tensor.size(), (tensor.f_kind()?, Device::Cpu))?;
        copy.f_copy_(&tensor.f_detach()?).map(|()| copy)
    };
    Ok(take()?.iter().map(copy).collect::<Result<_, _>>()?)
}

/// Takes the fields of one micro-batch after another.
pub fn take_batches((names, rows): &Layout) -> Result<Vec<Batch>> {
    let mut tensors = take_copies()?.into_iter();
    ensure!(tensors.len() == names.len() * rows.len(), "the micro-batches lack fields");
    let batch = |&rows: &usize| {
        let fields = names.iter().zip(&mut tensors);
        fields.fold(Batch::new(rows), |batch, (name, tensor)| batch.with(name, tensor))
    };
    Ok(rows.iter().map(batch).collect())
}

pub fn put(tensors: impl IntoIterator<Item = Tensor>) -> Result<()> {
    let list = Value::List(tensors.into_iter().map(Value::Tensor).collect());
    let mut arguments = Arguments::default();
    arguments.value(&list);
    Ok(Operator::find("baton::put")?.call(&arguments, Mode::default()).map(drop)?)
}
