//! A model as the runtime sees it: parameters, layers in named groups, and graphs over them.

mod context;
mod graph;
mod kept;
mod layer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use context::Context;
pub(crate) use context::{Call, DeviceTensors, Use};
pub use graph::Graph;
pub(crate) use graph::{Input, Loss, Node, Wiring};
pub(crate) use kept::Kept;
pub use layer::{Layer, LayerCost};
use tch::Kind;

use crate::{Error, Result};

/// A model describes parameters, layers and the graphs over them. It holds no tensors, and knows
/// nothing of devices.
#[derive(Default)]
pub struct Model {
    pub(crate) parameters: Vec<ParameterSpec>,
    pub(crate) parameters_by_name: BTreeMap<String, Parameter>,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) graphs: Vec<Arc<Wiring>>,
}

/// This handle names a parameter of a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Parameter(pub(crate) usize);

/// This handle names a layer of a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LayerId(pub(crate) usize);

/// This says what a parameter's first value is. Random ones depend on the run's seed and the
/// parameter's name alone.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f64),
    /// Elements are uniform between minus and plus this bound.
    Uniform(f64),
    /// Elements are normal, with mean zero and this standard deviation.
    Normal(f64),
}

/// A scope declares the parameters of the layer being built.
pub struct Scope<'a> {
    model: &'a mut Model,
    parameters: Vec<Parameter>,
}

#[derive(PartialEq)]
pub(crate) struct ParameterSpec {
    pub name: String,
    pub shape: Vec<i64>,
    pub init: Init,
    pub frozen: bool,
    /// The weight is stored in this dtype, which is f32 unless it is frozen.
    pub kind: Kind,
    /// A buffer is frozen, and its one layer changes it.
    pub is_buffer: bool,
    /// These layers use the parameter, in the order they were added. The first one's device owns the
    /// parameter.
    pub users: Vec<LayerId>,
}

pub(crate) struct LayerSpec {
    /// A loss has no group.
    pub group: Option<String>,
    /// Messages call the layer by this label, such as `vid_blocks[3]`.
    pub label: String,
    pub parameters: Vec<Parameter>,
    pub layer: Box<dyn Layer>,
    pub type_name: &'static str,
}

impl Model {
    /// Adds a layer to the end of a group, which is what a [`Placement`](crate::Placement) names.
    pub fn layer<L: Layer>(&mut self, group: &str, build: impl FnOnce(&mut Scope) -> L) -> LayerId {
        self.add(Some(group), build)
    }

    /// Adds a loss. It belongs to no group, and is placed with the producer of its last input.
    pub fn loss<L: Layer>(&mut self, build: impl FnOnce(&mut Scope) -> L) -> LayerId {
        self.add(None, build)
    }

    /// Adds a graph, by whose name it can then be trained or run.
    pub fn graph(&mut self, graph: Graph) -> Result<()> {
        let wiring = graph.wire(self)?;
        if self.wiring(&wiring.name).is_ok() {
            return Err(Error::Invalid(format!("there are two graphs named `{}`", wiring.name)));
        }
        self.graphs.push(Arc::new(wiring));
        Ok(())
    }

    /// Keeps every parameter that a group uses from training. It also takes some of a group's layers, as
    /// in `blocks[3]` or `blocks[0-9]`.
    pub fn freeze(&mut self, group: &str) -> Result<()> {
        let names = self.parameters_of(group)?;
        self.freeze_where(|name| names.contains(name));
        Ok(())
    }

    /// Keeps the parameters with these names from training.
    #[doc(hidden)]
    pub fn freeze_where(&mut self, is_frozen: impl Fn(&str) -> bool) {
        self.parameters.iter_mut().for_each(|spec| spec.frozen |= is_frozen(&spec.name));
    }

    /// Returns the names of the parameters that these layers use, which are named as for [`Self::freeze`].
    #[doc(hidden)]
    pub fn parameters_of(&self, layers: &str) -> Result<BTreeSet<String>> {
        let layers = self.selection(layers)?.into_iter();
        let used = layers.flat_map(|layer| &self.layers[layer.0].parameters);
        Ok(used.map(|parameter| self.parameters[parameter.0].name.clone()).collect())
    }

    /// Returns whether an update would change any parameter.
    pub fn can_train(&self) -> bool {
        self.parameters.iter().any(|spec| !spec.frozen)
    }

    /// Starts every parameter at zero, which spares drawing weights that a file will replace.
    pub fn skip_initialisation(&mut self) {
        self.parameters.iter_mut().for_each(|spec| spec.init = Init::Constant(0.0));
    }

    /// Returns every parameter's name and shape, in name order.
    pub fn parameter_shapes(&self) -> impl Iterator<Item = (&str, &[i64])> {
        let specs = self.parameters_by_name.values().map(|parameter| &self.parameters[parameter.0]);
        specs.map(|spec| (spec.name.as_str(), spec.shape.as_slice()))
    }

    /// Returns the groups' names, in the order they were started.
    pub(crate) fn groups(&self) -> Vec<&str> {
        let mut groups = Vec::new();
        for group in self.layers.iter().filter_map(|layer| layer.group.as_deref()) {
            if !groups.contains(&group) {
                groups.push(group);
            }
        }
        groups
    }

    /// Returns a group's layers, or an error that suggests the nearest name.
    pub(crate) fn group(&self, name: &str) -> Result<Vec<LayerId>> {
        let layers: Vec<_> = self.members(Some(name)).collect();
        if !layers.is_empty() {
            return Ok(layers);
        }
        let groups = self.groups();
        let distance = |group: &&_| strsim::damerau_levenshtein(AsRef::<str>::as_ref(*group), name);
        let is_near = |group: &&_| 2 * distance(group) <= name.len();
        let nearest = groups.iter().filter(is_near).min_by_key(distance);
        let hint = nearest.map(|group| format!(" Did you mean `{group}`?")).unwrap_or_default();
        let groups = groups.join(", ");
        Err(Error::Invalid(format!("the model has no group `{name}`.{hint} It has {groups}")))
    }

    pub(crate) fn wiring(&self, name: &str) -> Result<&Arc<Wiring>> {
        let found = self.graphs.iter().find(|graph| graph.name == name);
        found.ok_or_else(|| Error::Invalid(format!("the model has no graph named `{name}`")))
    }

    pub(crate) fn parameter_of_shape(&self, name: &str, given: &[i64]) -> Result<Parameter> {
        let unknown = || Error::Invalid(format!("the model has no parameter `{name}`"));
        let parameter = *self.parameters_by_name.get(name).ok_or_else(unknown)?;
        let shape = &self.parameters[parameter.0].shape;
        if shape != given {
            return Err(Error::Invalid(format!("`{name}` has shape {shape:?}, not {given:?}")));
        }
        Ok(parameter)
    }

    /// Returns the layer's parameters that train.
    pub(crate) fn trainable(&self, layer: LayerId) -> impl Iterator<Item = Parameter> {
        let parameters = self.layers[layer.0].parameters.iter().copied();
        parameters.filter(|parameter| !self.parameters[parameter.0].frozen)
    }

    /// Returns the layers of `group`, `group[index]` or `group[first-last]`.
    fn selection(&self, text: &str) -> Result<Vec<LayerId>> {
        let whole = self.group(text);
        let (Err(_), Some((group, range))) = (&whole, text.split_once('[')) else { return whole };
        let (group, range) = (group.trim(), range.trim_end().strip_suffix(']'));
        let layers = self.group(group)?;
        let chosen = range.and_then(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            layers.get(first.trim().parse::<usize>().ok()?..=last.trim().parse().ok()?)
        });
        chosen.filter(|chosen| !chosen.is_empty()).map(<[_]>::to_vec).ok_or_else(|| {
            let last = layers.len() - 1;
            Error::Invalid(format!(
                "`{text}` names no layers. Give one as in `{group}[0]`, or a range within `{group}[0-{last}]`"
            ))
        })
    }

    fn members(&self, group: Option<&str>) -> impl Iterator<Item = LayerId> {
        let ids = (0..self.layers.len()).map(LayerId);
        ids.filter(move |id| self.layers[id.0].group.as_deref() == group)
    }

    fn add<L: Layer>(
        &mut self,
        group: Option<&str>,
        build: impl FnOnce(&mut Scope) -> L,
    ) -> LayerId {
        let id = LayerId(self.layers.len());
        let label = match group {
            Some(group) => format!("{group}[{}]", self.members(Some(group)).count()),
            None => "loss".to_owned(),
        };
        let mut scope = Scope { model: self, parameters: Vec::new() };
        let layer = Box::new(build(&mut scope));
        let parameters = scope.parameters;
        for parameter in &parameters {
            self.parameters[parameter.0].users.push(id);
        }
        self.layers.push(LayerSpec {
            group: group.map(str::to_owned),
            label,
            parameters,
            layer,
            type_name: std::any::type_name::<L>(),
        });
        id
    }
}

impl Scope<'_> {
    /// Declares an f32 parameter. Layers that declare the same name share it, on any devices.
    ///
    /// # Panics
    /// If the name was declared before with another shape, or as another layer's buffer.
    pub fn parameter(&mut self, name: &str, shape: &[i64], init: Init) -> Parameter {
        let Model { parameters, parameters_by_name, .. } = self.model;
        let parameter = *parameters_by_name.entry(name.to_owned()).or_insert_with(|| {
            let (name, shape) = (name.to_owned(), shape.to_vec());
            let (frozen, kind, is_buffer, users) = (false, Kind::Float, false, Vec::new());
            parameters.push(ParameterSpec { name, shape, init, frozen, kind, is_buffer, users });
            Parameter(parameters.len() - 1)
        });
        assert_eq!(parameters[parameter.0].shape, shape, "`{name}` is declared with two shapes");
        if !self.parameters.contains(&parameter) {
            assert!(!parameters[parameter.0].is_buffer, "two layers declare the buffer `{name}`");
            self.parameters.push(parameter);
        }
        parameter
    }

    /// Declares a parameter that does not train, in any layer. It is stored as `kind`: `Float`, or
    /// `BFloat16` for half of the memory.
    ///
    /// # Panics
    /// On another `kind`, and where [`Self::parameter`] does.
    pub fn frozen(&mut self, name: &str, shape: &[i64], init: Init, kind: Kind) -> Parameter {
        assert!(matches!(kind, Kind::Float | Kind::BFloat16), "`{name}` cannot be {kind:?}");
        let parameter = self.parameter(name, shape, init);
        let spec = &mut self.model.parameters[parameter.0];
        (spec.frozen, spec.kind) = (true, kind);
        parameter
    }

    /// Declares an f32 tensor that the layer's own forward passes change, such as a running mean. See
    /// [`Context::buffer`]. It is saved and restored as a weight.
    ///
    /// # Panics
    /// If another layer has declared the name.
    pub fn buffer(&mut self, name: &str, shape: &[i64], init: Init) -> Parameter {
        let buffer = self.frozen(name, shape, init, Kind::Float);
        let spec = &mut self.model.parameters[buffer.0];
        assert!(spec.users.is_empty(), "two layers declare the buffer `{name}`");
        spec.is_buffer = true;
        buffer
    }
}

impl ParameterSpec {
    pub fn bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64 * self.shape.iter().product::<i64>() as u64
    }
}
