//! Backward passes from given output gradients to chosen points of a graph.

use std::ptr::{self, NonNull};

use tch::{TchError, Tensor};

use crate::ffi;

/// This is the point of an autograd graph where a tensor's gradient arrives.
///
/// Unlike the tensor itself, it does not keep a computed tensor's data alive.
pub struct GradientEdge(NonNull<ffi::Edge>);

impl GradientEdge {
    /// Returns the tensor's edge, or `None` when the tensor needs no gradient.
    pub fn of(tensor: &Tensor) -> Result<Option<Self>, TchError> {
        let mut edge = ptr::null_mut();
        // SAFETY: the tensor is live, and the shim writes one pointer that we then own.
        unsafe { ffi::baton_gradient_edge(tensor.as_ptr(), &mut edge) }.check()?;
        Ok(NonNull::new(edge).map(Self))
    }
}

impl Drop for GradientEdge {
    fn drop(&mut self) {
        // SAFETY: the shim allocated the edge, and nothing else owns it.
        unsafe { ffi::baton_free_edge(self.0.as_ptr()) }
    }
}

/// This is a tensor that a backward pass will read, and that autograd does not know of.
pub struct Saved {
    tensor: Tensor,
    version: i64,
}

impl Saved {
    /// Saves a tensor, sharing its data and its count of changes.
    pub fn new(tensor: &Tensor) -> Self {
        Self { tensor: tensor.detach(), version: tensor.internal_version() }
    }

    /// Returns the tensor. It fails, as autograd would, if the tensor has been changed in place since.
    pub fn get(&self) -> Result<&Tensor, TchError> {
        if self.tensor.internal_version() == self.version {
            return Ok(&self.tensor);
        }
        Err(TchError::Torch(format!(
            "a tensor of {:?} that the backward pass needs was changed in place after it was read. \
             Change a copy",
            self.tensor.size()
        )))
    }
}

/// Returns the gradient at each target, or `None` for one that no root depends on.
///
/// The graph's saved tensors are freed on the way, and no tensor's `grad` is touched.
pub fn backward(
    roots: &[(&GradientEdge, Tensor)],
    targets: &[&GradientEdge],
) -> Result<Vec<Option<Tensor>>, TchError> {
    let mut gradients = vec![ptr::null_mut(); targets.len()];
    // libtorch reads an empty list of targets as "every leaf".
    if !roots.is_empty() && !targets.is_empty() {
        let root_edges: Vec<_> = roots.iter().map(|(edge, _)| edge.0.as_ptr()).collect();
        let root_gradients = ffi::pointers(roots.iter().map(|(_, gradient)| gradient));
        let target_edges: Vec<_> = targets.iter().map(|edge| edge.0.as_ptr()).collect();
        // SAFETY: every array holds as many live objects or slots as its count says.
        unsafe {
            ffi::baton_backward(
                root_edges.as_ptr(),
                root_gradients.as_ptr(),
                roots.len(),
                target_edges.as_ptr(),
                targets.len(),
                gradients.as_mut_ptr(),
            )
        }
        .check()?;
    }
    let own = |gradient: *mut torch_sys::C_tensor| {
        // SAFETY: a pointer that is not null is a new tensor that the shim handed over.
        (!gradient.is_null()).then(|| unsafe { Tensor::from_ptr(gradient) })
    };
    Ok(gradients.into_iter().map(own).collect())
}

/// Returns the tensor, detached, laid out as a fresh copy of it would be. It is copied only if need be.
///
/// Kernels choose their path by strides and alignment, so this is what makes a tensor that stayed
/// on its device give the same bits as one that crossed.
pub fn compact(tensor: &Tensor) -> Result<Tensor, TchError> {
    let mut compacted = ptr::null_mut();
    // SAFETY: the tensor is live, and on success the shim hands over a new one.
    unsafe {
        ffi::baton_compact(tensor.as_ptr(), &mut compacted).check()?;
        Ok(Tensor::from_ptr(compacted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edge(tensor: &Tensor) -> GradientEdge {
        GradientEdge::of(tensor).unwrap().unwrap()
    }

    #[test]
    fn backward_reaches_leaves_and_inner_points_and_skips_unused_ones() {
        let x = Tensor::from_slice(&[1.0_f32, 2.0]).set_requires_grad(true);
        let unused = Tensor::from_slice(&[5.0_f32]).set_requires_grad(true);
        let inner = &x * 3.0;
        let output = inner.square();
        let seed = Tensor::from_slice(&[1.0_f32, 10.0]);

        let gradients =
            backward(&[(&edge(&output), seed)], &[&edge(&x), &edge(&inner), &edge(&unused)]);

        let values = |g: Option<Tensor>| g.map(|g| Vec::<f32>::try_from(g).unwrap());
        let gradients: Vec<_> = gradients.unwrap().into_iter().map(values).collect();
        assert_eq!(gradients, [Some(vec![18.0, 360.0]), Some(vec![6.0, 120.0]), None]);
    }

    #[test]
    fn a_cpp_exception_becomes_an_error() {
        let x = Tensor::from_slice(&[1.0_f32, 2.0]).set_requires_grad(true);
        let wrong_shape = Tensor::from_slice(&[1.0_f32, 2.0, 3.0]);
        let error = backward(&[(&edge(&x.square()), wrong_shape)], &[&edge(&x)]).unwrap_err();
        assert!(error.to_string().contains("shape"), "{error}");
    }

    #[test]
    fn compact_copies_views_and_nothing_else() {
        let whole = Tensor::from_slice(&[0.0_f32, 1.0, 2.0, 3.0]).view([2, 2]);
        assert_eq!(compact(&whole).unwrap().data_ptr(), whole.data_ptr());
        for view in [whole.tr(), whole.get(0), whole.get(1)] {
            let compacted = compact(&view).unwrap();
            assert!(compacted.equal(&view) && compacted.is_contiguous());
            assert_ne!(compacted.data_ptr(), view.data_ptr());
        }
    }
}
