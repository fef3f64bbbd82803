//! Takes the towers' sizes, the padding of captions and the preparation of frames from the files of a
//! SigLIP or a CLIP. What those leave out has the default of `transformers`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use baton_data::{Filter, Resize, TokenizerFile, Transform, model_file};
use baton_stages::frozen_in_time::{Config, Towers};
use baton_stages::nn::Activation;
use baton_trainer::config::{BELOW_ONE, POSITIVE, Section, as_count, read_document};
use serde_json::{Value, json};

use super::loader::MAX_FRAME_SIDE;
use super::text::{leniently, read_model_file};
use super::{DEFAULT_MODEL, MAX_LAYERS, MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH};

pub const ACTIVATIONS: [(&str, Activation); 4] = [
    ("gelu", Activation::Gelu),
    ("gelu_pytorch_tanh", Activation::TanhGelu),
    ("gelu_new", Activation::TanhGelu),
    ("quick_gelu", Activation::QuickGelu),
];

const PREPROCESSOR: &str = "preprocessor_config.json";
/// Newer versions of `transformers` save the same under [`NESTED`] in this file.
const PROCESSOR: &str = "processor_config.json";
const NESTED: &str = "image_processor";
const TOKENIZER: &str = "tokenizer.json";
const PIECES: &str = "spiece.model";
const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";

/// Tells whether a folder has the `config.json` of a model with both towers.
pub fn is_in(folder: &Path) -> bool {
    read_document(&folder.join("config.json")).is_ok_and(|it| it["vision_config"].is_object())
}

/// Says what SigLIP's captions are filled up with.
#[derive(Debug, Clone)]
pub enum Padding {
    Token(String),
    Id(u32),
}

/// Sizes the `model`, and returns its padding, if it has any.
pub(super) fn size(source: &str, model: &mut Config) -> Result<Option<Padding>> {
    let pad_id = read_model_file(&model_file(source, "config.json")?, |root| {
        root.require(&["model_type"]);
        let kinds = [("siglip", Towers::Siglip), ("clip", Towers::Clip)];
        model.towers = root.choice("model_type", &kinds).unwrap_or(Towers::Siglip);
        let is_clip = model.towers == Towers::Clip;
        let usual = |of_siglip, of_clip| if is_clip { of_clip } else { of_siglip };
        let Config { text, video, projection_dim, .. } = model;
        // An old CLIP may have both keys, and the first then wins.
        let tower =
            |[old, new]: [&'static str; 2]| if root.value(old).is_some() { old } else { new };
        leniently(root.section(tower(["vision_config_dict", "vision_config"])), |block| {
            ([video.width, video.hidden, video.heads], video.layers) =
                stack(block, [768, 3072, 12]);
            (video.activation, video.epsilon) = arithmetic(block, is_clip);
            video.image_size = block.size("image_size", MAX_FRAME_SIDE).unwrap_or(224);
            video.patch_size = block.size("patch_size", MAX_FRAME_SIDE).unwrap_or(usual(16, 32));
        });
        leniently(root.section(tower(["text_config_dict", "text_config"])), |block| {
            let sizes = [usual(768, 512), usual(3072, 2048), usual(12, 8)];
            ([text.width, text.hidden, text.heads], text.layers) = stack(block, sizes);
            (text.activation, text.epsilon) = arithmetic(block, is_clip);
            text.vocabulary =
                block.size("vocab_size", MAX_VOCABULARY).unwrap_or(usual(32000, 49408));
            text.positions =
                block.size("max_position_embeddings", MAX_TOKENS).unwrap_or(usual(64, 77));
            (text.max_tokens, text.dropout) = (text.positions, 0.0);
            text.attention_dropout = block.number("attention_dropout", BELOW_ONE).unwrap_or(0.0);
            *projection_dim = match is_clip {
                true => root.size("projection_dim", MAX_WIDTH).unwrap_or(512),
                false => block.size("projection_size", MAX_WIDTH).unwrap_or(text.width),
            };
            (!is_clip).then(|| block.count("pad_token_id", 0..=MAX_VOCABULARY).unwrap_or(1))
        })
    })?;
    model.projects = true;
    let Some(pad_id) = pad_id else { return Ok(None) };
    // The tokenizer's word counts, since some models' `config.json` is wrong about this.
    let token = tokenizer_settings(source)?["pad_token"].take();
    let token = token.get("content").unwrap_or(&token).as_str().map(str::to_owned);
    Ok(Some(token.map_or(Padding::Id(pad_id as u32), Padding::Token)))
}

/// Returns a tower's width, its width inside the feed-forward parts and its heads, and then its layers.
fn stack(block: &Section, usual: [i64; 3]) -> ([i64; 3], usize) {
    let keys = ["hidden_size", "intermediate_size", "num_attention_heads"];
    let sizes = [0, 1, 2].map(|at| block.size(keys[at], 4 * MAX_WIDTH).unwrap_or(usual[at]));
    (sizes, block.count("num_hidden_layers", 1..=MAX_LAYERS).unwrap_or(12))
}

fn arithmetic(block: &Section, is_clip: bool) -> (Activation, f64) {
    let usual = if is_clip { (Activation::QuickGelu, 1e-5) } else { (Activation::TanhGelu, 1e-6) };
    let activation = block.choice("hidden_act", &ACTIVATIONS).unwrap_or(usual.0);
    (activation, block.number("layer_norm_eps", POSITIVE).unwrap_or(usual.1))
}

/// Returns the transform of inference that the model's processor describes.
pub(super) fn transform(source: &str, model: &Config) -> Result<Transform> {
    let (file, side) = (processor(source)?, model.video.image_size as usize);
    let is_clip = model.towers == Towers::Clip;
    let read = |block: &Section| {
        let mut transform = Transform::new(baton_data::Split::Inference, side);
        let filters = [("2", Filter::Bilinear), ("3", Filter::Bicubic)];
        let filter = block.choice("resample", &filters).unwrap_or(Filter::Bicubic);
        let size = block.value("size").unwrap_or(&Value::Null);
        let short_side = as_count(size.get("shortest_edge").unwrap_or(size));
        transform.center_crop = short_side.unwrap_or(side).clamp(side, MAX_FRAME_SIDE);
        let is_cropped =
            block.flag("do_center_crop").unwrap_or(is_clip) && size["height"].is_null();
        transform.resize =
            if is_cropped { Resize::ShortSide(filter) } else { Resize::Whole(filter) };
        if [&size["height"], &size["width"]].iter().any(|it| !it.is_null() && **it != side) {
            block.fault(
                "size",
                format!("must be the model's `image_size`, {side}, or a `shortest_edge`"),
            );
        }
        let factor = block.number("rescale_factor", POSITIVE).map_or(1.0, |it| 255.0 * it);
        if block.flag("do_rescale") == Some(false) || (factor - 1.0).abs() > 1e-4 {
            block.fault("rescale_factor", "must be 1/255, with `do_rescale`");
        }
        let usual = match is_clip {
            true => [
                [0.481_454_66, 0.457_827_5, 0.408_210_73],
                [0.268_629_54, 0.261_302_58, 0.275_777_11],
            ],
            false => [[0.5; 3]; 2],
        };
        let mean = block.numbers("image_mean", f64::MIN..=f64::MAX).unwrap_or(usual[0]);
        let given = [mean, block.numbers("image_std", POSITIVE).unwrap_or(usual[1])];
        let statistics =
            if block.flag("do_normalize") == Some(false) { [[0.0; 3], [1.0; 3]] } else { given };
        [transform.norm_mean, transform.norm_std] = statistics.map(|all| all.map(|it| it as f32));
        transform
    };
    read_model_file(&file, |root| match file.ends_with(PROCESSOR) {
        true => leniently(root.section(NESTED), read),
        false => read(root),
    })
}

/// Finds the processor's file. Where a model has both, `transformers` takes the newer kind.
fn processor(source: &str) -> Result<PathBuf> {
    let nested = |absent| model_file(source, PROCESSOR).map_err(|_| absent);
    let found = model_file(source, PREPROCESSOR).or_else(nested)?;
    let newer = found.with_file_name(PROCESSOR);
    Ok(if read_document(&newer).is_ok_and(|it| it[NESTED].is_object()) { newer } else { found })
}

/// Reads the model's tokenizer, with the steps that `transformers` takes in code for SigLIP's.
pub fn tokenizer(source: &str) -> Result<TokenizerFile> {
    let path = model_file(source, TOKENIZER).or_else(|absent| {
        // `transformers` saves only SentencePiece's file of SigLIP's tokenizer.
        let pieces = |model| std::fs::read(model_file(model, PIECES).ok()?).ok();
        match pieces(source).is_some_and(|own| Some(own) == pieces(DEFAULT_MODEL)) {
            true => Ok(model_file(DEFAULT_MODEL, TOKENIZER)?),
            false => Err(anyhow!(
                "{absent}. Copy it there from the model on the hub that this one was made from"
            )),
        }
    })?;
    let (mut file, settings) = (TokenizerFile::read(&path)?, tokenizer_settings(source)?);
    let lower_case = json!({"type": "Lowercase"});
    let steps = match settings["tokenizer_class"].as_str().unwrap_or_default() {
        // The file itself drops all other punctuation.
        "SiglipTokenizer" => {
            json!([lower_case, {"type": "Replace", "pattern": {"Regex": "[/<>]"}, "content": ""}])
        }
        "Siglip2Tokenizer" | "GemmaTokenizer" | "GemmaTokenizerFast" => json!([lower_case]),
        _ => return Ok(file),
    };
    let first = json!({"type": "Sequence", "normalizers": steps});
    let mut document: Value =
        serde_json::from_slice(&file.json).with_context(|| path.display().to_string())?;
    if document.is_object() && document["normalizer"]["normalizers"][0] != first {
        let own = Some(document["normalizer"].take()).filter(Value::is_object);
        let all = Value::from_iter([first].into_iter().chain(own));
        document["normalizer"] = json!({"type": "Sequence", "normalizers": all});
        file.json = serde_json::to_vec(&document)?;
    }
    Ok(file)
}

/// Returns `null` for a model that has none.
fn tokenizer_settings(source: &str) -> Result<Value> {
    model_file(source, TOKENIZER_SETTINGS).map_or(Ok(Value::Null), |file| read_document(&file))
}

/// Returns the model's files that a run keeps besides its sizes and its tokenizer, by name.
pub fn further_files(source: &str, towers: Towers) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let read = |file: &Path| std::fs::read(file).with_context(|| file.display().to_string());
    let file = processor(source)?;
    let preparation = match file.ends_with(PROCESSOR) {
        true => format!("{:#}\n", read_document(&file)?[NESTED]).into_bytes(),
        false => read(&file)?,
    };
    let mut files = vec![(PREPROCESSOR, preparation)];
    // `transformers` needs the second to tokenise for an export.
    let optional = [Some(TOKENIZER_SETTINGS), (towers == Towers::Siglip).then_some(PIECES)];
    for name in optional.into_iter().flatten() {
        if let Ok(file) = model_file(source, name) {
            files.push((name, read(&file)?));
        }
    }
    Ok(files)
}
