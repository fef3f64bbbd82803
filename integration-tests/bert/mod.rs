//! BERT pre-training.
