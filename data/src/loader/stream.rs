//! Loads on background threads, and yields in order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::{Error, Loaded, Result};

/// Loads one position. Once the flag is set it may give up early, and its result is not read.
type Load<T> = dyn Fn(usize, &AtomicBool) -> Result<T> + Send + Sync;

/// The samples of a sequence of positions, in order. Dropping it stops and joins its threads.
pub struct Stream<T = Loaded> {
    load: Arc<Load<T>>,
    /// The positions that no worker has been given yet.
    unrequested: Box<dyn Iterator<Item = usize> + Send>,
    /// Where the results of the requested positions arrive, oldest first.
    pending: VecDeque<Receiver<Result<T>>>,
    ahead: usize,
    /// `None` when there are no workers.
    requests: Option<Sender<Request<T>>>,
    stop: Arc<AtomicBool>,
    workers: Vec<JoinHandle<()>>,
}

struct Request<T> {
    position: usize,
    reply: Sender<Result<T>>,
}

impl<T: Send + 'static> Stream<T> {
    /// Loads on `workers` threads, up to `ahead` positions in advance. With no workers, `next` loads.
    pub fn new(
        positions: impl Iterator<Item = usize> + Send + 'static,
        workers: usize,
        ahead: usize,
        load: impl Fn(usize) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self::start(
            Arc::new(move |position, _: &AtomicBool| load(position)),
            positions,
            workers,
            ahead,
        )
    }

    pub(crate) fn start(
        load: Arc<Load<T>>,
        positions: impl Iterator<Item = usize> + Send + 'static,
        workers: usize,
        ahead: usize,
    ) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let most_positions = positions.size_hint().1.unwrap_or(usize::MAX);
        let (requests, queue) = unbounded();
        // A thread that the system refuses costs only speed.
        let workers: Vec<_> = (0..workers.min(ahead).min(most_positions))
            .map_while(|number| {
                let (load, queue, stop) = (Arc::clone(&load), queue.clone(), Arc::clone(&stop));
                let builder = thread::Builder::new().name(format!("loader-{number}"));
                builder.spawn(move || serve(&*load, &queue, &stop)).ok()
            })
            .collect();
        let requests = (!workers.is_empty()).then_some(requests);
        let pending = VecDeque::new();
        let unrequested = Box::new(positions.fuse());
        let mut stream = Self { load, unrequested, pending, ahead, requests, stop, workers };
        stream.request_ahead();
        stream
    }

    fn request_ahead(&mut self) {
        let Some(requests) = &self.requests else { return };
        for position in self.unrequested.by_ref().take(self.ahead - self.pending.len()) {
            let (reply, result) = bounded(1);
            // A request that nobody receives drops its reply, which `next` reports.
            let _ = requests.send(Request { position, reply });
            self.pending.push_back(result);
        }
    }
}

impl<T: Send + 'static> Iterator for Stream<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(oldest) = self.pending.pop_front() else {
            let position = self.unrequested.next()?;
            return Some(load_catching_panics(&*self.load, position, &self.stop));
        };
        let result =
            oldest.recv().unwrap_or_else(|_| Err(Error::internal("a loader thread has died")));
        self.request_ahead();
        Some(result)
    }
}

impl<T> Drop for Stream<T> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.requests = None;
        for worker in self.workers.drain(..) {
            // Workers catch their own panics.
            let _ = worker.join();
        }
    }
}

fn serve<T>(load: &Load<T>, queue: &Receiver<Request<T>>, stop: &AtomicBool) {
    for Request { position, reply } in queue.iter().take_while(|_| !stop.load(Ordering::Relaxed)) {
        // The consumer may have gone.
        let _ = reply.send(load_catching_panics(load, position, stop));
    }
}

fn load_catching_panics<T>(load: &Load<T>, position: usize, stop: &AtomicBool) -> Result<T> {
    catch_unwind(AssertUnwindSafe(|| load(position, stop))).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::internal(format!("the loader panicked at position {position}: {message}")))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::time::Duration;

    use super::*;

    const NOTHING: Loaded = Loaded { sample: None, skipped: Vec::new() };

    #[test]
    fn a_panic_is_an_error_at_its_position() {
        for workers in [0, 1, 3] {
            let load = |position, _: &AtomicBool| match position {
                6 => panic!("broken"),
                _ => Ok(NOTHING),
            };
            let results: Vec<_> = Stream::start(Arc::new(load), 5..8, workers, 2).collect();
            let error = Error::internal("the loader panicked at position 6: broken");
            assert_eq!(results, [Ok(NOTHING), Err(error), Ok(NOTHING)]);
        }
    }

    #[test]
    fn workers_stay_within_the_window() {
        let (started, starts) = unbounded();
        let load = move |position, _: &AtomicBool| {
            started.send(position).unwrap();
            Ok(NOTHING)
        };
        let mut stream = Stream::start(Arc::new(load), 0..100, 2, 3);
        assert_eq!(stream.next(), Some(Ok(NOTHING)));
        assert_eq!(starts.iter().take(4).max(), Some(3));
        assert!(starts.recv_timeout(Duration::from_millis(50)).is_err());
    }

    #[test]
    fn dropping_interrupts_and_joins_the_workers() {
        let (started, starts) = unbounded();
        let finished = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&finished);
        let load = move |_, stop: &AtomicBool| {
            started.send(()).unwrap();
            while !stop.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(NOTHING)
        };
        let stream = Stream::start(Arc::new(load), 0..100, 2, 50);
        starts.iter().take(2).for_each(drop);
        drop(stream);
        assert_eq!(finished.load(Ordering::Relaxed), 2);
    }
}
