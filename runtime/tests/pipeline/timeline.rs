//! The measured actions of an update.

use baton_runtime::{Options, Schedule, Span};

use crate::support::*;

fn timeline(schedule: Schedule) -> Vec<Span> {
    let net = chain(3, 0.0);
    let split = changed(net.split(&[0, 1, 2]), |split| split.schedule = schedule);
    let options = changed(Options::default(), |options| options.traced_updates = u64::MAX);
    Rig::with_options(&net, split, &options).update(&batches(0, &[2; 4])).unwrap().timeline
}

#[test]
fn each_device_runs_its_passes_in_the_order_of_the_named_schedule() {
    let order = |spans: &[Span], layer: &str| -> String {
        let letter = |span: &Span| {
            let letters = match span.action {
                "forward" => b"0123",
                "input backward" => b"abcd",
                _ => b"ABCD",
            };
            char::from(letters[span.micro_batch.unwrap()])
        };
        spans.iter().filter(|span| span.layer.as_deref() == Some(layer)).map(letter).collect()
    };
    for (schedule, expected) in [
        (Schedule::GPipe, ["0123aAbBcCdD"; 3]),
        (Schedule::OneForwardOneBackward, ["012aA3bBcCdD", "01aA2bB3cCdD", "0aA1bB2cC3dD"]),
    ] {
        let spans = timeline(schedule);
        assert_eq!(
            ["layer0[0]", "layer1[0]", "layer2[0]"].map(|layer| order(&spans, layer)),
            expected
        );
    }
}

#[test]
fn a_devices_spans_do_not_overlap_and_all_steps_follow_all_passes() {
    let spans = timeline(Schedule::Auto);
    for pair in spans.windows(2).filter(|pair| pair[0].device == pair[1].device) {
        assert!(pair[0].start + pair[0].duration <= pair[1].start, "{pair:?}");
    }
    let passes = spans.iter().filter(|span| span.layer.is_some());
    let passes_end = passes.map(|span| span.start + span.duration).max().unwrap();
    let steps = spans.iter().filter(|span| span.action == "step" && span.start >= passes_end);
    assert_eq!(steps.map(|span| span.device).collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn there_is_no_timeline_unless_it_is_asked_for() {
    let net = chain(1, 0.0);
    let options = changed(Options::default(), |options| options.traced_updates = 1);
    let mut rig = Rig::with_options(&net, net.unsplit(), &options);
    let has_none = [0, 1].map(|_| rig.update(&batches(0, &[2])).unwrap().timeline.is_empty());
    assert_eq!(has_none, [false, true]);
    assert!(Rig::new(&net, net.unsplit()).update(&batches(0, &[2])).unwrap().timeline.is_empty());
}
