//! Datasets and runs in object storage.
