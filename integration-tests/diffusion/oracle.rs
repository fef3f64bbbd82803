//! Checks the library against the fixtures that `oracle/diffusion.py` writes.

use baton_recipes::diffusion::data::Latents;
use baton_runtime::{
    Batch, Error, Model, Optimizer, Options, Pipeline, Placement, Split, TensorFile,
};
use baton_stages::diffusion::auto_encoder::{self, ENCODE, Half, LATENT, Norm};
use baton_stages::diffusion::transformer::{self, Generator};
use baton_stages::diffusion::{NOISY, Noised, PREDICT, PREDICTION, TRAIN, loss_terms, schedule};
use tch::{Device, Tensor};

use crate::support::{Scratch, assert_close, assert_within, fixture, oracle};

/// Lists ways to cut the four examples into micro-batches, each with a number of devices.
const CUTS: [(&[usize], usize); 3] = [(&[4], 1), (&[1, 3], 2), (&[1, 1, 1, 1], 3)];
/// Lists each fixture with its number of blocks and its width of values.
const TRANSFORMERS: [(&str, usize, i64); 2] =
    [("transformer", 3, 4), ("transformer-wide-values", 1, 6)];

struct Oracle(TensorFile);

impl Oracle {
    fn open(name: &str) -> Self {
        Self(TensorFile::open(&fixture(&format!("diffusion/{name}.safetensors"))).unwrap())
    }

    fn get(&self, name: &str) -> Tensor {
        self.0.read(name).unwrap()
    }

    fn time(&self, index: usize) -> f64 {
        self.get("times").double_value(&[index as i64])
    }

    /// Builds a pipeline with the oracle's weights, which must be exactly the model's.
    fn pipeline(&self, model: Model, devices: usize) -> Pipeline {
        let stored = self.0.shapes();
        let names: Vec<_> = stored.keys().filter_map(|name| name.strip_prefix("weight/")).collect();
        assert_eq!(Vec::from_iter(model.parameter_shapes().map(|(name, _)| name)), names);
        let split =
            Split::new(Placement::balanced(&model, devices).unwrap(), vec![Device::Cpu; devices]);
        let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
        for name in names {
            pipeline.set_weight(name, &self.get(&format!("weight/{name}"))).unwrap();
        }
        pipeline
    }

    fn check_loss_and_gradients(&self, pipeline: &mut Pipeline, batches: Vec<Batch>) {
        let outputs = pipeline.forward(PREDICT, &batches).unwrap();
        let pairs = batches.iter().zip(&outputs);
        let terms = pairs.map(|(batch, outputs)| loss_terms(batch, outputs).unwrap());
        let (sum, values) = terms.fold((0.0, 0.0), |all, one| (all.0 + one.0, all.1 + one.1));
        assert_close(&Tensor::from(sum / values), &self.get("loss"), "the held-out loss");

        let mut loss = f64::NAN;
        let update = [Ok::<_, Error>(batches)];
        pipeline.train(TRAIN, &Optimizer::adamw(0.0), update, |report| loss = report.loss).unwrap();
        assert_close(&Tensor::from(loss), &self.get("loss"), "the loss");
        for (name, gradient) in pipeline.gradients().unwrap() {
            assert_close(&gradient, &self.get(&format!("gradient/{name}")), &name);
        }
    }

    fn sequence(&self, index: usize) -> (Vec<u32>, Noised) {
        let [tokens, clean, noise] =
            ["tokens", "clean", "noise"].map(|name| self.get(&format!("{index}/{name}")));
        let tokens = Vec::<i64>::try_from(tokens).unwrap().into_iter().map(|token| token as u32);
        (tokens.collect(), Noised { clean, noise, time: self.time(index) })
    }
}

fn cut<T>(mut examples: &[T], sizes: &[usize], batch: impl Fn(&[T]) -> Batch) -> Vec<Batch> {
    sizes.iter().map(|&size| batch(examples.split_off(..size).unwrap())).collect()
}

fn output(pipeline: &mut Pipeline, graph: &str, batch: Batch, name: &str) -> Tensor {
    pipeline.forward(graph, &[batch]).unwrap()[0].field(name).unwrap().shallow_clone()
}

const AUTO_ENCODERS: [(&str, Norm); 2] =
    [("auto-encoder", Norm::Row), ("auto-encoder-channel-norm", Norm::Channels)];

fn transformer_sizes(layers: usize, value_width: i64) -> transformer::Config {
    let mut sizes = transformer::Config::default();
    (sizes.width, sizes.latent_width, sizes.vocabulary, sizes.hidden) = (16, 3, 11, 24);
    (sizes.heads, sizes.key_width, sizes.value_width, sizes.layers) = (2, 4, value_width, layers);
    sizes
}

#[test]
fn the_auto_encoder_gives_the_oracles_latents_loss_gradients_and_samples() {
    AUTO_ENCODERS.into_iter().for_each(check_auto_encoder);
}

fn check_auto_encoder((name, norm): (&str, Norm)) {
    let (oracle, mut sizes) = (Oracle::open(name), auto_encoder::Config::default());
    sizes.norm = norm;
    (sizes.resolution, sizes.patch, sizes.latent_channels) = ([12, 6], [3, 2], 3);
    [sizes.encoder, sizes.decoder] = [4, 6].map(|width| Half { width, layers: 2 });
    let noised = |index: usize| {
        let [clean, noise] = ["clean", "noise"].map(|name| oracle.get(name).get(index as i64));
        Noised { clean, noise, time: oracle.time(index) }
    };
    let examples = Vec::from_iter((0..4).map(noised));
    let examples = Vec::from_iter(examples.iter().map(|example| (&example.clean, example)));
    for (rows, devices) in CUTS {
        let mut pipeline = oracle.pipeline(auto_encoder::model(&sizes).unwrap(), devices);
        let latents =
            output(&mut pipeline, ENCODE, auto_encoder::image_batch(oracle.get("clean")), LATENT);
        assert_close(&latents, &oracle.get("latent"), "latents");
        let prediction =
            output(&mut pipeline, PREDICT, auto_encoder::batch(&examples).unwrap(), PREDICTION);
        assert_close(&prediction, &oracle.get("prediction"), "predictions");
        let samples =
            auto_encoder::decode(&mut pipeline, &latents, &oracle.get("noise"), 4).unwrap();
        assert_close(&samples, &oracle.get("sample"), "samples");
        let batches = cut(&examples, rows, |part| auto_encoder::batch(part).unwrap());
        oracle.check_loss_and_gradients(&mut pipeline, batches);
    }
}

/// The oracle pads nothing, and each cut pads differently.
#[test]
fn the_transformer_gives_the_oracles_predictions_loss_and_gradients_with_any_padding() {
    for (name, layers, value_width) in TRANSFORMERS {
        let (oracle, sizes) = (Oracle::open(name), transformer_sizes(layers, value_width));
        let examples = Vec::from_iter((0..4).map(|index| oracle.sequence(index)));
        let examples =
            Vec::from_iter(examples.iter().map(|(prompt, noised)| (&prompt[..], noised)));
        for (rows, devices) in CUTS {
            let mut pipeline = oracle.pipeline(transformer::model(&sizes).unwrap(), devices);
            let all =
                output(&mut pipeline, PREDICT, transformer::batch(&examples).unwrap(), PREDICTION);
            for index in 0..4 {
                let expected = oracle.get(&format!("{index}/prediction"));
                assert_close(&all.get(index).narrow(0, 0, expected.size()[0]), &expected, name);
            }
            let batches = cut(&examples, rows, |part| transformer::batch(part).unwrap());
            oracle.check_loss_and_gradients(&mut pipeline, batches);
        }
    }
}

#[test]
fn cached_sampling_equals_uncached_and_has_the_same_bits_on_any_devices() {
    for (name, layers, value_width) in TRANSFORMERS {
        let (oracle, sizes) = (Oracle::open(name), transformer_sizes(layers, value_width));
        let mut pipelines =
            [1, 3].map(|devices| oracle.pipeline(transformer::model(&sizes).unwrap(), devices));
        for index in 0..4 {
            let (prompt, Noised { noise, .. }) = oracle.sequence(index);
            let [cached, spread] = pipelines.each_mut().map(|pipeline| {
                let mut generator = Generator::new(pipeline, &sizes, &prompt).unwrap();
                let latents =
                    noise.unbind(0).into_iter().map(|noise| generator.next(&noise, 4).unwrap());
                Tensor::stack(&Vec::from_iter(latents), 0)
            });
            assert!(cached.equal(&spread));
            assert_close(&cached, &oracle.get(&format!("{index}/sample")), "against the oracle");

            // This denoises all rows so far through the training graph, and keeps the last.
            let uncached = noise.zeros_like();
            for count in 1..=noise.size()[0] {
                let rows = schedule::sample(&noise.narrow(0, 0, count), 4, |noisy, time| {
                    let known =
                        Noised { clean: uncached.narrow(0, 0, count), noise: noisy.copy(), time };
                    let batch =
                        transformer::batch(&[(&prompt, &known)])?.with(NOISY, noisy.unsqueeze(0));
                    Ok::<_, Error>(output(&mut pipelines[0], PREDICT, batch, PREDICTION).get(0))
                });
                uncached.get(count - 1).copy_(&rows.unwrap().get(count - 1));
            }
            assert_close(&cached, &uncached, "against whole sequences");
        }
    }
}

#[test]
fn a_clean_latent_changes_only_the_predictions_after_it_and_a_noisy_one_only_its_own() {
    let oracle = Oracle::open("transformer");
    let mut pipeline = oracle.pipeline(transformer::model(&transformer_sizes(3, 4)).unwrap(), 2);
    let (prompt, example) = oracle.sequence(3);
    let mut predict = |clean: Tensor, noisy: Tensor| {
        let example = Noised { clean, noise: example.noise.copy(), time: 0.5 };
        let batch =
            transformer::batch(&[(&prompt, &example)]).unwrap().with(NOISY, noisy.unsqueeze(0));
        output(&mut pipeline, PREDICT, batch, PREDICTION).get(0)
    };
    let (before, length) =
        (predict(example.clean.copy(), example.noise.copy()), example.clean.size()[0]);
    let changed = |after: Tensor| {
        Vec::from_iter((0..length).filter(|&row| !after.get(row).equal(&before.get(row))))
    };
    for row in 0..length {
        let other = |rows: &Tensor| rows.index_fill(0, &Tensor::from_slice(&[row]), 2.0);
        let after_clean = changed(predict(other(&example.clean), example.noise.copy()));
        assert_eq!(after_clean, Vec::from_iter(row + 1..length));
        assert_eq!(changed(predict(example.clean.copy(), other(&example.noise))), [row]);
    }
}

#[test]
fn the_default_sizes_have_the_published_parameters_without_the_unused_ones() {
    let count = |model: Model, start: &str| -> i64 {
        let shapes = model.parameter_shapes().filter(|(name, _)| name.starts_with(start));
        shapes.map(|(_, shape)| shape.iter().product::<i64>()).sum()
    };
    let halves =
        ["enc_", "dec_"].map(|half| count(auto_encoder::model(&Default::default()).unwrap(), half));
    assert_eq!(halves, [56_836_096, 88_985_600]);
    let (second_mlps, rotary_bases, last_self_attention) = (134_217_728, 16, 4 * 2048 * 1024);
    let kept = 403_226_640 - second_mlps - rotary_bases - last_self_attention;
    assert_eq!(count(transformer::model(&Default::default()).unwrap(), ""), kept);
}

#[test]
fn pickles_of_every_usual_form_give_the_same_example_and_no_cut_or_changed_one_panics() {
    let values = (0..24).map(|index| index as f32 / 8.0 - 1.0).collect();
    let expected = Latents { prompt: b"a ring".map(u32::from).into(), shape: vec![3, 8], values };
    let (scratch, files) =
        (Scratch::new(), baton_data::storage::files(&fixture("diffusion/pickles")).unwrap());
    assert_eq!(files.len(), 6);
    let read = |bytes: &[u8]| {
        scratch.write("a.pkl", bytes);
        Latents::read(&scratch.path("a.pkl"))
    };
    for file in files {
        let bytes = std::fs::read(&file).unwrap();
        assert_eq!(read(&bytes).as_ref(), Ok(&expected), "{file:?}");
        for place in 0..bytes.len() {
            assert!(read(&bytes[..place]).is_err());
            let mut changed = bytes.clone();
            changed[place] ^= 0x41;
            if let Ok(Latents { shape, values, .. }) = read(&changed) {
                assert_eq!(shape.iter().product::<usize>(), values.len());
            }
        }
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_fixtures_are_what_the_oracle_writes() {
    let scratch = Scratch::new();
    oracle("diffusion.py", &[&scratch.path("")]);
    for name in [AUTO_ENCODERS.map(|it| it.0), TRANSFORMERS.map(|it| it.0)].concat() {
        let fresh = Oracle(scratch.tensors(&format!("{name}.safetensors")));
        let stored = Oracle::open(name);
        assert_eq!(fresh.0.shapes(), stored.0.shapes());
        for key in stored.0.shapes().keys() {
            assert_within(1e-5, &fresh.get(key), &stored.get(key), key);
        }
    }
}
