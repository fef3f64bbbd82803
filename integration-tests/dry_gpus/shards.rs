//! Trains a model whose checkpoint no GPU and no rank could hold. It writes about 22 GB.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::{Machine, Outcome};
use crate::memory::check_devices;
use crate::shards::bert_of;

#[test]
#[ignore = "full size"]
fn full_size_600_million_parameters_train_save_and_resume_as_eight_ranks_on_gpus_of_3_gib() {
    let mut machine = Machine::new(8).with_nccl().with("DRY_GPU_MIB", 3 << 10);
    // `time` gives the peak of whichever rank has the highest, since the first waits for the others.
    let (timed, binary) = (machine.scratch.path("timed"), machine.binary.display());
    let script =
        format!("#!/bin/sh\nexec /usr/bin/time --format=%M --output=kibibytes '{binary}' \"$@\"\n");
    fs::write(&timed, script).unwrap();
    fs::set_permissions(&timed, fs::Permissions::from_mode(0o755)).unwrap();
    machine.binary = timed;
    for (updates, start) in [(2, "parameters on 8 logical devices"), (4, "Resuming from")] {
        let Outcome { json, stderr, .. } = machine.succeeds(&format!(
            "train configs/bert-tiny.json {} --processes 8 --out run --resume --max-updates {updates} \
             --set trainer.save_every_updates=1 --set trainer.keep_last=1",
            bert_of(1024, 48)
        ));
        let peak = machine.scratch.text("kibibytes").trim().parse::<u64>().unwrap() >> 10;
        println!("{stderr}The largest rank took {peak} MiB");
        assert!(json["updates"] == updates && stderr.contains(start) && stderr.contains("606,"));
        check_devices(&json);
        assert!(peak < 2 << 10, "{peak} MiB");
    }
}
