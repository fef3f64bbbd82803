//! CUDA graphs: a faster way to run a layer's actions. This decides which passes have one.
//!
//! A *slot* is one pool of a node's memory, which serves one micro-batch from its forward pass to
//! its weight backward. It has a [`Recording`] for each form of inputs that it has met. A form is
//! recorded when it comes a second time, since recording costs several plain passes.

mod recording;
mod trial;

use std::collections::BTreeSet;
use std::rc::Rc;

use baton_torch_ext::graph::{Pool, Recorder};
use baton_torch_ext::memory::Account;
pub use recording::{Gradients, Recording};
use rustc_hash::{FxHashMap, FxHashSet};
use tch::{Kind, Tensor};
use tracing::warn;
use trial::Trial;

use super::run::Job;
use super::store::Store;
use crate::model::{Call, Input};
use crate::plan::Layout;
use crate::{Plan, Result};

/// A node has graphs for at most this many forms of inputs. Each graph takes some of the driver's
/// memory, which no account sees.
const MOST_FORMS: usize = 32;
/// A node remembers at most this many forms that it has met only once.
const MOST_SIGHTINGS: usize = 1024;

/// A form lists each input's shape and dtype, and whether it wants a gradient.
type Form = Vec<(Vec<i64>, Kind, bool)>;

/// These are the CUDA graphs of one physical device.
pub struct Graphs {
    /// The nodes are keyed by the number of the model's graph, and by the node's index in it.
    nodes: FxHashMap<(usize, usize), NodeGraphs>,
    recorder: Recorder,
    /// These are the current job's [`Job::limits`].
    limits: Option<Vec<u64>>,
    /// These warnings have been given, and are not given twice.
    warnings: BTreeSet<String>,
}

#[derive(Default)]
struct NodeGraphs {
    logical: usize,
    met_once: FxHashSet<Form>,
    /// These are the forms that the node has met more than once, each with its number.
    forms: FxHashMap<Form, usize>,
    slots: Vec<Slot>,
    is_refused: bool,
}

struct Slot {
    /// The recordings are keyed by their form's number. Whoever else holds one is using the slot.
    recordings: FxHashMap<usize, Rc<Recording>>,
    pool: Pool,
}

/// This is what [`Graphs::find`] has for a forward pass.
pub enum Found {
    Nothing,
    Recording(Rc<Recording>),
    /// There is no recording, but there is room for [`Graphs::record`] to make one.
    Vacancy(Vacancy),
}

pub struct Vacancy {
    slot: usize,
    form: usize,
}

impl Graphs {
    pub fn new(store: &Store) -> Result<Self> {
        Ok(Self {
            nodes: FxHashMap::default(),
            recorder: Recorder::new(store.device())?,
            limits: None,
            warnings: BTreeSet::new(),
        })
    }

    /// Prepares for a job, and drops all graphs if they leave its plan too little memory.
    pub fn begin(&mut self, job: &Job) {
        self.limits.clone_from(&job.limits);
        self.nodes.values_mut().filter(|node| node.is_refused).for_each(|node| node.slots.clear());
        if (0..job.plan.layout.logical_count).any(|logical| !self.fits(&job.plan, logical, 0)) {
            self.nodes.values_mut().for_each(|node| node.slots.clear());
        }
    }

    pub fn find(&mut self, plan: &Plan, store: &Store, call: &Call, inputs: &[Tensor]) -> Found {
        let (layout, node) = (&plan.layout, call.node);
        let (graph, logical) = (&layout.graph, layout.nodes[node].logical);
        let entry = self.entry(layout, node);
        if entry.is_refused {
            return Found::Nothing;
        }
        let on_host =
            |it: &Input| matches!(it, Input::Field(name) if graph.host_fields.contains(name));
        if graph.nodes[node].inputs.iter().any(on_host) {
            self.refuse(layout, store, node, "it reads a field on the host");
            return Found::Nothing;
        }
        let form: Form =
            inputs.iter().map(|it| (it.size(), it.kind(), it.requires_grad())).collect();
        let form = match entry.forms.get(&form) {
            Some(&known) => known,
            None if !entry.met_once.remove(&form) => {
                if entry.met_once.len() == MOST_SIGHTINGS {
                    entry.met_once.clear();
                }
                entry.met_once.insert(form);
                return Found::Nothing;
            }
            None if entry.forms.len() == MOST_FORMS => {
                let label = &store.model().layers[call.layer.0].label;
                self.say(format!(
                    "{label} runs without a CUDA graph on new shapes: it has had {MOST_FORMS}"
                ));
                return Found::Nothing;
            }
            None => {
                let number = entry.forms.len();
                *entry.forms.entry(form).or_insert(number)
            }
        };
        let slot = entry.slots.iter().position(Slot::is_free).unwrap_or(entry.slots.len());
        if let Some(recording) = entry.slots.get(slot).and_then(|it| it.recordings.get(&form)) {
            return Found::Recording(recording.clone());
        }
        let needs = plan.graph_room.of_node[node];
        let needed = needs.slot + needs.check;
        if !self.fits(plan, logical, needed) {
            let is_other = |key: &(usize, usize), node: &NodeGraphs| {
                key.0 != graph.number && node.logical == logical
            };
            let others = self.nodes.iter_mut().filter(|(key, node)| is_other(key, node));
            others.for_each(|(_, node)| node.slots.clear());
        }
        if self.fits(plan, logical, needed) {
            return Found::Vacancy(Vacancy { slot, form });
        }
        self.say(format!(
            "some of logical device {logical}'s work runs without a CUDA graph: the plan has no room for more"
        ));
        Found::Nothing
    }

    /// Records the layer's passes. If the layer cannot be replayed, it warns and returns `None`.
    pub fn record(
        &mut self,
        plan: &Plan,
        (store, account): (&mut Store, &Account),
        call: &Call,
        inputs: &[Tensor],
        Vacancy { slot, form }: Vacancy,
    ) -> Result<Option<Rc<Recording>>> {
        let (layout, node) = (&plan.layout, call.node);
        let sums = if call.backward { store.open_sums_of(call.layer)? } else { Vec::new() };
        let entry = self.nodes.get_mut(&(layout.graph.number, node)).expect("it had a vacancy");
        if slot == entry.slots.len() {
            let pool = Pool::new(store.device(), account.clone())?;
            entry.slots.push(Slot { recordings: FxHashMap::default(), pool });
        }
        let Slot { recordings, pool } = &mut entry.slots[slot];
        let (gets_gradient, bytes) =
            (&layout.gets_gradient(node), plan.graph_room.of_node[node].slot);
        let trial = Trial { call: *call, inputs, gets_gradient, bytes };
        match trial.run(store, &sums, (&mut self.recorder, pool))? {
            Ok(recording) => Ok(Some(recordings.entry(form).or_insert(recording.into()).clone())),
            Err(reason) => {
                self.refuse(layout, store, node, &reason);
                Ok(None)
            }
        }
    }

    /// Makes the node run plainly from now on, but for the micro-batches that it has under way.
    pub fn refuse(&mut self, layout: &Layout, store: &Store, node: usize, reason: &str) {
        let entry = self.entry(layout, node);
        entry.is_refused = true;
        entry.slots.retain(|slot| !slot.is_free());
        let label = &store.model().layers[layout.graph.nodes[node].layer.0].label;
        self.say(format!("{label} runs without a CUDA graph: {reason}"));
    }

    fn entry(&mut self, layout: &Layout, node: usize) -> &mut NodeGraphs {
        let new = || NodeGraphs { logical: layout.nodes[node].logical, ..NodeGraphs::default() };
        self.nodes.entry((layout.graph.number, node)).or_insert_with(new)
    }

    /// Returns whether that many more bytes keep the logical device within what has been predicted.
    fn fits(&self, plan: &Plan, logical: usize, more: u64) -> bool {
        let here = self.nodes.values().filter(|node| node.logical == logical);
        let pools: u64 = here.flat_map(|node| &node.slots).map(|slot| slot.pool.bytes()).sum();
        let all = plan.plain_peak_bytes()[logical] + pools + more;
        self.limits.as_ref().is_none_or(|limits| all <= limits[logical])
    }

    fn say(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            warn!("{warning}");
            self.warnings.insert(warning);
        }
    }
}

impl Slot {
    fn is_free(&self) -> bool {
        self.recordings.values().all(|recording| Rc::strong_count(recording) == 1)
    }
}
