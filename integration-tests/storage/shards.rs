//! Shards and segments in a bucket give what they give in a folder, and are not fetched whole.

use std::process::Command;

use serde_json::json;

use super::cloud::Cloud;
use crate::support::Scratch;

#[test]
#[ignore = "needs moto"]
fn shards_are_prepared_into_a_bucket_and_trained_on_from_there() {
    let (cloud, scratch) = (Cloud::start("s3"), Scratch::new());
    for (place, run) in [("ready", "near"), ("BUCKET/ready", "far")] {
        cloud.json(&scratch, &format!("prepare TINY --out {place}"));
        cloud.json(&scratch, &format!("train {place}/config.json --max-updates 3 --out {run}"));
    }
    assert!(scratch.export("far") == scratch.export("near"));
    let written = cloud.json(&scratch, "init BUCKET/ready --from near");
    assert_eq!([&written["training_items"], &written["held_out_items"]], [72, 18]);
    assert_eq!(cloud.json(&scratch, "check baton.json")["ok"], true);
}

#[test]
#[ignore = "needs moto"]
fn a_segment_takes_a_few_requests_of_a_large_file() {
    let (cloud, scratch) = (Cloud::start("s3"), Scratch::new());
    scratch.write("data/t.csv", "path,caption,start,end\nlong.mkv,a,50,51\n");
    let noise = "-v error -f lavfi -i color=s=256x256:d=60:r=5,noise=alls=99:allf=t -c:v huffyuv data/long.mkv";
    scratch.run_with(Command::new("ffmpeg"), noise).succeeded(noise);
    assert!(scratch.path("data/long.mkv").metadata().unwrap().len() > 20 << 20);
    cloud.upload(&scratch.path("data"), "data");
    scratch.json("train TINY --max-updates 0 --out run");
    let [near, far] = ["data", "BUCKET/data"].map(|folder| {
        let keys = [&format!("data_dir={folder}"), "manifest=t.csv", "segments=true"];
        let keys = keys.map(|key| format!("--set data_loader.inference.{key}")).join(" ");
        cloud.json(&scratch, &format!("embed TINY --checkpoint run {keys} --out rows.safetensors"));
        scratch.read("rows.safetensors")
    });
    assert!(near == far);
    let requests = cloud.ask(json!(["count", "GET /lab/data/long.mkv"])).as_u64().unwrap();
    assert!((2..20).contains(&requests), "{requests}");
}
