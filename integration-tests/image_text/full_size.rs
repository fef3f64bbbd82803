//! Checks the real SigLIP, which is downloaded, and that attention over time learns motion.

use baton_data::shapes;
use baton_stages::frozen_in_time::{Config, Towers};
use baton_stages::nn::Activation;
use serde_json::json;

use super::ffmpeg;
use super::oracle::{check_embeddings, real_media, transformers};
use crate::support::{Scratch, column, repository, sample};

const MODEL: &str = "google/siglip-base-patch16-224";

#[test]
#[ignore = "needs BATON_SAMPLES, BATON_ORACLE_PYTHON and the Hugging Face hub"]
fn full_size_siglip_gives_the_embeddings_of_transformers() {
    let scratch = Scratch::new();
    real_media(&scratch);
    transformers(&scratch, &format!("embed {MODEL} @real.csv @expected.safetensors"));
    let mut config = Config::default();
    let Config { text, video, .. } = &mut config;
    (text.vocabulary, text.positions, text.layers, video.patch_size) = (32000, 64, 12, 16);
    [text.activation, video.activation] = [Activation::TanhGelu; 2];
    (config.towers, config.projection_dim) = (Towers::Siglip, 768);
    check_embeddings(&scratch, MODEL, &config, &scratch.tensors("expected.safetensors"));

    // `transformers` saves this model without a `tokenizer.json`.
    for name in
        "config.json model.safetensors preprocessor_config.json spiece.model tokenizer_config.json"
            .split(' ')
    {
        scratch.link(&format!("saved/{name}"), &baton_data::model_file(MODEL, name).unwrap());
    }
    check_embeddings(&scratch, "saved", &config, &scratch.tensors("expected.safetensors"));
}

#[test]
#[ignore = "needs BATON_SAMPLES and the Hugging Face hub"]
fn full_size_siglip_finds_each_scene_of_a_long_video_with_no_training() {
    const SECONDS: usize = 6;
    let scratch = Scratch::new();
    scratch.link("clips", &sample("clips"));
    let table = scratch.text("clips/clips.csv");
    let scenes = table.lines().skip(1).filter(|row| !row.starts_with("intel-asl"));
    let (paths, captions): (Vec<_>, Vec<_>) =
        scenes.map(|row| row.split_once(',').unwrap()).unzip();
    assert_eq!(paths.len(), 13);
    for (number, path) in paths.iter().enumerate() {
        let form = "-an -vf scale=480:270,setsar=1,fps=10 -pix_fmt yuv420p -preset ultrafast";
        ffmpeg(
            &scratch,
            &format!("-stream_loop -1 -i clips/{path} -t {SECONDS} {form} {number}.mp4"),
        );
    }
    scratch
        .write("list.txt", String::from_iter((0..13).map(|number| format!("file {number}.mp4\n"))));
    scratch.write("films/.keep", "");
    ffmpeg(&scratch, "-f concat -i list.txt -c copy films/long.mp4");
    // The segments do not keep to the scenes' edges.
    scratch.json("index films --segments 4 --out index");
    scratch.write("queries.txt", captions.join("\n"));
    let found = scratch.json("search index --queries queries.txt --top 1");
    let [starts, ends] = ["start", "end"]
        .map(|key| column(found["queries"].as_array().unwrap(), &format!("/results/0/{key}")));
    let is_own = |scene: &usize| {
        let overlap = ends[*scene].min(((scene + 1) * SECONDS) as f64)
            - starts[*scene].max((scene * SECONDS) as f64);
        overlap >= 2.0
    };
    let hits = (0..13).filter(is_own).count();
    println!("{hits} of 13 captions find their scene: {starts:?}");
    assert!(hits >= 10);
}

#[test]
#[ignore = "needs the Hugging Face hub"]
fn full_size_siglip_beats_its_start_after_a_short_run_on_shapes() {
    let scratch = Scratch::new();
    scratch.write("shapes/.keep", "");
    let places = [
        ("on the left", 20, 88),
        ("on the right", 156, 88),
        ("at the top", 88, 20),
        ("at the bottom", 88, 156),
    ];
    // The held-out squares have a size and an offset that training never sees.
    for (set, forms) in [("train", &[(-12, 40), (12, 56)][..]), ("test", &[(0, 48)])] {
        let mut table = "path,caption\n".to_owned();
        for colour in ["red", "green", "blue", "yellow"] {
            for (place, x, y) in places {
                for (offset, side) in forms {
                    let (x, y) = (x + offset, y - offset);
                    let file = format!("{colour}-{x}-{y}.png");
                    let picture =
                        format!("color=gray:224x224,drawbox={x}:{y}:{side}:{side}:{colour}:fill");
                    ffmpeg(&scratch, &format!("-f lavfi -i {picture} -frames:v 1 shapes/{file}"));
                    table += &format!("{file},a {colour} square {place}\n");
                }
            }
        }
        scratch.write(&format!("shapes/{set}.csv"), table);
    }
    let short = "--set trainer.epochs=5 --set pipeline.training.gradientAccumulation=2 \
        --set optimizer.args.lr=2e-5 --set trainer.early_stop=null --set trainer.save_period=5";
    scratch.json(&format!("init shapes {short}"));
    scratch.json("train baton.json");
    let lines = scratch.validations("exps/baton");
    for direction in ["t2v", "v2t"] {
        let r1 = column(&lines, &format!("/metrics/{direction}_metrics/R1"));
        println!("{direction} R1 is {r1:?}");
        assert!(r1[r1.len() - 1] > r1[0]);
    }
}

#[test]
#[ignore = "full size"]
fn full_size_an_image_model_learns_motion_only_through_time_attention() {
    let scratch = Scratch::new();
    shapes::write(&scratch.path("data"), &shapes::Options::new(32, 40)).unwrap();
    let tower = |layers| json!({"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers});
    let mut sizes =
        json!({"model_type": "siglip", "text_config": tower(2), "vision_config": tower(3)});
    let [text, vision] = ["text_config", "vision_config"];
    for (tower, key, size) in [
        (text, "vocab_size", 32),
        (text, "max_position_embeddings", 8),
        (text, "pad_token_id", 0),
        (vision, "image_size", 32),
    ] {
        sizes[tower][key] = size.into();
    }
    scratch.write("data/text/config.json", sizes.to_string());
    scratch.write("data/text/preprocessor_config.json", "{}");
    let demo = std::fs::read_to_string(repository("recipes/src/frozen_in_time/demo.json")).unwrap();
    scratch.write("demo.json", demo.replace("DATA", "data"));
    let r1 = |options: &str| {
        let train = format!(
            "train demo.json --set loss.type=null --set loss.args.temperature=null {options}"
        );
        scratch.json(&train)["metrics"]["t2v_metrics"]["R1"].as_f64().unwrap()
    };
    let on_images = r1(
        "--set arch.args.image_text_model=data/text --set arch.args.video_params.num_frames=1 --out images",
    );
    scratch.json("export images --folder start");
    let from_it = "--set arch.args.image_text_model=start --set arch.args.video_params.pretrained=true \
        --set arch.args.text_params.pretrained=true";
    let learned = r1(&format!("{from_it} --out learned"));
    let frozen = r1(&format!("{from_it} --set arch.args.freeze=[\"time_attention\"] --out frozen"));
    println!(
        "R1 is {on_images} on single frames, {learned} with time attention, and {frozen} with that frozen"
    );
    // Without the frames' order, left and right are one caption, and so are up and down.
    assert!(learned >= 90.0 && frozen <= 70.0);
}
