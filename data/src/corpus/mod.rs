//! Text for BERT: corpora in shards, sentence pairs and their masks.
