//! Encodes TensorBoard's event files, which are `Event` protocol buffers in the framing of TFRecord.
//!
//! Each start of a run writes a file of its own. That begins with the next update's number, from
//! which on TensorBoard drops what earlier files say.

use std::time::{Duration, SystemTime};

use prost::Message;
use serde_json::Value;

/// All keys of an update's line but these become curves, as `train/KEY`.
const NO_CURVES: [&str; 5] = ["update", "epoch", "samples", "skipped", "phase"];
const SESSION_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// It is optional so that a zero is written.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// Names a file by the time, since TensorBoard takes the files in the order of their names.
pub fn new_file_name() -> String {
    let now = now();
    format!("events.out.tfevents.{:010}.{:09}.baton", now.as_secs(), now.subsec_nanos())
}

pub fn opening(updates_done: u64) -> Vec<u8> {
    let version = Event { file_version: Some("brain.Event:2".to_owned()), ..at(0) };
    let start =
        Event { session_log: Some(SessionLog { status: SESSION_START }), ..at(updates_done + 1) };
    [framed(&version), framed(&start)].concat()
}

/// Encodes a line of `metrics.jsonl` as an event.
pub fn of_line(line: &Value) -> Vec<u8> {
    let scalar = |tag: String, figure: &Value| Scalar {
        tag,
        simple_value: Some(figure.as_f64().unwrap_or(f64::NAN) as f32),
    };
    let of_update = line.as_object().filter(|_| line.get("loss").is_some()).into_iter().flatten();
    let curves = of_update.filter(|(key, _)| !NO_CURVES.contains(&key.as_str()));
    let mut value = Vec::from_iter(curves.map(|(key, it)| scalar(format!("train/{key}"), it)));
    for (group, figures) in line["metrics"].as_object().into_iter().flatten() {
        let figures = figures.as_object().into_iter().flatten();
        value.extend(figures.map(|(name, figure)| scalar(format!("{group}/{name}"), figure)));
    }
    framed(&Event { summary: Some(Summary { value }), ..at(line["update"].as_u64().unwrap_or(0)) })
}

fn at(step: u64) -> Event {
    Event { wall_time: now().as_secs_f64(), step, ..Event::default() }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn framed(event: &Event) -> Vec<u8> {
    let masked_checksum = |bytes: &[u8]| {
        crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let data = event.encode_to_vec();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked_checksum(&length), &data, &masked_checksum(&data)].concat()
}
