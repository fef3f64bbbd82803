//! Tests checkpoints that PyTorch wrote: whole, damaged, and of other models.

use std::collections::BTreeMap;
use std::fs;

use baton_runtime::TensorFile;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use crate::support::{Scratch, fixture, oracle};

const GRAPHCORE: &str = "golden/graphcore_style.pth";
const ORIGINAL: &str = "golden/original_style.pth.tar";

fn read_all(file: &TensorFile) -> baton_runtime::Result<BTreeMap<String, Tensor>> {
    file.shapes().into_keys().map(|name| Ok((name.clone(), file.read(&name)?))).collect()
}

fn tensors(path: &std::path::Path) -> BTreeMap<String, Tensor> {
    read_all(&TensorFile::open(path).unwrap()).unwrap()
}

/// Builds a file in the form before PyTorch 1.6 whose second pickle has these instructions.
fn old_form(instructions: &[u8]) -> Vec<u8> {
    let preamble = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    [preamble, instructions, b".]."].concat()
}

#[test]
fn both_trainers_files_export_and_load_as_the_golden_weights() {
    for (file, count) in [(GRAPHCORE, 102), (ORIGINAL, 101)] {
        let scratch = Scratch::new();
        scratch.link("no-ending", &fixture(file));
        scratch.export("no-ending");
        let exported = tensors(&scratch.path("exported.safetensors"));
        let golden = tensors(&fixture("golden/weights.safetensors"));
        assert_eq!(exported.len(), count);
        for (name, tensor) in &exported {
            assert_eq!(tensor.kind(), Kind::Float);
            // All but the temperature are exact in f16, so they give the golden embeddings.
            let kind = if name == "logit_scale" { Kind::Half } else { Kind::Float };
            assert!(tensor.equal(&golden[name].to_kind(kind).to_kind(Kind::Float)), "{name}");
        }
        let loss = |source: &str| {
            let load = format!("--set arch.args.load_checkpoint={source} --out run-{source}");
            scratch.json(&format!("train TINY --max-updates 1 {load}"))["loss"].as_f64().unwrap()
        };
        assert_eq!(loss("no-ending"), loss("exported.safetensors"));
    }
}

#[test]
fn a_file_that_cannot_be_used_gets_a_message_that_names_the_cause() {
    let whole = fs::read(fixture(ORIGINAL)).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let scratch = Scratch::new();
    let cases: [(&[u8], &str); 8] = [
        (&whole[..whole.len() / 2], "cut short"),
        (&flipped, "does not match its checksum"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&old_form(b"cos\nsystem\nX\x09\0\0\0touch ran\x85R"), "no state dict"),
        (&old_form(&[&b"N"[..], &vec![0x85; 1_000_000]].concat()), "no state dict"),
        (&old_form(&vec![b'N'; 5_000_001]), "limit of 5000000 instructions"),
    ];
    for (bytes, cause) in cases {
        scratch.write("model.pth", bytes);
        let error = TensorFile::open(&scratch.path("model.pth")).and_then(|file| read_all(&file));
        let message = error.unwrap_err().to_string();
        assert!(message.contains("model.pth") && message.contains(cause), "{message}");
    }
    let train = "train TINY --set arch.args.load_checkpoint=model.pth";
    scratch.write("model.pth", &whole);
    let parts = ["`txt_proj.1.weight` is [12, 24], and the model's is [8, 24]"];
    scratch.fails(&format!("{train} --set arch.args.projection_dim=8"), 2, &parts);
    let other = BTreeMap::from([("conv1.weight".to_owned(), Tensor::from_slice(&[1.0_f32]))]);
    TensorFile::write(&scratch.path("model.pth"), &other).unwrap();
    scratch.fails(train, 2, &["load_checkpoint", "no name in it", "`conv1.weight` [1]"]);
}

#[test]
fn seeded_damage_gives_tensors_or_an_error_and_never_a_panic() {
    let whole = fs::read(fixture(GRAPHCORE)).unwrap();
    let pickle_end = whole.windows(4).skip(4).position(|bytes| bytes == b"PK\x03\x04").unwrap();
    let directory = whole.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    let (scratch, mut random) = (Scratch::new(), ChaCha8Rng::seed_from_u64(0));
    let mut outcomes = [0, 0];
    for case in 0..1000 {
        let mut bytes = whole.clone();
        let region = if case % 4 == 0 { directory..whole.len() } else { 0..pickle_end };
        for _ in 0..random.random_range(1..4) {
            let (at, from) =
                (random.random_range(region.clone()), random.random_range(region.clone()));
            bytes[at] = [random.random(), whole[from], 0, 0xff][random.random_range(0..4)];
        }
        scratch.write("fuzzed", bytes);
        let read = TensorFile::open(&scratch.path("fuzzed")).and_then(|file| read_all(&file));
        outcomes[usize::from(read.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_way_that_pytorch_saves_gives_the_same_tensors() {
    let scratch = Scratch::new();
    oracle("torch_files.py", &[&scratch.path("")]);
    let expected = tensors(&scratch.path("expected.safetensors"));
    let by_protocol =
        (2..=5).flat_map(|number| ["zip", "old"].map(|form| format!("{form}-{number}")));
    for file in by_protocol.chain(["bare", "deepspeed", "cuda", "no-checksums"].map(str::to_owned))
    {
        let read = tensors(&scratch.path(&format!("{file}.pth")));
        assert!(read.keys().eq(expected.keys()), "{file}");
        for (name, tensor) in read {
            assert_eq!(tensor.kind(), expected[&name].kind(), "{file} {name}");
            assert!(tensor.equal(&expected[&name]), "{file} {name}");
        }
    }
    scratch.fails("export module.pt --out out", 2, &["no state dict"]);
    let old = scratch.read("old-2.pth");
    scratch.write("cut.pth", &old[..old.len() - 1]);
    scratch.fails("export cut.pth --out out", 2, &["cut short"]);
}
