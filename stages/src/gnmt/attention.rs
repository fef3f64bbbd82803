//! The decoder's first layer with the normalised additive attention that it feeds and reads. Each
//! step needs the context of the one before, so the two cannot be split.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::lstm::{Lstm, State, first_rows, inherited};
use super::{AttentionType, Config};
use crate::nn::FLOAT;

/// This layer gives the cell's output and the context for the upper layers, both `[tokens, width]`.
///
/// It reads the target's embeddings and steps, and then:
///
/// | In | Further inputs |
/// |---|---|
/// | a pass over whole targets | encoded source, cells, mask |
/// | the first decoding step | encoded source, cells, mask, parents |
/// | a later one | surviving sentences, parents |
pub struct Attention {
    cell: Lstm,
    context_weight: Parameter,
    key_weight: Parameter,
    query_weight: Parameter,
    bias: Parameter,
    direction: Parameter,
    gain: Parameter,
    config: Config,
}

/// A memory has the encoded sources on a grid. A sentence's hypotheses share its row.
struct Memory {
    /// The keys are `[sentences, 1, longest, attention width]`, with the bias added.
    keys: Tensor,
    /// The values are `[sentences, longest, encoder width]`.
    values: Tensor,
    /// The mask is `[sentences, 1, longest]`, and is added to the scores.
    mask: Tensor,
}

/// This is what one step leaves for the next.
struct Carried {
    state: State,
    attended: Tensor,
}

impl Attention {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let (stack, encoded, width) =
            (&config.decoder, config.encoder.width, config.attention_width);
        let cell = Lstm::new(scope, "attention.cell", stack, stack.embedding_width);
        let mut matrix = |name: &str, shape: [i64; 2]| {
            scope.parameter(&format!("attention.{name}"), &shape, stack.init(shape))
        };
        let gain = Init::Constant((width as f64).sqrt().recip());
        Self {
            cell,
            context_weight: matrix("cell.weight_ch", [4 * stack.width, encoded]),
            key_weight: matrix("key_weight", [width, encoded]),
            query_weight: matrix("query_weight", [width, stack.width]),
            bias: scope.parameter("attention.bias", &[width], Init::Constant(0.0)),
            direction: scope.parameter("attention.v", &[width], stack.init([width, width])),
            gain: scope.parameter("attention.g", &[1], gain),
            config: config.clone(),
        }
    }

    /// Builds the memory from the encoded source `[tokens, width]`, the cells and the mask.
    fn memory(&self, context: &mut Context, [encoded, cells, mask]: [&Tensor; 3]) -> Memory {
        let spread = |packed: &Tensor| {
            packed.index_select(0, &cells.flatten(0, 1)).unflatten(0, cells.size())
        };
        let keys = context.linear(encoded, self.key_weight, Some(self.bias));
        let mask = mask.shallow_clone();
        Memory { keys: spread(&keys).unsqueeze(1), values: spread(encoded), mask }
    }

    /// Returns the layer's outputs, and what its last step leaves. Each sentence has `hypotheses` rows.
    fn run(
        &self,
        context: &mut Context,
        (embedded, steps): (&Tensor, &[i64]),
        (mut memory, hypotheses): (Memory, i64),
        mut carried: Option<Carried>,
    ) -> (Vec<Tensor>, Carried) {
        let stack = &self.config.decoder;
        let (direction, gain) = (context.parameter(self.direction), context.parameter(self.gain));
        let scorer = (gain * &direction / direction.norm()).to_kind(memory.keys.kind());
        let embedded = context.dropout(embedded, stack.input_dropout);
        let (mut outputs, mut contexts) = (Vec::new(), Vec::new());
        for mut gates in self.cell.input_gates(context, &embedded, steps) {
            let rows = gates.size()[0];
            memory = memory.map(|part| first_rows(part, rows / hypotheses));
            let earlier = carried.as_ref().map(|carried| first_rows(&carried.attended, rows));
            if let Some(earlier) = &earlier {
                let dropped = context.dropout(earlier, stack.input_dropout);
                gates = context.linear(&dropped, self.context_weight, None) + gates;
            }
            let state = self.cell.step(context, gates, carried.map(|carried| carried.state));
            let output = context.dropout(&state.hidden, stack.output_dropout);
            let query = context.linear(&output, self.query_weight, None);
            let attended = memory.attend(&query, hypotheses, &scorer);
            outputs.push(output);
            contexts.push(match self.config.attention {
                AttentionType::Gnmt => earlier.unwrap_or_else(|| attended.zeros_like()),
                AttentionType::GnmtV2 => attended.shallow_clone(),
            });
            carried = Some(Carried { state, attended });
        }
        let joined = vec![Tensor::cat(&outputs, 0), Tensor::cat(&contexts, 0)];
        (joined, carried.expect("a sentence has at least one token"))
    }
}

impl Layer for Attention {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let steps = Vec::try_from(&inputs[1])?;
        let target = (&inputs[0], steps.as_slice());
        let (memory, parents) = match &inputs[2..] {
            [encoded, cells, mask] => {
                let memory = self.memory(context, [encoded, cells, mask]);
                return Ok(self.run(context, target, (memory, 1), None).0);
            }
            [encoded, cells, mask, parents] => {
                let memory = self.memory(context, [encoded, cells, mask]);
                memory.keep(context);
                (memory, parents)
            }
            [survivors, parents] => {
                (Memory::resumed(context, survivors).ok_or("no decoding has begun")?, parents)
            }
            _ => return Err("these are not the inputs of any of its graphs".into()),
        };
        let carried = Some(Carried {
            state: self.cell.resumed(context, parents),
            attended: inherited(context, "attended", parents, self.config.encoder.width),
        });
        let (outputs, carried) = self.run(context, target, (memory, parents.size()[1]), carried);
        carried.keep(context);
        Ok(outputs)
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {:?}", self.config.decoder, self.config.attention))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Config { encoder, decoder, attention_width, planned_length, .. } = &self.config;
        let (tokens, width) = (self.config.planned_tokens(rows), *attention_width as u64);
        let energies = tokens * *planned_length as u64 * width;
        let products = 2 * tokens * width * (encoder.width + decoder.width) as u64;
        let seconds = LayerCost::from_flops((products + 200 * energies) as f64).forward;
        let mut cost = self.cell.estimate(tokens, encoder.width);
        cost.forward += seconds;
        cost.input_backward += seconds;
        cost.saved_bytes += FLOAT * (energies + tokens * (width + encoder.width as u64));
        cost
    }
}

impl Memory {
    const NAMES: [&str; 3] = ["keys", "values", "mask"];

    /// Returns each row's context for `query` `[sentences * hypotheses, attention width]`.
    fn attend(&self, query: &Tensor, hypotheses: i64, scorer: &Tensor) -> Tensor {
        let query = query.view([self.keys.size()[0], hypotheses, 1, query.size()[1]]);
        let scores = (&self.keys + query).tanh_().matmul(scorer);
        (scores + &self.mask).softmax(-1, Kind::Float).bmm(&self.values).flatten(0, 1)
    }

    fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { keys: change(&self.keys), values: change(&self.values), mask: change(&self.mask) }
    }

    /// Returns the kept memory of the `survivors`. Those rise, so it changes only in a step that
    /// follows a sentence's end.
    fn resumed(context: &mut Context, survivors: &Tensor) -> Option<Self> {
        let [keys, values, mask] = Self::NAMES.map(|name| context.kept(name));
        let all = Self { keys: keys?, values: values?, mask: mask? };
        if all.keys.size()[0] == survivors.size()[0] {
            return Some(all);
        }
        let rest = all.map(|part| part.index_select(0, survivors));
        rest.keep(context);
        Some(rest)
    }

    fn keep(&self, context: &mut Context) {
        for (name, part) in Self::NAMES.into_iter().zip([&self.keys, &self.values, &self.mask]) {
            context.keep(name, part);
        }
    }
}

impl Carried {
    fn keep(&self, context: &mut Context) {
        self.state.keep(context);
        context.keep("attended", &self.attended);
    }
}
