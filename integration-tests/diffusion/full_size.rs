//! Trains the tiny config to its end, and runs updates at the published sizes.

use baton_data::frames::{Size, write_png};
use baton_recipes::diffusion::data::{Latents, starting_noise};
use serde_json::Value;

use super::{AUTO_ENCODER, TRANSFORMER, scratch, set};
use crate::support::sample;

fn assert_it_learned(summary: &Value) {
    let figures = &summary["metrics"]["held_out"];
    println!("{}: {figures}", summary["run_dir"]);
    let [loss, shuffled, baseline] =
        ["loss", "shuffled_loss", "baseline_loss"].map(|name| figures[name].as_f64().unwrap());
    assert!(loss < 0.5 * baseline, "{figures}");
    assert!(shuffled > 1.2 * loss, "{figures}");
}

#[test]
#[ignore = "trains for minutes"]
fn the_tiny_transformer_learns_generated_latents() {
    assert_it_learned(&scratch().json(&format!("train tiny.json --model {TRANSFORMER}")));
}

#[test]
#[ignore = "trains for minutes"]
fn the_tiny_auto_encoder_learns_and_the_transformer_learns_its_latents() {
    let scratch = scratch();
    assert_it_learned(&scratch.json(&format!("train tiny.json --model {AUTO_ENCODER}")));
    scratch.json("embed tiny.json --out latents");
    let data = set(TRANSFORMER, "data_loader.data_root_directory=latents");
    assert_it_learned(&scratch.json(&format!("train tiny.json --model {TRANSFORMER}{data}")));
}

#[test]
#[ignore = "needs BATON_SAMPLES and 8 GiB of memory"]
fn each_model_of_the_published_config_completes_an_update() {
    let (scratch, size) = (scratch(), Size { width: 512, height: 256 });
    scratch.link("target.json", &sample("configs/target/config_tpu_v3-32.json"));
    for number in 0..2 {
        let noise = starting_noise(0, number, size.values());
        let frame = Vec::from_iter(noise.iter().map(|value| 0.2 * value));
        write_png(&scratch.path(&format!("data/{number}.png")), &frame, size).unwrap();
        let values = starting_noise(1, number, 1024);
        let latents = Latents { prompt: Vec::from_iter(0..8), shape: vec![128, 8], values };
        latents.write(&scratch.path(&format!("data/{number}.safetensors"))).unwrap();
    }
    for (model, parameters) in [(AUTO_ENCODER, "145,821,696"), (TRANSFORMER, "260,620,288")] {
        let data = set(
            model,
            "data_loader.fs_type=local data_loader.data_root_directory=data data_loader.batch_size=2",
        );
        let run = scratch.run(&format!(
            "train target.json --model {model} --max-updates 1 --out run --json{data}"
        ));
        println!("{}{}", run.stderr, run.stdout);
        assert!(run.status == Some(0) && run.stderr.contains(parameters));
        let update = &scratch.updates("run")[0];
        assert!(update["skipped"] == false && update["grad_norm"].as_f64() > Some(0.0), "{update}");
        std::fs::remove_dir_all(scratch.path("run")).unwrap();
    }
}
