//! Tests the diffusion models, with all that they read and write in a bucket that `fs_type` names.

use serde_json::json;

use super::cloud::Cloud;
use crate::support::{Scratch, fixture, read_json};

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn both_models_are_joined_through_a_bucket_that_only_the_config_can_reach() {
    let (cloud, scratch) = (Cloud::start("s3"), Scratch::new());
    let mut config = read_json(&fixture("diffusion/small.json"));
    config["s3"] = json!({"bucket": "lab", "endpoint": cloud.endpoint, "credentials_path": cloud.keys("right")});
    config["diffusion_auto_encoder"]["checkpoints"] = json!({"fs_type": "s3"});
    let loader = &mut config["transformer_ardm"]["data_loader"];
    (loader["fs_type"], loader["data_root_directory"]) = ("s3".into(), "$LATENTS".into());
    scratch.write("small.json", config.to_string());
    let command = |arguments: &str| {
        let mut command = cloud.command(&scratch, arguments);
        command.env("AWS_SHARED_CREDENTIALS_FILE", cloud.keys("wrong"));
        command.envs(arguments.starts_with("train").then_some(("LATENTS", "latents")));
        command
    };
    let run = |arguments: &str| cloud.run(command(arguments)).succeeded(arguments);
    let coder = "s3://lab/exps/diffusion_auto_encoder";
    assert!(run("train small.json --model diffusion_auto_encoder").stdout.contains(coder));

    let embed = "embed small.json --out BUCKET/latents";
    let train = "train small.json --model transformer_ardm --out writer";
    let mut cut_short = cloud.held_at(command(embed), "PUT .*safetensors", 4);
    cut_short.kill().and_then(|()| cut_short.wait()).unwrap();
    cloud.ask(json!(["release"]));
    cloud.assert_failed(&cloud.run(command(train)), 2, &["has not finished"]);
    let finished = run(embed);
    finished.assert_says("Going on from");
    assert!(finished.stdout.contains("24 latent files"));

    run(train);
    run(&format!("sample writer --decoder {coder} --frames 1 --out BUCKET/samples/one.mp4"));
    assert!(cloud.download("samples").path("run/one.mp4").is_file());
    assert_eq!(cloud.json(&scratch, &format!("report {coder}"))["updates"], json!([8]));
}
