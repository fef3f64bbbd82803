//! Checks pretrained towers against `transformers`. These tests download DistilBERT and two ViTs.

use baton_data::{Tokenizer, model_file};
use baton_runtime::{Options, Pipeline, Placement, Split, TensorFile};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::{Config, weights};
use tch::{Device, Tensor};

use crate::support::{Scratch, assert_close, oracle};

const TEXT_MODEL: &str = "distilbert/distilbert-base-uncased";
const CAPTIONS: [&str; 3] =
    ["A dog runs.", "Café owners unfurl their awnings at 7 o'clock, slowly", "rain"];

/// On one frame, with time attention at zero, the video tower is a ViT. With the identity for
/// both projections, the embeddings are the towers' first tokens, the text's after a ReLU.
#[test]
#[ignore = "needs BATON_ORACLE_PYTHON and the Hugging Face hub"]
fn full_size_towers_give_what_transformers_gives() {
    for (vit, patch_size) in
        [("google/vit-base-patch32-224-in21k", 32), ("google/vit-base-patch16-224", 16)]
    {
        let scratch = Scratch::new();
        let (out, [one, two, three]) = (scratch.path("oracle.safetensors"), CAPTIONS);
        oracle("towers.py", &[&TEXT_MODEL, &vit, &out, &one, &two, &three]);
        let expected = |name| TensorFile::open(&out).unwrap().read(name).unwrap();

        let mut config = Config::default();
        (config.video.patch_size, config.video.zero_time_attention, config.projection_dim) =
            (patch_size, true, 768);
        let model = frozen_in_time::model(&config).unwrap();
        let file =
            |name| TensorFile::open(&model_file(name, "model.safetensors").unwrap()).unwrap();
        let mut weights = weights::distilbert(&model, &file(TEXT_MODEL)).unwrap();
        weights.append(&mut weights::vit(&model, &file(vit)).unwrap());
        for projection in ["txt_proj.1", "vid_proj.0"] {
            weights.insert(format!("{projection}.weight"), Tensor::eye(768, tch::kind::FLOAT_CPU));
            weights.insert(format!("{projection}.bias"), Tensor::zeros(768, tch::kind::FLOAT_CPU));
        }
        let split = Split::new(Placement::balanced(&model, 3).unwrap(), vec![Device::Cpu; 2]);
        let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
        weights.into_iter().for_each(|(name, weight)| pipeline.set_weight(&name, &weight).unwrap());

        let tokenizer =
            Tokenizer::open(&model_file(TEXT_MODEL, "tokenizer.json").unwrap(), 64).unwrap();
        let captions = CAPTIONS.map(|caption| tokenizer.encode(caption).unwrap());
        let batch = frozen_in_time::batch(&captions, expected("images").unsqueeze(1)).unwrap();
        let outputs = pipeline.forward(frozen_in_time::EMBED, &[batch]).unwrap();
        assert_close(outputs[0].field("text").unwrap(), &expected("text").relu(), TEXT_MODEL);
        assert_close(outputs[0].field("video").unwrap(), &expected("video"), vit);
    }
}
