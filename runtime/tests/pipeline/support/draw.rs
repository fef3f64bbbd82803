//! Random nets and splits.

use std::sync::Arc;

use baton_runtime::{Batch, Error, LayerCost, Plan, Recompute, Split};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Device, Kind, Tensor};

use super::net::Denominator;
use super::{Net, Node, Ops, SCHEDULES, VOCABULARY, WIDTH, changed};

pub struct Draw {
    pub random: ChaCha8Rng,
    /// A layer may read these names: `[rows, WIDTH]` floats and masks, and `[rows]` integers.
    floats: Vec<String>,
    masks: Vec<String>,
    integers: Vec<String>,
    /// These are the names of the parameters so far, with their shapes.
    parameters: Vec<(String, Vec<i64>)>,
}

/// A step is one operation on a layer's running value. A `usize` is the position of one of its inputs.
enum Step {
    Linear { weight: String, bias: Option<String> },
    WholeMatrix(String),
    Scale(String),
    AddRows { table: String, indices: usize },
    Multiply(usize),
    Add(usize),
    AddOnEvenMicroBatches(usize),
    Mask(usize),
    Dropout,
    Detach,
}

enum Output {
    /// The output is the running value after this many steps, so that 0 passes an input through.
    After(usize),
    Integers(usize),
    Mask(usize),
}

impl Draw {
    pub fn new(seed: u64) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(seed),
            floats: vec!["y".to_owned(), "x".to_owned()],
            masks: Vec::new(),
            integers: vec!["ids".to_owned()],
            parameters: Vec::new(),
        }
    }

    pub fn net(&mut self, most_layers: usize) -> Net {
        let count = self.random.random_range(1..=most_layers);
        let layers = (0..count).map(|index| self.layer(&format!("layer{index}"))).collect();
        let whole_batch = self.random.random_bool(0.5);
        let terms = if whole_batch { 1 } else { self.random.random_range(1..=3) };
        let mut node = Node::new("loss", "", |_, _| Vec::new());
        node.inputs.push(self.floats.last().unwrap().clone());
        let steps = self.steps(&mut node);
        let other = self.float(&mut node);
        node.cost = self.cost();
        node.body = Arc::new(move |ops, inputs| {
            let (value, other) = (run(&steps, ops, inputs).pop().unwrap(), &inputs[other]);
            if whole_batch {
                let scores = value.matmul(&other.tr()).log_softmax(1, Kind::Float);
                return vec![-scores.diagonal(0, 0, 1).mean(None)];
            }
            let sums = [(&value - other).square(), value.sin(), other.cos()];
            sums[..terms].iter().map(|sum| sum.sum(None)).collect()
        });
        let denominators: [Denominator; 3] = [|batch| batch.rows() as f64, |_| 3.0, zero_ids];
        Net {
            layers,
            loss: node,
            denominators: (!whole_batch).then(|| denominators[..terms].into()),
        }
    }

    /// Draws any placement, in any order or in runs, folded onto any number of physical devices.
    pub fn split(&mut self, net: &Net, most_devices: usize) -> Split {
        let random = &mut self.random;
        let logical = random.random_range(1..=most_devices);
        let mut devices: Vec<_> =
            net.layers.iter().map(|_| random.random_range(0..logical)).collect();
        if random.random_bool(0.4) {
            devices.sort_unstable();
        }
        let modes = [Recompute::Always, Recompute::Never, Recompute::Replay];
        changed(net.split(&devices), |split| {
            split.devices = vec![Device::Cpu; random.random_range(1..=most_devices + 1)];
            split.schedule = *SCHEDULES.choose(random).unwrap();
            if random.random_bool(0.4) {
                split.recompute = *modes.choose(random).unwrap();
            }
            split.queue_depth = *[0, 0, 1, 2, 16].choose(random).unwrap();
            split.transfer_bytes_per_second = *[f64::INFINITY, 1e7, 1e5].choose(random).unwrap();
        })
    }

    /// Draws, per logical device, a share of what the split takes without limits.
    pub fn budgets(&mut self, unlimited: &Plan) -> Vec<u64> {
        let share = |&peak: &u64| (peak as f64 * self.random.random_range(0.2..1.1)) as u64;
        unlimited.peak_bytes().iter().map(share).collect()
    }

    /// Gives the split tight budgets, raised until `plan` finds a plan.
    pub fn tighten(&mut self, split: &mut Split, plan: impl Fn(&Split) -> Result<Plan, Error>) {
        split.budgets = Some(self.budgets(&plan(split).unwrap()));
        while let Err(Error::DoesNotFit { device, needed, .. }) = plan(split) {
            split.budgets.as_mut().unwrap()[device] = needed + self.random.random_range(0..needed);
        }
    }

    fn layer(&mut self, name: &str) -> Node {
        let mut node = Node::new(name, "", |_, _| Vec::new());
        self.float(&mut node);
        let steps = self.steps(&mut node);
        let mut outputs = Vec::new();
        for _ in 0..*[0, 0, 1, 2].choose(&mut self.random).unwrap() {
            outputs.push(match self.random.random_range(0..3) {
                0 => Output::After(self.random.random_range(0..=steps.len())),
                1 => Output::Integers(self.integer(&mut node)),
                _ => Output::Mask(self.integer(&mut node)),
            });
        }
        outputs.push(Output::After(steps.len()));
        for (slot, output) in outputs.iter().enumerate() {
            node.outputs.push(format!("{name}.{slot}"));
            let pool = match output {
                Output::After(_) => &mut self.floats,
                Output::Integers(_) => &mut self.integers,
                Output::Mask(_) => &mut self.masks,
            };
            pool.push(format!("{name}.{slot}"));
        }
        (node.frozen, node.cost) = (self.random.random_bool(0.12), self.cost());
        node.body = Arc::new(move |ops, inputs| {
            let values = run(&steps, ops, inputs);
            let columns = Tensor::arange(WIDTH, (Kind::Int64, Device::Cpu));
            let output = |output: &Output| match *output {
                Output::After(steps) => values[steps].shallow_clone(),
                Output::Integers(at) => (&inputs[at] * 3_i64 + 1_i64).remainder(VOCABULARY),
                Output::Mask(at) => (inputs[at].unsqueeze(1) + &columns).remainder(3).eq(0),
            };
            outputs.iter().map(output).collect()
        });
        node
    }

    fn steps(&mut self, node: &mut Node) -> Vec<Step> {
        (0..self.random.random_range(0..=4)).map(|_| self.step(node)).collect()
    }

    fn step(&mut self, node: &mut Node) -> Step {
        match self.random.random_range(0..40) {
            0..12 => Step::Linear {
                weight: self.parameter(node, &[WIDTH, WIDTH]),
                bias: self.random.random_bool(0.6).then(|| self.parameter(node, &[WIDTH])),
            },
            12..15 => Step::WholeMatrix(self.parameter(node, &[WIDTH, WIDTH])),
            15..18 => Step::Scale(self.parameter(node, &[WIDTH])),
            18..22 => Step::AddRows {
                table: self.parameter(node, &[VOCABULARY, WIDTH]),
                indices: self.integer(node),
            },
            22..25 => Step::Multiply(self.float(node)),
            25..29 => Step::Add(self.float(node)),
            29..31 => Step::AddOnEvenMicroBatches(self.float(node)),
            31..35 if !self.masks.is_empty() => {
                Step::Mask(read(node, self.masks.choose(&mut self.random).unwrap()))
            }
            39 => Step::Detach,
            _ => Step::Dropout,
        }
    }

    /// Picks a float for the node to read. It is mostly the latest, so that paths grow long.
    fn float(&mut self, node: &mut Node) -> usize {
        let latest = node.inputs.is_empty() && self.random.random_bool(0.7);
        let name = if latest { self.floats.last() } else { self.floats.choose(&mut self.random) };
        read(node, name.unwrap())
    }

    fn integer(&mut self, node: &mut Node) -> usize {
        read(node, self.integers.choose(&mut self.random).unwrap())
    }

    /// Picks a new parameter, or one that this layer or another has already.
    fn parameter(&mut self, node: &mut Node, shape: &[i64]) -> String {
        let known: Vec<_> = self.parameters.iter().filter(|(_, known)| known == shape).collect();
        let parameter = match known.choose(&mut self.random) {
            Some(&known) if self.random.random_bool(0.3) => known.clone(),
            _ => (format!("p{}", self.parameters.len()), shape.to_vec()),
        };
        self.parameters.push(parameter.clone());
        node.parameters.push(parameter.clone());
        parameter.0
    }

    /// Draws a layer's cost. Some figures are zero, which makes ties.
    fn cost(&mut self) -> LayerCost {
        let mut pick = |choices: &[u64]| *choices.choose(&mut self.random).unwrap();
        changed(LayerCost::default(), |cost| {
            [cost.forward, cost.input_backward, cost.weight_backward] =
                [(); 3].map(|()| pick(&[0, 1, 1, 2, 7]) as f64 * 1e-3);
            cost.saved_bytes = pick(&[0, 300, 1000, 4000]);
            cost.deferred_bytes = pick(&[0, 200, 1000]);
            cost.input_backward_scratch_bytes = pick(&[0, 0, 100]);
            cost.output_bytes = pick(&[0, 50, 400]);
        })
    }
}

/// Counts the ids that are zero, as a denominator that is itself zero in some updates.
fn zero_ids(batch: &Batch) -> f64 {
    batch.field("ids").unwrap().eq(0).sum(None).double_value(&[])
}

fn read(node: &mut Node, name: &str) -> usize {
    node.inputs.push(name.to_owned());
    node.inputs.len() - 1
}

/// Returns the first input, and what it is after each step.
fn run(steps: &[Step], ops: &mut dyn Ops, inputs: &[Tensor]) -> Vec<Tensor> {
    let mut values = vec![inputs[0].shallow_clone()];
    for step in steps {
        let value = values.last().unwrap();
        values.push(match step {
            Step::Linear { weight, bias } => ops.linear(value, weight, bias.as_deref()).tanh(),
            Step::WholeMatrix(name) => value.matmul(&ops.parameter(name)).sin(),
            Step::Scale(name) => value * (ops.parameter(name) + 0.5),
            Step::AddRows { table, indices } => value + ops.embedding(table, &inputs[*indices]),
            Step::Multiply(at) => value * inputs[*at].cos(),
            Step::AddOnEvenMicroBatches(_) if ops.micro_batch() % 2 == 1 => value.shallow_clone(),
            Step::Add(at) | Step::AddOnEvenMicroBatches(at) => (value + &inputs[*at]) * 0.7,
            Step::Mask(at) => value.masked_fill(&inputs[*at], 0.25),
            Step::Dropout => ops.dropout(value, 0.25),
            Step::Detach => value.detach(),
        });
    }
    values
}
