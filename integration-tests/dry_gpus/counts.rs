//! Counts what an update asks of a GPU. The `counts` files have the exact figures of the tiny configs.

use std::fs;
use std::path::Path;

use super::{GRAPHS, MODELS, Machine, NO_GRAPHS, by_torch};
use crate::memory::check_devices;
use crate::support::{CLIPS, clip_table, repository};

const COLUMNS: [&str; 5] =
    ["copies_to_gpu", "bytes_to_gpu", "copies_to_host", "bytes_to_host", "host_waits"];

const PUBLISHED_BATCH: &str = "--set arch.precision=bf16 --set data_loader.training.batch_size=14 \
    --set pipeline.training.gradientAccumulation=15";

fn line(name: &str, cells: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    format!("{name:<24}{}\n", String::from_iter(cells.into_iter().map(|it| format!("{it:>16}"))))
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn an_update_of_each_tiny_config_takes_what_the_table_says() {
    let machine = Machine::new(1);
    let mut table = line("", ["launches"].into_iter().chain(COLUMNS));
    let half = ("frozen in bf16", "TINY --set arch.precision=bf16");
    for (model, config) in [half].into_iter().chain(MODELS) {
        for (kind, graphs) in [("", NO_GRAPHS), (", graphs", GRAPHS)] {
            let counts = machine.per_update_of_bench(&format!("{config} {graphs}"));
            let cells = [counts.launches()].into_iter().chain(COLUMNS.map(|row| counts.of(row)));
            table += &line(&format!("{model}{kind}"), cells);
        }
    }
    let known =
        repository("integration-tests/dry_gpus").join(by_torch("counts.txt", "counts-newest.txt"));
    let counted = Path::new(env!("CARGO_TARGET_TMPDIR")).join("counts.txt");
    fs::write(&counted, &table).unwrap();
    assert!(
        table == fs::read_to_string(&known).unwrap(),
        "The counts are now:\n{table}If that is meant: cp {counted:?} {known:?}"
    );
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_published_batch_takes_few_launches_and_fewer_with_graphs() {
    let machine = Machine::new(1);
    // For the same operations, libtorch 2.16 makes about 1,000 more memsets.
    for (graphs, most) in [(NO_GRAPHS, by_torch(16_000, 16_500)), (GRAPHS, 4_000)] {
        let arguments =
            format!("configs/bench-base.json {PUBLISHED_BATCH} --tokens 8..32 {graphs}");
        let launches = machine.per_update_of_bench(&arguments).launches();
        println!("{graphs}: {launches} launches");
        assert!(launches <= most, "{graphs}: {launches} launches");
    }
}

/// The model's width does not change what is sent, so this is the tiny one on full-sized frames.
#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_published_batch_is_sent_from_video_files_as_bytes() {
    let machine = Machine::new(1);
    let table = clip_table("train.csv");
    let (header, rows) = table.split_once('\n').unwrap();
    let mut table = format!("{header}\n");
    // Three updates take nine times the clips, each time under other paths.
    for copy in 0..9 {
        machine.scratch.link(&format!("clips/{copy}"), &CLIPS);
        table.extend(rows.lines().map(|row| format!("{copy}/{row}\n")));
    }
    machine.scratch.write("clips/train.csv", table);
    let counts = machine.per_update(|updates| {
        _ = fs::remove_dir_all(machine.scratch.path("run"));
        format!(
            "train TINY {PUBLISHED_BATCH} --max-updates {updates} --out run \
             --set arch.args.video_params.img_size=224 --set arch.args.video_params.patch_size=32 \
             --set data_loader.training.data_dir=clips --set data_loader.inference=null \
             --set trainer.max_samples_per_epoch=null --set trainer.monitor=off"
        )
    });
    let (sent, pixels) = (counts.of("bytes_to_gpu"), 210 * 2 * 3 * 224 * 224);
    println!("{sent} bytes");
    assert!((pixels..=70_000_000).contains(&sent), "{sent} bytes");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn time_attention_over_patches_of_16_takes_little_memory() {
    let outcome = Machine::new(1).succeeds(&format!(
        "bench configs/bench-base.json {PUBLISHED_BATCH} --updates 1 \
         --set pipeline.training.gradientAccumulation=2 --set pipeline.recompute=always \
         --set arch.args.video_params.patch_size=16"
    ));
    check_devices(&outcome.json);
    let mebibytes = outcome.json["devices"][1]["peak_bytes"].as_u64().unwrap().div_ceil(1 << 20);
    println!("{mebibytes} MiB");
    assert!(mebibytes <= 800, "{mebibytes} MiB");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn training_and_validation_keep_their_graphs_from_epoch_to_epoch() {
    let machine = Machine::new(1);
    let [few, more] = [4, 8].map(|epochs| {
        let train = format!("train TINY {GRAPHS} --set trainer.epochs={epochs} --out {epochs}");
        machine.succeeds(&train).counts.of("captures")
    });
    assert!(few > 0 && more == few, "{few} captures, and then {more}");
}
