//! The one way in which a dataset runs forward: for validation, `eval`, `embed` and `index`.

use std::sync::mpsc::sync_channel;

use anyhow::Result;
use baton_runtime::{Batch, Pipeline};

use crate::{ranks, signals};

/// Runs each of the `calls`, which is its micro-batches and a note about them, and hands the
/// outputs and the note to `take`, in order.
///
/// The next call is put together on another thread while the devices run this one. Among several
/// ranks that takes exchanges, which must keep their order, so only decoding runs ahead.
pub fn run<Note: Send>(
    pipeline: &mut Pipeline,
    graph: &str,
    calls: impl Iterator<Item = Result<(Vec<Batch>, Note)>> + Send,
    mut take: impl FnMut(Vec<Batch>, Note) -> Result<()>,
) -> Result<()> {
    let mut run = |call: Result<(Vec<Batch>, Note)>| {
        let (inputs, note) = call?;
        signals::share()?;
        take(pipeline.forward(graph, &inputs)?, note)
    };
    if !ranks::is_alone() {
        return calls.into_iter().try_for_each(run);
    }
    std::thread::scope(|scope| {
        let (sender, ready) = sync_channel(0);
        scope.spawn(move || {
            for call in calls {
                let failed = call.is_err();
                if sender.send(call).is_err() || failed {
                    break;
                }
            }
        });
        ready.into_iter().try_for_each(&mut run)
    })
}
