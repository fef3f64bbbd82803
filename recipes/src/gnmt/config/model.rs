//! Reads `encoder_params`, `decoder_params` and `loss_params`.

use baton_stages::gnmt::{self, AttentionType, Stack};
use baton_trainer::config::{POSITIVE, SHARE, Section};

use super::class;

const MAX_WIDTH: usize = 1 << 15;
const MAX_LAYERS: usize = 256;
const ANY: std::ops::RangeInclusive<f64> = f64::MIN..=f64::MAX;

/// Lists all that the top-level `decoder_params` may have.
pub const DECODER_KEYS: [&str; 13] = [
    "initializer",
    "initializer_params",
    "core_cell",
    "core_cell_params",
    "decoder_layers",
    "decoder_dp_input_keep_prob",
    "decoder_dp_output_keep_prob",
    "decoder_use_skip_connections",
    "GO_SYMBOL",
    "END_SYMBOL",
    "tgt_emb_size",
    "attention_type",
    "attention_layer_size",
];

pub fn read(root: &Section, max_length: usize) -> gnmt::Config {
    class(root, "encoder", &[("GNMTLikeEncoderWithEmbedding", ())]);
    class(root, "decoder", &[("RNNDecoderWithAttention", ())]);
    read_loss(root);
    let mut model = gnmt::Config::default();
    model.planned_length = model.planned_length.min(max_length);

    let encoder = root.section("encoder_params");
    let keeps = ["encoder_dp_input_keep_prob", "encoder_dp_output_keep_prob"];
    read_stack(&encoder, &mut model.encoder, ["src_emb_size", "encoder_layers"], keeps);
    // As published, the encoder has its residuals whatever this says.
    if encoder.flag("encoder_use_skip_connections") == Some(false) {
        encoder.without_effect(&["encoder_use_skip_connections"]);
    }

    let decoder = root.section("decoder_params");
    let keeps = ["decoder_dp_input_keep_prob", "decoder_dp_output_keep_prob"];
    read_stack(&decoder, &mut model.decoder, ["tgt_emb_size", "decoder_layers"], keeps);
    decoder.require(&["attention_type", "attention_layer_size"]);
    let types = [("gnmt", AttentionType::Gnmt), ("gnmt_v2", AttentionType::GnmtV2)];
    model.attention = decoder.choice("attention_type", &types).unwrap_or(model.attention);
    model.attention_width = decoder.size("attention_layer_size", MAX_WIDTH).unwrap_or(1);
    model.decoder_residuals = decoder.flag("decoder_use_skip_connections").unwrap_or(true);
    for (key, id) in [("GO_SYMBOL", gnmt::START), ("END_SYMBOL", gnmt::END)] {
        decoder.parsed(key, &id.to_string(), |value| (*value == id).then_some(()));
    }
    model
}

fn read_stack(
    block: &Section,
    stack: &mut Stack,
    [embedding, layers]: [&'static str; 2],
    keeps: [&'static str; 2],
) {
    block.require(&[embedding, layers]);
    stack.embedding_width = block.size(embedding, MAX_WIDTH).unwrap_or(1);
    stack.layers = block.count(layers, 2..=MAX_LAYERS).unwrap_or(2);
    [stack.input_dropout, stack.output_dropout] =
        keeps.map(|key| 1.0 - block.number(key, SHARE).unwrap_or(1.0));

    // Each cell comes with TensorFlow's default for its forget bias.
    let cells = [("CudnnCompatibleLSTMCell", 0.0), ("LSTMCell", 1.0), ("BasicLSTMCell", 1.0)];
    let (forget_bias, cell) =
        (class(block, "core_cell", &cells), block.section("core_cell_params"));
    cell.require(&["num_units"]);
    stack.width = cell.size("num_units", MAX_WIDTH).unwrap_or(1);
    stack.forget_bias = cell.number("forget_bias", ANY).or(forget_bias).unwrap_or(0.0);

    let initializers =
        [("random_uniform_initializer", true), ("glorot_uniform_initializer", false)];
    stack.initial_bound = match class(block, "initializer", &initializers) {
        Some(true) => read_bound(&block.section("initializer_params")),
        _ => {
            block.without_effect(&["initializer_params"]);
            None
        }
    };
}

fn read_bound(params: &Section) -> Option<f64> {
    params.require(&["minval", "maxval"]);
    let (least, most) = (params.number("minval", ANY), params.number("maxval", POSITIVE)?);
    if least? != -most {
        params.fault("minval", format!("must be minus `maxval`, which is {}", -most));
    }
    Some(most)
}

fn read_loss(root: &Section) {
    class(root, "loss", &[("BasicSequenceLoss", ())]);
    let params = root.section("loss_params");
    for key in ["offset_target_by_one", "do_mask"] {
        params.parsed(key, "true", |value| (*value == true).then_some(()));
    }
    params.without_effect(&["average_across_timestep"]);
}
