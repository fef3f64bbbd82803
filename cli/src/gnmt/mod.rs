//! GNMT: its config, its task and `baton translate`.

pub mod translate;

use crate::config::Reader;

pub const READER: Reader = Reader {
    name: "GNMT",
    marks: &["base_params", "base_model", "encoder_params"],
    read: |_| Err("this model is not built yet".to_owned()),
    run_files: |_, _| Vec::new(),
};
