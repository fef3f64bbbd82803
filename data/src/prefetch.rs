//! Loads on background threads, and yields the results in order. Every data loader uses this prefetcher.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, Scope};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::{Error, Result};

/// Loads one position. Once the flag is set it may give up early, and its result is not read.
type Load<'a, T> = dyn Fn(usize, &AtomicBool) -> Result<T> + Send + Sync + 'a;
type Work<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A stream is a prefetcher that borrows nothing.
pub type Stream<T> = Prefetcher<'static, T>;

/// Yields what a sequence of positions loads, in order. Dropping it stops and joins its threads.
pub struct Prefetcher<'a, T> {
    load: Arc<Load<'a, T>>,
    /// No worker has been given these positions yet.
    unrequested: Box<dyn Iterator<Item = usize> + Send>,
    /// The results of the requested positions arrive here, oldest first.
    pending: VecDeque<Receiver<Result<T>>>,
    ahead: usize,
    /// It is `None` when there are no workers.
    requests: Option<Sender<Request<T>>>,
    stop: Arc<AtomicBool>,
    /// Each joins one worker.
    joins: Vec<Work<'a>>,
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
        Self::interruptible(Arc::new(move |at, _: &_| load(at)), positions, workers, ahead)
    }

    pub(crate) fn interruptible(
        load: Arc<Load<'static, T>>,
        positions: impl Iterator<Item = usize> + Send + 'static,
        workers: usize,
        ahead: usize,
    ) -> Self {
        Self::start(load, Box::new(positions.fuse()), [workers, ahead], |thread, work| {
            thread.spawn(work).map(|worker| Box::new(move || drop(worker.join())) as Work)
        })
    }
}

impl<'a, T: Send + 'a> Prefetcher<'a, T> {
    /// Works as [`Stream::new`] does, but on threads of the `scope`, so that `load` may borrow.
    pub fn scoped(
        scope: &'a Scope<'a, '_>,
        positions: std::ops::Range<usize>,
        workers: usize,
        ahead: usize,
        load: impl Fn(usize) -> Result<T> + Send + Sync + 'a,
    ) -> Self {
        let load = Arc::new(move |at, _: &_| load(at));
        Self::start(load, Box::new(positions), [workers, ahead], |thread, work| {
            thread.spawn_scoped(scope, work).map(|it| Box::new(move || drop(it.join())) as Work)
        })
    }

    fn start(
        load: Arc<Load<'a, T>>,
        unrequested: Box<dyn Iterator<Item = usize> + Send>,
        [workers, ahead]: [usize; 2],
        spawn: impl Fn(Builder, Work<'a>) -> io::Result<Work<'a>>,
    ) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let most_positions = unrequested.size_hint().1.unwrap_or(usize::MAX);
        let (requests, queue) = unbounded();
        // A thread that the system refuses costs only speed.
        let joins: Vec<_> = (0..workers.min(ahead).min(most_positions))
            .map_while(|number| {
                let (load, queue, stop) = (Arc::clone(&load), queue.clone(), Arc::clone(&stop));
                let thread = Builder::new().name(format!("loader-{number}"));
                spawn(thread, Box::new(move || serve(&*load, &queue, &stop))).ok()
            })
            .collect();
        let (requests, pending) = ((!joins.is_empty()).then_some(requests), VecDeque::new());
        let mut stream = Self { load, unrequested, pending, ahead, requests, stop, joins };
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

impl<'a, T: Send + 'a> Iterator for Prefetcher<'a, T> {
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

impl<T> Drop for Prefetcher<'_, T> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.requests = None;
        self.joins.drain(..).for_each(|join| join());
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

    #[test]
    fn a_panic_is_an_error_at_its_position() {
        for workers in [0, 1, 3] {
            let load = |position, _: &AtomicBool| match position {
                6 => panic!("broken"),
                _ => Ok(()),
            };
            let results: Vec<_> = Stream::interruptible(Arc::new(load), 5..8, workers, 2).collect();
            let error = Error::internal("the loader panicked at position 6: broken");
            assert_eq!(results, [Ok(()), Err(error), Ok(())]);
        }
    }

    #[test]
    fn workers_stay_within_the_window() {
        let (started, starts) = unbounded();
        let load = move |position, _: &AtomicBool| {
            started.send(position).unwrap();
            Ok(())
        };
        let mut stream = Stream::interruptible(Arc::new(load), 0..100, 2, 3);
        assert_eq!(stream.next(), Some(Ok(())));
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
                std::thread::yield_now();
            }
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        let stream = Stream::interruptible(Arc::new(load), 0..100, 2, 50);
        starts.iter().take(2).for_each(drop);
        drop(stream);
        assert_eq!(finished.load(Ordering::Relaxed), 2);
    }
}
