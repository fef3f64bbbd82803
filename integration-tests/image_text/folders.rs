//! Tests `export --folder`, and the commands on such a folder.

use std::fs;

use super::{SIGLIP, embed};
use crate::support::{CLIPS, Scratch, fixture, repository};

#[test]
fn a_folder_that_was_moved_gives_the_numbers_of_its_run_and_names_no_path() {
    for towers in [SIGLIP, ""] {
        let scratch = Scratch::new();
        scratch.link("clips", &CLIPS.join("test"));
        scratch.link("data", &CLIPS);
        let secret =
            format!("--set data_loader.training.data_dir={}", scratch.path("data").display());
        scratch.json(&format!("train TINY {towers} {secret} --max-updates 3 --out run"));
        let (scores, rows) =
            (scratch.json("eval run --checkpoint run")["metrics"].clone(), embed(&scratch, "run"));
        let search = |checkpoint: &str| {
            scratch
                .json(&format!("index clips --checkpoint {checkpoint} --out {checkpoint}.index"));
            scratch.json(&format!("search {checkpoint}.index a dog"))["results"].clone()
        };
        let (found, weights) = (search("run"), scratch.export("run"));
        scratch.write("model/README.md", "Mine");
        for _ in 0..2 {
            scratch.json("export run --folder model");
        }
        scratch.fails("export run --folder clips", 2, &["no earlier export"]);
        scratch.fails("export run --folder run", 2, &["no earlier export"]);
        scratch.fails("export exported.safetensors --folder other", 2, &["no run's folder"]);
        fs::rename(scratch.path("model"), scratch.path("moved")).unwrap();
        fs::remove_dir_all(scratch.path("run")).unwrap();

        let config = scratch.text("moved/baton_config.json");
        let own = scratch.path("").file_name().unwrap().to_string_lossy().into_owned();
        assert!(
            ["$", "golden", "train.csv", &own].iter().all(|it| !config.contains(it)),
            "{config}"
        );
        assert!(
            scratch.read("moved/model.safetensors").windows(13).any(|it| it == br#""format":"pt""#)
        );
        scratch.fails("plan moved", 2, &["init DATA --from moved"]);
        assert!(scratch.text("moved/README.md") == "Mine" && scratch.export("moved") == weights);
        assert_eq!(search("moved"), found);
        assert_eq!(scratch.json("index clips --out moved.index")["unchanged"], 72);
        assert_eq!(scratch.json("eval TINY --checkpoint moved")["metrics"], scores);
        scratch.fails("eval moved", 2, &["data_dir", "placeholder"]);
        let set =
            "--set data_loader.inference.data_dir=data --set data_loader.inference.subsample=0.25";
        assert_eq!(embed(&scratch, &format!("moved {set}")), rows);
        scratch.json("init data/test.csv --from moved --out more.json");
        scratch.json("train more.json --max-updates 0");
        assert!(scratch.export("exps/more") == weights);

        scratch.write("moved/baton_config.json", r#"{"format_version": 2}"#);
        scratch.fails("index clips --checkpoint moved --out other", 2, &["newer Baton"]);
    }
}

#[test]
fn the_other_models_leave_as_folders_too() {
    let scratch = Scratch::new();
    scratch.link("configs", &repository("configs"));
    scratch.link("diffusion.json", &fixture("diffusion/small.json"));
    for (name, config) in [
        ("bert", "configs/bert-tiny.json --set validation.max_samples=16"),
        ("gnmt", "configs/gnmt-tiny.json --set eval_params.data_layer_params.pairs=8"),
        ("coder", "diffusion.json --model diffusion_auto_encoder"),
    ] {
        scratch.json(&format!("train {config} --max-updates 1 --out {name}"));
        scratch.json(&format!("export {name} --folder {name}-model"));
        let scores = scratch.json(&format!("eval {name}"))["metrics"].clone();
        fs::remove_dir_all(scratch.path(name)).unwrap();
        assert_eq!(scratch.json(&format!("eval {name}-model"))["metrics"], scores, "{name}");
    }
}

#[test]
fn a_model_in_the_hubs_cache_is_taken_by_its_name() {
    let scratch = Scratch::new();
    scratch.link("clips", &CLIPS.join("test"));
    scratch.json(&format!("train TINY {SIGLIP} --max-updates 1 --out run"));
    scratch.write("hub/models--someone--mine/refs/main", "abc");
    scratch.json("export run --folder hub/models--someone--mine/snapshots/abc");
    let offline = |command: &str| {
        let mut program = std::process::Command::new(crate::support::BATON);
        program.env("HF_HUB_CACHE", scratch.path("hub")).env("HF_HUB_OFFLINE", "1");
        scratch.run_with(program, command)
    };
    let indexed = offline("index clips --checkpoint someone/mine --out index --json").json();
    assert!(indexed["items"] == 72 && indexed["checkpoint"] == "someone/mine", "{indexed}");
    offline("index clips --checkpoint someone/else --out other")
        .assert_says("there is no file or folder someone/else");
    offline("index clips --out other").assert_says("google/siglip-base-patch16-224");
}

#[test]
fn a_run_resumes_without_the_folder_that_it_started_from() {
    let scratch = Scratch::new();
    for name in ["config.json", "preprocessor_config.json", "tokenizer.json"] {
        scratch.write(&format!("clip/{name}"), fs::read(fixture("clip").join(name)).unwrap());
    }
    let train = "train TINY --set arch.args.image_text_model=clip --out run --resume";
    scratch.json(&format!("{train} --max-updates 1"));
    scratch.write("clip/config.json", r#"{"model_type": "blip", "vision_config": {}}"#);
    scratch.fails(
        &train.replace("run --resume", "new"),
        2,
        &["image_text_model", "\"siglip\", \"clip\""],
    );
    scratch.fails(
        "plan TINY --set arch.args.text_params.model=clip",
        2,
        &["`arch.args.image_text_model`"],
    );
    fs::remove_dir_all(scratch.path("clip")).unwrap();
    assert_eq!(scratch.json(&format!("{train} --max-updates 2"))["changes"], serde_json::json!([]));
}
