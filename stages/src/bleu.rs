//! Corpus BLEU.
