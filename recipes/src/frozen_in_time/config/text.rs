//! Reads `text_params`, and sizes the text tower by its model's `config.json`.

use std::cell::RefCell;
use std::path::Path;

use anyhow::Result;
use baton_stages::frozen_in_time::{Config, Towers};
use baton_trainer::config::{BELOW_ONE, Notes, POSITIVE, Section, read_document, refuse};
use baton_trainer::error::OrBadInput;

use super::{MAX_LAYERS, MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH};

#[derive(Debug, Clone)]
pub struct TextParams {
    /// This is a hub name or folder.
    pub model: String,
    pub pretrained: bool,
    max_length: Option<usize>,
    layers: Option<usize>,
    pub(super) dropout: Option<f64>,
    pub(super) attention_dropout: Option<f64>,
}

impl TextParams {
    pub(super) fn read(block: &Section) -> Self {
        block.without_effect(&["input"]);
        Self {
            model: block.expanded("model").unwrap_or_else(|| "distilbert-base-uncased".to_owned()),
            pretrained: block.flag("pretrained").unwrap_or(true),
            max_length: block.count("max_length", 3..=MAX_TOKENS),
            layers: block.count("num_layers", 1..=MAX_LAYERS),
            dropout: block.number("dropout", BELOW_ONE),
            attention_dropout: block.number("attention_dropout", BELOW_ONE),
        }
    }

    /// Sizes the tower from the `config.json` of a DistilBERT or a BERT, over which these parameters win.
    pub fn size(&self, Config { towers, text, .. }: &mut Config, file: &Path) -> Result<()> {
        read_model_file(file, |block| {
            let kinds = [("distilbert", Towers::DistilBert), ("bert", Towers::Bert)];
            if block.value("vision_config").is_some() {
                return block.fault(
                    "vision_config",
                    format!(
                        "is that of an image-text model. Name it in `{}`",
                        super::IMAGE_TEXT_MODEL
                    ),
                );
            }
            *towers = block.choice("model_type", &kinds).unwrap_or(*towers);
            let is_bert = *towers == Towers::Bert;
            let key = |of_distilbert, of_bert| if is_bert { of_bert } else { of_distilbert };
            block.choice(key("activation", "hidden_act"), &[("gelu", ())]);
            if is_bert {
                block.choice("position_embedding_type", &[("absolute", ())]);
                text.epsilon = block.number("layer_norm_eps", POSITIVE).unwrap_or(1e-12);
                text.layers = 12;
            }
            let sizes = [
                (&mut text.vocabulary, "vocab_size", MAX_VOCABULARY),
                (&mut text.positions, "max_position_embeddings", MAX_TOKENS),
                (&mut text.width, key("dim", "hidden_size"), MAX_WIDTH),
                (&mut text.hidden, key("hidden_dim", "intermediate_size"), 4 * MAX_WIDTH),
                (&mut text.heads, key("n_heads", "num_attention_heads"), MAX_WIDTH),
            ];
            for (size, key, most) in sizes {
                *size = block.size(key, most).unwrap_or(*size);
            }
            let layers = block.count(key("n_layers", "num_hidden_layers"), 1..=MAX_LAYERS);
            text.layers = self.layers.or(layers).unwrap_or(text.layers);
            let dropout = block.number(key("dropout", "hidden_dropout_prob"), BELOW_ONE);
            text.dropout = self.dropout.or(dropout).unwrap_or(text.dropout);
            let dropout =
                block.number(key("attention_dropout", "attention_probs_dropout_prob"), BELOW_ONE);
            text.attention_dropout =
                self.attention_dropout.or(dropout).unwrap_or(text.attention_dropout);
            text.max_tokens =
                self.max_length.map_or(text.max_tokens.min(text.positions), |length| length as i64);
            if text.max_tokens > text.positions {
                let wanted = format!("`arch.args.text_params.max_length` ({})", text.max_tokens);
                let problem = format!("is {}, which is less than {wanted}", text.positions);
                block.fault("max_position_embeddings", problem);
            }
        })
    }
}

/// Reads one of Hugging Face's JSON files, and fails with the faults that `read` notes.
pub(super) fn read_model_file<T>(file: &Path, read: impl FnOnce(&Section) -> T) -> Result<T> {
    let document = read_document(file).or_bad_input()?;
    let notes = RefCell::new(Notes::default());
    let found = leniently(Section::root(&document, &notes), read);
    refuse(file, &notes.into_inner().faults).map(|()| found)
}

/// Reads an object that has many keys which say nothing about the towers.
pub(super) fn leniently<'a, T>(block: Section<'a>, read: impl FnOnce(&Section<'a>) -> T) -> T {
    let found = read(&block);
    block.without_effect(&block.keys());
    found
}
