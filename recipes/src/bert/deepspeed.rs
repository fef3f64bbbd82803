//! Reads DeepSpeed's config, which gives a phase its batch sizes, optimizer and precision.

use std::path::Path;
use std::sync::Arc;

use baton_runtime::{BiasCorrection, LossScaling, Optimizer};
use baton_stages::bert;
use baton_trainer::config::{
    BELOW_ONE, MAX_MICRO_BATCHES, NOT_NEGATIVE, Override, POSITIVE, Section, read_document,
};
use clap::{Arg, ArgAction};
use tch::Kind;

pub const BLOCK: &str = "deepspeed";
pub const MAX_BATCH: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct DeepSpeed {
    /// An update has this many pairs.
    pub batch: usize,
    /// A micro-batch has this many pairs. The last may have fewer.
    pub rows: usize,
    pub optimizer: Optimizer,
    /// This names an optimizer that runs without its gradient compression.
    pub uncompressed: Option<&'static str>,
    pub precision: Kind,
    pub print_every: Option<u64>,
}

#[derive(Clone, Copy)]
struct Method {
    name: &'static str,
    is_lamb: bool,
    is_compressed: bool,
}

const fn method(name: &'static str, is_lamb: bool, is_compressed: bool) -> (&'static str, Method) {
    (name, Method { name, is_lamb, is_compressed })
}

const METHODS: [(&str, Method); 6] = [
    method("Adam", false, false),
    method("AdamW", false, false),
    method("Lamb", true, false),
    method("OneBitAdam", false, true),
    method("ZeroOneAdam", false, true),
    method("OneBitLamb", true, true),
];

const OF_COMPRESSION: [&str; 11] = [
    "freeze_step",
    "cuda_aware",
    "comm_backend_name",
    "var_freeze_step",
    "var_update_scaler",
    "local_step_scaler",
    "local_step_clipper",
    "coeff_beta",
    "factor_max",
    "factor_min",
    "factor_threshold",
];

/// `--deepspeed-config [LENGTH=]FILE` puts the file into the config, so that a run's copy is whole.
pub fn option() -> Arg {
    let option = Arg::new("deepspeed_config").long("deepspeed-config").alias("deepspeed_config");
    let option =
        option.value_name("[LENGTH=]FILE").action(ArgAction::Append).value_parser(as_override);
    option.help(
        "For BERT: the batch sizes and optimizer, of all phases or of the one with that length",
    )
}

fn as_override(argument: &str) -> Result<Override, String> {
    const PHASES: &str = "mixed_seq_training";
    let for_one = argument.split_once('=').filter(|(length, _)| length.parse::<usize>().is_ok());
    let file = Path::new(for_one.map_or(argument, |(_, file)| file));
    let document = read_document(file).map_err(|error| format!("{error:#}"))?;
    let Some((length, _)) = for_one else {
        return Ok(Override::new(BLOCK, document)
            .only_with(PHASES, "--deepspeed-config is for BERT".to_owned()));
    };
    let (phase, absent) =
        (format!("{PHASES}.{length}"), format!("`{PHASES}` has no phase {length}"));
    Ok(Override::new(&format!("{phase}.{BLOCK}"), document)
        .only_with(&phase, format!("--deepspeed-config: {absent}")))
}

impl DeepSpeed {
    /// Reads a DeepSpeed block. One that names an optimizer has DeepSpeed's defaults for the rest.
    /// Any other, or none, has the values of the DeepSpeed file that goes with the published config.
    pub fn read(block: &Section) -> Self {
        block.without_effect(&[
            "prescale_gradients",
            "wall_clock_breakdown",
            "sparse_attention",
            "zero_optimization",
        ]);
        let named = block.section("optimizer");
        let is_companion = !named.is_present();
        let (mut optimizer, method) = read_optimizer(&named);
        let clipping =
            block.number("gradient_clipping", NOT_NEGATIVE).or(is_companion.then_some(1.0));
        optimizer.max_gradient_norm = clipping.filter(|&limit| limit > 0.0);

        let (fp16, bf16) = (block.section("fp16"), block.section("bf16"));
        let precision = match (fp16.flag("enabled"), bf16.flag("enabled")) {
            (Some(true), Some(true)) => {
                block.fault("bf16", "and `fp16` are both enabled; keep one");
                Kind::Float
            }
            (_, Some(true)) => Kind::BFloat16,
            (enabled, _) if enabled.unwrap_or(is_companion) => Kind::Half,
            _ => Kind::Float,
        };
        let scale = fp16.number("loss_scale", NOT_NEGATIVE).filter(|&scale| scale > 0.0);
        if precision == Kind::Half {
            optimizer.loss_scaling = scale.map_or(LossScaling::Dynamic, LossScaling::Static);
        }
        fp16.without_effect(&["hysteresis"]);
        for (key, used) in
            [("initial_scale_power", 16.0), ("loss_scale_window", 1000.0), ("min_loss_scale", 1.0)]
        {
            if fp16.number(key, NOT_NEGATIVE).is_some_and(|given| given != used) {
                fp16.without_effect(&[key]);
            }
        }
        let (batch, rows) = read_batch(block);
        Self {
            batch,
            rows,
            optimizer,
            uncompressed: method.is_compressed.then_some(method.name),
            precision,
            print_every: block.steps("steps_per_print", 1),
        }
    }
}

fn read_batch(block: &Section) -> (usize, usize) {
    let [batch, rows, steps] =
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
            .map(|key| block.count(key, 1..=MAX_BATCH));
    let (batch, rows) = match (batch, rows, steps) {
        (Some(batch), None, Some(steps)) => (batch, batch.div_ceil(steps)),
        (None, rows, Some(steps)) => (steps * rows.unwrap_or(16), rows.unwrap_or(16)),
        _ => {
            // With both sizes, it only told DeepSpeed how many GPUs to expect.
            block.without_effect(&["gradient_accumulation_steps"]);
            (batch.unwrap_or(4096), rows.unwrap_or(16))
        }
    };
    if batch.div_ceil(rows) > MAX_MICRO_BATCHES {
        let limit =
            format!("makes more than the limit of {MAX_MICRO_BATCHES} micro-batches of {rows}");
        block.fault("train_batch_size", limit);
    }
    (batch, rows.min(batch))
}

fn read_optimizer(block: &Section) -> (Optimizer, Method) {
    if block.is_present() {
        block.require(&["type"]);
    }
    let (method, params) =
        (block.choice("type", &METHODS).unwrap_or(METHODS[3].1), block.section("params"));
    // The phase's schedule sets the learning rate.
    params.without_effect(&["lr"]);
    params.without_effect(&OF_COMPRESSION);
    let mut optimizer = Optimizer::adamw(0.0);
    optimizer.decays = Arc::new(bert::decays);
    optimizer.betas = params.numbers::<2>("betas", BELOW_ONE).map_or(optimizer.betas, Into::into);
    optimizer.epsilon = params.number("eps", POSITIVE).unwrap_or(optimizer.epsilon);
    optimizer.weight_decay = params.number("weight_decay", NOT_NEGATIVE).unwrap_or(0.01);
    optimizer.bias_correction =
        match params.flag("bias_correction").unwrap_or(!method.is_compressed) {
            false => BiasCorrection::Off,
            true if method.is_lamb => BiasCorrection::LearningRate,
            true => BiasCorrection::Moments,
        };
    let least = params.number("min_coeff", NOT_NEGATIVE).unwrap_or(0.01);
    let most = params.number("max_coeff", POSITIVE).unwrap_or(10.0);
    if !method.is_lamb {
        params.without_effect(&["min_coeff", "max_coeff"]);
    } else if least > most {
        params.fault("min_coeff", format!("is {least}, and must be at most `max_coeff` ({most})"));
    }
    optimizer.trust_ratio = method.is_lamb.then_some(least..=most);
    (optimizer, method)
}
