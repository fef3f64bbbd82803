//! Every model trains, validates and saves, in one process and as ranks.

use std::collections::BTreeMap;

use serde_json::json;

use super::{GRAPHS, MODELS, Machine, NO_GRAPHS, Outcome};
use crate::image_text::{BERT, CLIP, SIGLIP};
use crate::memory::check_devices;

/// Returns the options that give each of that many GPUs some of a model's layers. A placement by measured
/// times might leave one without.
fn spread(model: &str, gpus: u64) -> String {
    let (most_stages, layers) = match model {
        "frozen" => (
            8,
            "txt_embeddings txt_transformer txt_transformer txt_proj \
             vid_patch_embed vid_blocks vid_blocks vid_blocks vid_proj",
        ),
        "bert" => (4, "embeddings layers layers layers heads"),
        "gnmt" => (4, "src_embed encoder encoder tgt_embed attention decoder projection"),
        "auto-encoder" => (2, "enc_in enc_block enc_out dec_in dec_block dec_block dec_out"),
        _ => (4, "embed block block block head"),
    };
    let (stages, layers) = (gpus.clamp(2, most_stages), Vec::from_iter(layers.split_whitespace()));
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for (index, group) in layers.iter().enumerate() {
        devices.entry(group).or_default().push(index * stages as usize / layers.len());
    }
    format!(
        "--set pipeline.pipelined_layers={} --set pipeline.num_devices={stages} --replicas {}",
        json!(devices),
        gpus.div_ceil(stages)
    )
}

/// Lists why a model's layers get no CUDA graph. GNMT loops over its steps on the host, and
/// generating keeps a state on the device.
fn reasons_for_no_graph(model: &str) -> &'static [&'static str] {
    match model {
        "gnmt" => &["it reads a field on the host", "it keeps tensors between calls"],
        "transformer" => &["it keeps tensors between calls"],
        _ => &[],
    }
}

/// Trains every model, and checks what holds however the GPUs are driven.
fn train_all(machine: &Machine, gpus: u64, graphs: bool, options: &str) -> Vec<Outcome> {
    let train = |(model, config): (&str, &str)| {
        let command = format!(
            "train {config} {} {} {options} --max-updates 3 --out {model}-{graphs}",
            spread(model, gpus),
            if graphs { GRAPHS } else { NO_GRAPHS }
        );
        println!("{command}");
        let outcome = machine.succeeds(&command);
        let Outcome { json, stderr, counts, .. } = &outcome;
        assert_eq!(json["updates"], 3);
        assert!(json["metrics"].is_object() && json["checkpoint"].is_string(), "{json}");
        check_devices(json);
        assert!(!stderr.contains("disagrees with the plain path"), "{stderr}");
        assert!((0..gpus).all(|gpu| counts.of(&format!("peak_reserved_bytes_{gpu}")) > 0));
        assert_eq!(json["replayed_passes"].as_u64().unwrap() > 0, graphs, "{stderr}");
        assert_eq!(counts.of("graph_launches") > 0, graphs);
        for line in stderr.lines().filter(|line| line.contains("runs without a CUDA graph")) {
            assert!(reasons_for_no_graph(model).iter().any(|why| line.ends_with(why)), "{line}");
        }
        outcome
    };
    MODELS.map(train).into()
}

fn in_one_process(gpus: u64) {
    let machine = Machine::new(gpus);
    for graphs in [false, true] {
        for Outcome { counts, .. } in train_all(&machine, gpus, graphs, "") {
            assert_eq!(counts.of("copies_between_gpus") > 0, gpus > 1);
            assert_eq!(counts.of("communicators"), 0);
        }
    }
}

fn as_ranks(gpus: u64, graphs: bool) {
    let machine = Machine::new(gpus).with_nccl();
    for Outcome { counts, .. } in train_all(&machine, gpus, graphs, &format!("--processes {gpus}"))
    {
        assert!(counts.of("nccl_sends") > 0);
        assert_eq!(counts.of("nccl_sends"), counts.of("nccl_receives"));
        assert_eq!(counts.of("nccl_elements_sent"), counts.of("nccl_elements_received"));
        assert_eq!(counts.of("copies_between_gpus"), 0);
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_model_trains_on_one_gpu() {
    in_one_process(1);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn siglip_clip_and_bert_train_within_their_budgets() {
    let machine = Machine::new(2);
    for (run, (towers, graphs)) in
        [(SIGLIP, GRAPHS), (CLIP, NO_GRAPHS), (CLIP, GRAPHS), (BERT, GRAPHS)].iter().enumerate()
    {
        let Outcome { json, stderr, .. } = machine.succeeds(&format!(
            "train TINY {towers} {graphs} --set arch.precision=bf16 --set loss.args.same_captions_match=true \
             --device-memory 512MiB --max-updates 3 --out {run}"
        ));
        check_devices(&json);
        assert!(!stderr.contains("runs without a CUDA graph"), "{stderr}");
        assert_eq!(json["replayed_passes"].as_u64().unwrap() > 0, *graphs == GRAPHS);
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON and the Hugging Face hub"]
fn full_size_siglip_recomputes_to_fit_its_budgets_and_has_flash_attention() {
    let Outcome { json, counts, stderr, .. } = Machine::new(2).succeeds(
        "bench configs/siglip.json --set data_loader.training.batch_size=16 --device-memory 7GiB --updates 1",
    );
    assert!(stderr.contains("run twice"), "{stderr}");
    check_devices(&json);
    println!("{}\n{} launches", json["devices"], counts.launches());
    assert!(counts.0.keys().any(|row| row.contains("flash_fwd")));
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_model_trains_on_two_gpus() {
    in_one_process(2);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_model_trains_on_eight_gpus() {
    in_one_process(8);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_model_trains_as_two_ranks_over_nccl() {
    as_ranks(2, false);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_model_trains_as_eight_ranks_over_nccl_with_graphs() {
    as_ranks(8, true);
}
