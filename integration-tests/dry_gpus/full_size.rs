//! Runs Graphcore's config on real clips. It downloads DistilBERT and ViT, and writes gigabytes.

use super::{GRAPHS, Machine, Outcome};
use crate::memory::check_devices;
use crate::published::{TARGET, lay_out_datasets};
use crate::support::column;

#[test]
#[ignore = "full size"]
fn the_target_config_validates_saves_and_resumes_with_graphs_on_one_and_eight_gpus() {
    for gpus in [1, 8] {
        let machine = Machine::new(gpus);
        lay_out_datasets(&machine.scratch, 840);
        for updates in [1, 3] {
            let Outcome { json, stderr, .. } = machine.succeeds(&format!(
                "train {TARGET} {GRAPHS} --out run --resume --max-updates {updates} \
                 --set arch.args.load_checkpoint= --set data_loader.training.data_dir=WebVid \
                 --set data_loader.inference.data_dir=MSRVTT"
            ));
            println!("{stderr}{json}");
            check_devices(&json);
            assert!(json["metrics"].is_object() && json["replayed_passes"].as_u64() > Some(0));
        }
        let updates = machine.scratch.updates("run");
        assert_eq!(column(&updates, "/samples"), [210.0; 3]);
    }
}
