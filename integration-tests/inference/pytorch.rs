//! An export in PyTorch gives the embeddings that Baton does.

use super::*;

/// Trains for an update on the sample clips, and compares `baton embed` with what the PyTorch model
/// makes of the export and the same frames. `sizes` are that model's.
fn assert_pytorch_agrees(scratch: &Scratch, config: &str, options: LoaderOptions, sizes: &Value) {
    scratch.link("clips", &sample("clips"));
    let data = ["training", "inference"].map(|loader| {
        let key = format!("--set data_loader.{loader}");
        format!("{key}.data_dir=clips {key}.manifest=clips.csv {key}.subsample=1")
    });
    scratch.json(&format!("train {config} {} --max-updates 1 --out run", data.join(" ")));
    scratch.export("run");
    let got = embed(scratch, "run");

    let source = Source::Manifest { data_dir: sample("clips"), manifest: "clips.csv".into() };
    let longest = sizes["positions"].as_u64().unwrap_or(64) as usize;
    let tokenizer = Tokenizer::open(&scratch.path("run/text/tokenizer.json"), longest).unwrap();
    let mut inputs = std::collections::BTreeMap::new();
    for (item, (clip, captions)) in load(&source, Some(tokenizer), options).into_iter().enumerate()
    {
        let ids: Vec<_> = captions[0].iter().map(|&id| id as f32).collect();
        inputs.insert(format!("ids/{item}"), Tensor::from_slice(&ids));
        inputs.insert(format!("clip/{item}"), clip);
    }
    TensorFile::write(&scratch.path("inputs.safetensors"), &inputs).unwrap();
    let python = std::env::var_os("BATON_ORACLE_PYTHON").expect("BATON_ORACLE_PYTHON is not set");
    let status = Command::new(python)
        .arg(repository("integration-tests/oracle/embeddings.py"))
        .arg(sizes.to_string())
        .args(["exported.safetensors", "inputs.safetensors", "peer.safetensors"])
        .env("PYTHONPATH", repository("benchmarks"))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .current_dir(scratch.path(""))
        .status();
    assert!(status.unwrap().success());
    let peer = scratch.tensors("peer.safetensors");
    for (name, got) in ["text", "video"].into_iter().zip(got) {
        let expected = peer.read(name).unwrap();
        let (right, shifted) =
            (least_cosine(&got, &expected), least_cosine(&got.roll(1, 0), &expected));
        println!("{name}: the least cosine of {} is 1 - {:.1e}", got.size()[0], 1.0 - right);
        assert!(right > 0.9999 && shifted < 0.99, "{name}: {right}, and {shifted} with other rows");
    }
}

#[test]
#[ignore = "needs BATON_SAMPLES and BATON_ORACLE_PYTHON"]
fn pytorch_gives_the_same_embeddings_from_an_export() {
    let scratch = Scratch::new();
    scratch.link("golden", &fixture("golden"));
    let sizes = json!({
        "width": 24, "heads": 3, "text_layers": 2, "video_blocks": 3, "image": 24, "patch": 8,
        "vocab": 64, "positions": 16, "projection": 12,
    });
    let config = "TINY --set arch.args.load_checkpoint=golden/weights.safetensors";
    assert_pytorch_agrees(&scratch, config, tiny_options(4), &sizes);
}

mod full_size {
    use super::*;

    #[test]
    #[ignore = "needs BATON_SAMPLES, BATON_ORACLE_PYTHON and the pretrained towers"]
    fn pytorch_gives_the_same_embeddings_and_an_export_needs_no_config() {
        let scratch = Scratch::new();
        scratch.link("finetune.json", &repository("configs/finetune.json"));
        let config = "finetune.json --set arch.precision=32.32 --set trainer.init_val=false \
            --set arch.args.video_params.time_init=random --set pipeline=null \
            --set data_loader.inference.tsfm_params=null \
            --set data_loader.inference.video_params.num_frames=4";
        let options =
            LoaderOptions::new(Split::Inference, 4, Transform::new(Split::Inference, 224));
        assert_pytorch_agrees(&scratch, config, options, &json!({}));

        let first = &scratch.lines("rows.safetensors.items.jsonl", "path")[0];
        let (path, caption) = (first["path"].as_str().unwrap(), first["caption"].as_str().unwrap());
        scratch.link("one/clip.mp4", &scratch.path(path));
        let indexed = scratch.run("index one --checkpoint exported.safetensors --out index");
        indexed.assert_says("warning: a weights file does not");
        let score =
            scratch.json(&format!("search index {caption}"))["results"][0]["score"].as_f64();
        let rows = scratch.tensors("rows.safetensors");
        let [text, video] = ["text", "video"].map(|name| rows.read(name).unwrap().get(0));
        assert!((score.unwrap() - text.dot(&video).double_value(&[])).abs() < 1e-5);
    }

    #[test]
    #[ignore = "takes minutes"]
    fn memory_grows_with_the_embeddings_alone() {
        let scratch = Scratch::new();
        // The synthetic training set has 500,000 items.
        let memory = |command: &str, items: u64| {
            let key = "--set data_loader.inference";
            let (summary, bytes) = scratch.json_and_memory(&format!(
                "{command} {key}.dataset_name=synthetic {key}.split=training {key}.subsample={} \
                 {key}.video_params.num_frames=1 {key}.batch_size=64",
                items as f64 / 500_000.0
            ));
            assert_eq!(summary["items"], items);
            println!("{command}, {items} items: {} MiB", bytes >> 20);
            bytes
        };
        assert!(memory("eval TINY", 100_000) < 2 << 30);
        let command = "embed TINY --set arch.args.projection_dim=256 --out rows.safetensors";
        let growth = memory(command, 100_000) - memory(command, 10_000);
        let output = 90_000 * 2 * 256 * 4;
        assert!(growth < output * 23 / 20, "{growth} bytes more for {output} of output");
    }
}
