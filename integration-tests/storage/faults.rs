//! Tests what a user is told when a bucket cannot be used. No such fault changes a result.

use std::fs;

use serde_json::json;

use super::cloud::Cloud;
use super::{DATA, assert_same_run};
use crate::support::{CLIPS, Scratch, clip_table};
use crate::trainer::checkpoints;

#[test]
#[ignore = "needs moto"]
fn a_missing_bucket_and_bad_credentials_are_named() {
    for (provider, scheme, key) in
        [("s3", "s3", "s3.credentials_path"), ("gcp", "gs", "gcp.gcp_credentials_path")]
    {
        let (cloud, scratch) = (Cloud::start(provider), Scratch::new());
        cloud.ask(json!(["put", "notes/config.json", "{}"]));
        scratch.link("wrong", cloud.keys("wrong").as_ref());
        let data = "train TINY --set data_loader.training.data_dir";
        let cases: [(String, &[&str]); 9] = [
            (format!("train TINY --out {scheme}://absent/run"), &["has no bucket `absent`"]),
            (format!("{data}={scheme}://absent/clips"), &["data_dir", "has no bucket `absent`"]),
            (format!("export {scheme}://absent/run --out a"), &["has no bucket `absent`"]),
            (format!("{data}=BUCKET/absent"), &["BUCKET/absent does not exist"]),
            (format!("{data}=BUCKET/notes --set {key}=wrong"), &["refuses", "wrong (403 "]),
            (format!("eval BUCKET/run --set {key}=wrong"), &["refuses", "wrong (403 "]),
            (
                format!("eval BUCKET/run --set {provider}.credentials=anonymous"),
                &["without credentials"],
            ),
            (
                format!("eval BUCKET/run --set {key}=absent"),
                &["cannot read the credentials in absent"],
            ),
            (
                "train TINY --out BUCKET/notes".to_owned(),
                &["config.json that the run would overwrite"],
            ),
        ];
        for (command, parts) in cases {
            cloud.assert_failed(&cloud.run(cloud.command(&scratch, &command)), 2, parts);
        }
    }
}

/// Nothing here names a bucket, so there is no request.
#[test]
fn a_config_takes_no_secret_and_repeats_none() {
    let scratch = Scratch::new();
    let secrets = r#"--set s3.aws_secret_access_key=hidden --set s3.credentials={"key":"hidden"}
        --set s3.endpoint=http://user:hidden@127.0.0.1 --set gcp.gcp_credentials_path={"private_key":"hidden"}"#;
    let end = scratch.run(&format!("train TINY {secrets}"));
    assert_eq!(end.status, Some(2));
    end.assert_says("has 4 faults");
    assert!(!end.stderr.contains("hidden"), "{}", end.stderr);
    scratch.fails("train TINY --out gcs://lab/run", 2, &["begins with s3:// or gs://"]);
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 0);
}

/// Takes the server away at that request, and brings it back when the run has failed.
fn assert_outage_ends(
    cloud: &Cloud,
    scratch: &Scratch,
    train: &str,
    at: (&str, usize),
    outage: Outage,
) {
    let (begin, end, cause) = match outage {
        Outage::Refusal => {
            (json!(["stop"]), json!(["start"]), "is out of reach (Connection refused")
        }
        Outage::Gateway => {
            (json!(["answer_all_with", 404]), json!(["answer_all_with", 0]), "(status 404)")
        }
    };
    let command = cloud.command(scratch, &format!("{train} --set s3.retry_seconds=1"));
    let child = cloud.held_at(command, at.0, at.1);
    cloud.ask(begin);
    cloud.ask(json!(["release"]));
    cloud.assert_failed(&cloud.wait(child), 1, &[&cloud.endpoint, cause]);
    cloud.ask(end);
}

enum Outage {
    Refusal,
    /// A gateway answers 404, which is the nearest thing to a missing file.
    Gateway,
}

#[test]
#[ignore = "needs moto"]
fn a_server_that_goes_away_ends_the_run_and_changes_no_result() {
    let (cloud, local) = (Cloud::start("s3"), Scratch::new());
    let table = clip_table("train.csv");
    let absent: String = (0..9).map(|number| format!("train/{number}.mp4,a square\n")).collect();
    local.write("data/train.csv", format!("{table}{absent}"));
    local.link("data/train", &CLIPS.join("train"));
    cloud.upload(&CLIPS, "clips");
    cloud.ask(json!(["put", "clips/train.csv", format!("{table}{absent}")]));
    let train = "train TINY --threads 1 --resume --set trainer.epochs=3 --set trainer.keep_last=1
        --set trainer.monitor=off --set data_loader.training.video_params.loading=lax";
    let from_disk = format!("{train} --set data_loader.training.data_dir=data");
    let skipped = local.json(&format!("{from_disk} --out run"))["skipped_samples"].take();
    assert_ne!(skipped, 0);

    let (scratch, reading) = (Scratch::new(), format!("{train} {DATA} --out run"));
    for outage in [Outage::Refusal, Outage::Gateway] {
        assert_outage_ends(&cloud, &scratch, &reading, ("GET /lab/clips/train/", 35), outage);
        assert_eq!(checkpoints(&scratch, "run").len(), 1);
    }
    assert_eq!(cloud.json(&scratch, &reading)["skipped_samples"], skipped);
    assert_same_run(&scratch, &local);

    let saving = format!("{from_disk} --out BUCKET/run");
    assert_outage_ends(&cloud, &local, &saving, ("PUT .*/weights", 2), Outage::Refusal);
    let end = cloud.run(cloud.command(&local, &saving));
    end.assert_says("Resuming from s3://lab/run/checkpoints/update-00000004");
    assert_same_run(&cloud.download("run"), &local);
}
