//! Checks logits, loss and gradients across three stages, against independent PyTorch models.

use baton_data::model_file;
use baton_runtime::{
    Batch, GroupDevices, Optimizer, Options, Pipeline, Placement, Split, TensorFile,
};
use baton_stages::bert::{self, Config, Sequence, weights};
use tch::{Device, Tensor};

use crate::support::{Scratch, assert_close, fixture, oracle};

/// Reads the sequences from the padded batch in the oracle's file.
fn sequences(expected: &TensorFile) -> Vec<Sequence> {
    let rows = |name| Vec::<Vec<i64>>::try_from(expected.read(name).unwrap()).unwrap();
    let [ids, segments, visible, labels] =
        ["input_ids", "token_type_ids", "attention_mask", "labels"].map(rows);
    let is_random = Vec::<i64>::try_from(expected.read("next_sentence_label").unwrap()).unwrap();
    let sequence = |row: usize| {
        let length = visible[row].iter().sum::<i64>() as usize;
        let labelled = (0..).zip(&labels[row]);
        Sequence {
            ids: ids[row].iter().take(length).map(|&id| id as u32).collect(),
            second_start: segments[row].iter().position(|&segment| segment == 1).unwrap(),
            masks: labelled.filter_map(|(at, &id)| Some((at, id.try_into().ok()?))).collect(),
            is_random: is_random[row] == 1,
        }
    };
    (0..ids.len()).map(sequence).collect()
}

/// Compares the model with the oracle, and returns how many gradients that has. Padding ids, which it
/// may lack, must have no gradient.
fn check(config: &Config, weights: &TensorFile, expected: &TensorFile, rows: usize) -> usize {
    let model = bert::model(config).unwrap();
    let layers =
        GroupDevices::Each((0..config.layers).map(|layer| 3 * layer / config.layers).collect());
    let groups =
        [("embeddings", GroupDevices::All(0)), ("layers", layers), ("heads", GroupDevices::All(2))];
    let split = Split::new(Placement::new(&model, &groups, None).unwrap(), vec![Device::Cpu; 3]);
    let weights = weights::read(&model, weights).unwrap();
    let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
    weights.into_iter().for_each(|(name, weight)| pipeline.set_weight(&name, &weight).unwrap());

    let batches: Vec<Batch> =
        sequences(expected).chunks(rows).map(|part| bert::batch(part).unwrap()).collect();
    let outputs = pipeline.forward(bert::PREDICT, &batches).unwrap();
    for name in ["token_logits", "next_logits"] {
        let parts: Vec<_> = outputs.iter().map(|output| output.field(name).unwrap()).collect();
        let expected = expected.read(name).unwrap();
        assert_close(&Tensor::cat(&parts, 0).narrow(1, 0, expected.size()[1]), &expected, name);
    }
    let (graph, update) =
        (bert::training_graph(config.lengths[0]), [baton_runtime::Result::<_>::Ok(batches)]);
    let mut loss = f64::NAN;
    pipeline.train(&graph, &Optimizer::adamw(0.0), update, |report| loss = report.loss).unwrap();
    assert_close(&Tensor::from(loss), &expected.read("loss").unwrap(), "the loss");
    let (gradients, stored) = (pipeline.gradients().unwrap(), expected.shapes());
    let names: Vec<_> = stored.keys().filter_map(|key| key.strip_prefix("grad/")).collect();
    for &name in &names {
        let (found, expected) = (&gradients[name], expected.read(&format!("grad/{name}")).unwrap());
        let mut padding = vec![0; 2 * found.dim() - 1];
        padding.push(found.size()[0] - expected.size()[0]);
        assert_close(found, &expected.constant_pad_nd(padding), name);
    }
    names.len()
}

fn without_dropout(sizes: [i64; 5], layers: usize) -> Config {
    let mut config = Config::default();
    [config.vocabulary, config.positions, config.width, config.hidden, config.heads] = sizes;
    (config.layers, config.dropout, config.attention_dropout) = (layers, 0.0, 0.0);
    config
}

#[test]
fn the_pre_norm_model_gives_the_fixtures_numbers_however_the_batch_is_cut() {
    let config = without_dropout([24, 12, 16, 40, 2], 3);
    let [weights, expected] = ["weights", "expected"]
        .map(|name| TensorFile::open(&fixture(&format!("bert/{name}.safetensors"))).unwrap());
    for rows in [1, 2, 5] {
        assert_eq!(check(&config, &weights, &expected, rows), weights.shapes().len());
    }
    let mut other = config.clone();
    other.normalises_first = false;
    let refusal = weights::read(&bert::model(&other).unwrap(), &weights).unwrap_err().to_string();
    assert!(refusal.contains("attention.output.LayerNorm.bias` [16] is missing"), "{refusal}");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON and the Hugging Face hub"]
fn googles_full_size_model_gives_what_transformers_gives() {
    const MODEL: &str = "google-bert/bert-base-uncased";
    let scratch = Scratch::new();
    let out = scratch.path("oracle.safetensors");
    oracle("bert.py", &[&"pretrained", &MODEL, &out]);
    let mut config = without_dropout([30528, 512, 768, 3072, 12], 12);
    config.normalises_first = false;
    let weights = TensorFile::open(&model_file(MODEL, "model.safetensors").unwrap()).unwrap();
    assert_eq!(check(&config, &weights, &TensorFile::open(&out).unwrap(), 2), 1);
}
