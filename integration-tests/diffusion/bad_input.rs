//! Each mistake ends in status 2 and a message that names it.

use baton_recipes::diffusion::data::Latents;

use super::{AUTO_ENCODER, TRANSFORMER, scratch, set};

#[test]
fn a_bad_config_or_command_is_named() {
    let scratch = scratch();
    let parts = ["--model diffusion_auto_encoder or --model transformer_ardm"];
    scratch.fails("train small.json", 2, &parts);
    scratch.fails("train small.json --set model=vae", 2, &["no model `vae`"]);
    scratch.fails("sample small.json --out a.safetensors", 2, &["has no checkpoint"]);
    scratch.fails("sample small.json --out a.mp4", 2, &["--decoder"]);
    scratch.fails("sample small.json --out a.gif", 2, &[".safetensors or .mp4"]);
    let embed = format!("embed small.json --model {TRANSFORMER} --out a");
    scratch.fails(&embed, 2, &["chooses the transformer"]);
    let cases: [(_, _, _, &[_]); 6] = [
        (
            "train",
            AUTO_ENCODER,
            "resolution=[18,8] model.encoder.k=1 train.lr=null",
            &["3 faults", "[18, 8]", "keep one", "lr` is missing"],
        ),
        (
            "train",
            TRANSFORMER,
            "model.qk_dim=5 dist_manager.mesh_shape=[8,1] model.nhead=2",
            &["even", "[dp, mp, fsdp]", "`n_head`"],
        ),
        (
            "train",
            TRANSFORMER,
            "data_loader.generated_examples=null",
            &["data_root_directory` is missing"],
        ),
        (
            "train",
            TRANSFORMER,
            "data_loader.data_root_directory=absent",
            &["absent does not exist"],
        ),
        ("train", TRANSFORMER, "data_loader.held_out_examples=24", &["leaves none of the 24"]),
        ("eval", AUTO_ENCODER, "data_loader.held_out_examples=null", &["held_out_directory"]),
    ];
    for (command, model, changes, parts) in cases {
        let command = format!("{command} small.json --model {model}{}", set(model, changes));
        scratch.fails(&command, 2, parts);
    }
}

#[test]
fn a_bad_data_file_is_named_and_nothing_in_a_pickle_runs() {
    let scratch = scratch();
    let fails = |command: &str, model: &str, folder: &str, parts: &[&str]| {
        let data =
            format!("data_loader.data_root_directory={folder} data_loader.held_out_examples=null");
        let command = format!("{command} small.json --model {model}{}", set(model, &data));
        scratch.fails(&command, 2, parts);
    };
    for (folder, token, shape, cause) in [
        ("narrow", 1, vec![4, 4], "4 values each, and `io_dim` is 8"),
        ("frames", 1, vec![4, 1, 2, 2], "no multiple of `io_dim` (8)"),
        ("token", 256, vec![2, 8], "token 256"),
    ] {
        let file = scratch.path(&format!("{folder}/a.safetensors"));
        Latents { prompt: vec![token], shape, values: vec![0.0; 16] }.write(&file).unwrap();
        fails("check", TRANSFORMER, folder, &["a.safetensors", cause]);
    }
    fails("train", TRANSFORMER, "token", &["a.safetensors", "token 256"]);
    scratch.write("call/a.pkl", b"\x80\x03cos\nmkdir\nX\x03\x00\x00\x00ran\x85R.");
    fails("check", TRANSFORMER, "call", &["a.pkl", "must hold a pair"]);
    assert!(!scratch.path("ran").exists());
    fails("check", AUTO_ENCODER, "call", &["none of its 1 files", "png"]);
    scratch.write("text/a.png", "not a picture");
    fails("check", AUTO_ENCODER, "text", &["a.png", "not a video or image"]);
}
