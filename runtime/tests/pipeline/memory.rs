//! Which tensors are alive, counted by who still holds their data.

use std::sync::{Arc, Mutex};

use baton_runtime::{LayerCost, Plan, Recompute, Schedule};
use baton_torch_ext::storage::is_shared;
use tch::Tensor;

use crate::support::*;

/// A layer claims this many bytes for one micro-batch's activation.
const UNIT: u64 = 1000;

/// A census holds aliases of one device's tensors. An alias is dropped once nothing else has its data.
#[derive(Default)]
struct Census {
    /// Only the device's own thread holds the activations, so their number does not depend on timing.
    activations: Vec<Tensor>,
    most_activations: u64,
    outputs: Vec<Tensor>,
}

impl Census {
    fn sweep(&mut self) {
        self.activations.retain(|alias| is_shared(alias).unwrap());
        self.outputs.retain(|alias| is_shared(alias).unwrap());
        self.most_activations = self.most_activations.max(self.activations.len() as u64);
    }
}

/// Builds a layer with one activation, which both halves of its backward pass need.
fn counted(index: usize, census: Arc<Mutex<Census>>) -> Node {
    let name = format!("layer{index}");
    let weight = name.clone();
    let mut node = Node::new(&name, "x -> x", move |ops, inputs| {
        let activation = ops.linear(&inputs[0], &weight, None).tanh();
        let output = ops.linear(&activation, &weight, None);
        let mut census = census.lock().unwrap();
        census.activations.push(activation.detach());
        census.outputs.push(output.detach());
        census.sweep();
        vec![output]
    });
    node.cost = changed(LayerCost::from_flops(1e6), |cost| {
        (cost.saved_bytes, cost.deferred_bytes) = (UNIT, UNIT);
    });
    node.with(&name, &[WIDTH, WIDTH])
}

#[test]
fn live_activations_stay_within_the_plan_and_none_outlives_its_update() {
    let devices = [0, 0, 1, 1, 2, 2];
    for (recompute, budget) in
        [(Recompute::Always, None), (Recompute::Auto, Some(3 * UNIT)), (Recompute::Never, None)]
    {
        let censuses: [Arc<Mutex<Census>>; 3] = Default::default();
        let layer = |(index, &device): (usize, &usize)| counted(index, censuses[device].clone());
        let net =
            Net::summed(devices.iter().enumerate().map(layer).collect(), squared_error("x y"));
        let split = changed(net.split(&devices), |split| {
            (split.schedule, split.recompute) = (Schedule::ZeroBubble, recompute);
            split.budgets = budget.map(|budget| vec![budget; 3]);
        });
        let plan = Plan::new(&net.model(&Arc::default()), &split, "train", 8, 2).unwrap();
        let mut rig = Rig::new(&net, split);
        let mut peaks = Vec::new();
        for seed in 0..100 {
            rig.update(&batches(seed, &[2; 8])).unwrap();
            peaks.push(censuses.each_ref().map(|census| {
                let mut census = census.lock().unwrap();
                census.sweep();
                assert_eq!((census.activations.len(), census.outputs.len()), (0, 0));
                UNIT * std::mem::take(&mut census.most_activations)
            }));
        }
        assert!(peaks.iter().all(|peak| *peak == peaks[0]), "{peaks:?}");
        for (peak, planned) in peaks[0].iter().zip(plan.peak_bytes()) {
            assert!((UNIT..=*planned).contains(peak), "{recompute:?}: {peak} against {planned}");
        }
    }
}

#[test]
fn a_peak_over_its_budget_is_reported_once_with_the_device_and_the_bytes() {
    // By their estimates these layers take no memory.
    let net = chain(2, 0.0);
    let split = changed(net.split(&[0, 1]), |split| split.budgets = Some(vec![1 << 20, 37]));
    let mut rig = Rig::new(&net, split);
    let said = warnings_with("budget of 37", || {
        rig.update(&batches(0, &[2])).unwrap();
    });
    let peak = rig.pipeline.peak_bytes()[1];
    assert_eq!(said.len(), 1, "{said:?}");
    assert_mentions(
        &said[0],
        &[&format!("device 1 took {peak} bytes"), &format!("{} more", peak - 37)],
    );
    let again = warnings_with("budget of 37", || drop(rig.update(&batches(1, &[50])).unwrap()));
    assert!(again.is_empty() && rig.pipeline.peak_bytes()[1] > peak);
}
