//! BERT.

use crate::config::Reader;

pub const READER: Reader = Reader {
    name: "BERT",
    marks: &["bert_model_config"],
    read: |_| Err("this model is not built yet".to_owned()),
    run_files: |_, _| Vec::new(),
};

pub fn deepspeed_override(_: &str) -> Result<crate::config::Override, String> {
    Err("not built yet".to_owned())
}
