//! Compares the towers, their preprocessing and both losses with `transformers`.

use std::ffi::OsStr;
use std::path::Path;

use baton_runtime::{Error, Optimizer, Options, Pipeline, Placement, Split, TensorFile};
use baton_stages::frozen_in_time::weights::{self, Inflation};
use baton_stages::frozen_in_time::{self, Config, LossKind, Negatives, Towers};
use baton_stages::nn::Activation;
use tch::{Device, Tensor};

use super::{config_for, embed, ffmpeg};
use crate::support::{Scratch, assert_close, oracle, sample};

/// Runs commands of the oracle. A word that starts with `@` is a path in the scratch folder.
pub fn transformers(scratch: &Scratch, commands: &str) {
    let word = |word: &str| word.strip_prefix('@').map_or(word.into(), |name| scratch.path(name));
    let words = Vec::from_iter(commands.split_whitespace().map(word));
    oracle("image_text.py", &Vec::from_iter(words.iter().map(|it| it as &dyn AsRef<OsStr>)));
}

/// Lists real clips and pictures of several shapes in `real.csv`, and their captions in `captions.txt`.
pub fn real_media(scratch: &Scratch) {
    scratch.link("clips", &sample("clips"));
    ffmpeg(scratch, "-i clips/mdn/flower.mp4 -frames:v 1 -vf transpose upright.png");
    ffmpeg(scratch, "-i clips/mdn/friday.mp4 -frames:v 1 -s 40x30 small.png");
    let long = "a silver car passes marked parking bays ".repeat(12);
    let rows = [
        ("clips/mdn/flower.mp4", "a close view of a red flower bud"),
        (
            "clips/intel-scenes/classroom.gif",
            "Students sit at desks in a Café's black/white <classroom>!",
        ),
        ("upright.png", "flower"),
        ("small.png", long.trim()),
    ];
    let table = rows.map(|(path, caption)| format!("{path},{caption}\n")).concat();
    scratch.write("real.csv", format!("path,caption\n{table}"));
    scratch.write("captions.txt", rows.map(|(_, caption)| caption).join("\n").to_lowercase());
    config_for(scratch, "real.csv");
}

/// Checks a model from files to embeddings, and from the oracle's own pixels.
pub fn check_embeddings(scratch: &Scratch, model: &str, config: &Config, expected: &TensorFile) {
    let [text, video] = embed(scratch, &format!("plain.json --checkpoint {model}"));
    assert_close(&text, &expected.read("text").unwrap(), model);
    let cosines = (video * expected.read("video").unwrap()).sum_dim_intlist(1, false, None);
    println!("{model}: the cosines through all preprocessing are {cosines}");
    assert!(cosines.min().double_value(&[]) >= 0.999);

    let folder = Some(scratch.path(model)).filter(|it| it.exists()).unwrap_or(model.into());
    let mut pipeline =
        pipeline(config, &baton_data::model_weights(folder.to_str().unwrap()).unwrap());
    let batch = frozen_in_time::batch(&[vec![5]], expected.read("clips").unwrap()).unwrap();
    let outputs = pipeline.forward(frozen_in_time::EMBED, &[batch]).unwrap();
    let video = outputs[0].field("video").unwrap();
    assert_close(
        &(video / video.norm_scalaropt_dim(2, [1], true)),
        &expected.read("video").unwrap(),
        model,
    );
}

fn pipeline(config: &Config, weights: &Path) -> Pipeline {
    let model = frozen_in_time::model(config).unwrap();
    let found =
        weights::find_checkpoint(&model, &TensorFile::open(weights).unwrap(), Inflation::Zeros);
    let split = Split::new(Placement::balanced(&model, 3).unwrap(), vec![Device::Cpu; 2]);
    let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
    found.unwrap().load(&mut pipeline).unwrap();
    pipeline
}

/// Returns the sizes of the oracle's small models.
fn small(towers: Towers) -> Config {
    let mut config = Config::default();
    let Config { text, video, .. } = &mut config;
    let (activation, epsilon, projection) = match towers {
        Towers::Clip => (Activation::QuickGelu, 1e-5, 16),
        Towers::Bert => (Activation::Gelu, 1e-12, 16),
        _ => (Activation::TanhGelu, 1e-6, 32),
    };
    (text.vocabulary, text.positions, text.max_tokens, text.layers) = (256, 24, 24, 2);
    (text.width, text.hidden, text.heads, text.dropout, text.attention_dropout) =
        (32, 48, 4, 0.0, 0.0);
    (video.width, video.hidden, video.heads, video.layers) = (32, 48, 4, 2);
    (video.image_size, video.patch_size) = (if towers == Towers::Bert { 48 } else { 50 }, 16);
    (text.activation, video.activation, text.epsilon, video.epsilon) =
        (activation, activation, epsilon, epsilon);
    (config.towers, config.projection_dim, config.negatives) =
        (towers, projection, Negatives::Batch);
    config
}

fn check_gradients(scratch: &Scratch, name: &str, mut config: Config) {
    let expected = scratch.tensors(&format!("{name}/expected.safetensors"));
    let read = |key: &str| expected.read(key).unwrap();
    let batch = |rows: std::ops::Range<i64>| {
        let ids = |row| Vec::<i64>::try_from(read(&format!("ids/{row}"))).unwrap();
        let captions =
            Vec::from_iter(rows.clone().map(|row| ids(row).iter().map(|&id| id as u32).collect()));
        frozen_in_time::batch(&captions, read("clips").slice(0, rows.start, rows.end, 1)).unwrap()
    };
    config.video.max_frames = 3;
    for (loss, same) in [LossKind::CrossEntropy, LossKind::Sigmoid]
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        (config.loss, config.same_captions_match) = (loss, same);
        let mut pipeline = pipeline(&config, &scratch.path(&format!("{name}/weights.safetensors")));
        let (update, mut value) = (Ok::<_, Error>(Vec::from([0..1, 1..4, 4..6].map(batch))), 0.0);
        pipeline
            .train(frozen_in_time::TRAIN, &Optimizer::adamw(0.0), [update], |it| value = it.loss)
            .unwrap();
        let case = format!("{loss:?}/{same}/");
        assert_close(
            &Tensor::from(value),
            &read(&format!("{case}loss")),
            &format!("{name} {case}"),
        );
        let gradients = pipeline.gradients().unwrap();
        assert_eq!(
            gradients.len() + 1,
            expected.shapes().keys().filter(|it| it.starts_with(&case)).count()
        );
        for (key, gradient) in gradients {
            assert_close(&gradient, &read(&format!("{case}{key}")), &format!("{name} {case}{key}"));
        }
    }
}

#[test]
#[ignore = "needs BATON_SAMPLES and BATON_ORACLE_PYTHON"]
fn small_models_that_transformers_saved_give_its_embeddings_losses_and_gradients() {
    let scratch = Scratch::new();
    real_media(&scratch);
    let commands = ["siglip", "clip", "bert"].map(|it| {
        let embed = format!("embed @{it} @real.csv @{it}.safetensors");
        format!("save {it} @captions.txt @{it} + {embed} + train @{it} @{it}")
    });
    transformers(&scratch, &commands.join(" + "));
    for (name, towers) in [("siglip", Towers::Siglip), ("clip", Towers::Clip)] {
        check_embeddings(
            &scratch,
            name,
            &small(towers),
            &scratch.tensors(&format!("{name}.safetensors")),
        );
        check_gradients(&scratch, name, small(towers));
    }
    let bert = "plain.json --set arch.args.text_params.model=bert --set arch.args.projection= \
        --set arch.args.video_params={\"pretrained\":false,\"embed_dim\":32,\"num_heads\":4,\"num_layers\":1}";
    let [text, _] = embed(&scratch, bert);
    assert_close(&text, &scratch.tensors("bert.safetensors").read("text").unwrap(), "BERT");
    check_gradients(&scratch, "bert", small(Towers::Bert));

    // An export is still a model of `transformers`, whose embeddings of pictures are the run's.
    scratch.json("init real.csv --from clip --out clip.json --set arch.args.video_params.time_attention=false --set optimizer.args.lr=0.01 --set arch.precision=32.32");
    scratch.json("train clip.json --max-updates 2");
    scratch.json("export exps/clip --folder tuned");
    transformers(&scratch, "embed @tuned @real.csv @tuned.safetensors");
    let tuned = scratch.tensors("tuned.safetensors");
    check_embeddings(&scratch, "tuned", &small(Towers::Clip), &tuned);
    assert!(!tuned.read("text").unwrap().allclose(
        &scratch.tensors("clip.safetensors").read("text").unwrap(),
        1e-2,
        1e-3,
        false
    ));
}
