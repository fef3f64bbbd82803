//! A Gloo connection between every two processes, for all but the devices' tensors: heartbeats,
//! votes, failures, and what the hosts exchange.
//!
//! Each connection has a thread that reads and one that writes, so a rank that has stalled holds
//! up no other. A connection's last frame says why it ends. Every rank passes the first failure on
//! before it goes, so all name the same cause.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use baton_torch_ext::c10d::Backend;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::nccl::Communicators;
use super::rendezvous::Meeting;
use super::watch::{Beat, Pulse, Watch};
use super::wire::{self, Form};
use crate::error::first_line;
use crate::{Error, Result};

const LONGEST_BEAT: Duration = Duration::from_secs(1);
/// The last frames may take this long to cross.
const PARTING: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
enum Frame {
    Beat(Beat),
    /// This is one host's part of an exchange. The tensors' data follows.
    Part {
        label: String,
        value: String,
        forms: Vec<Form>,
    },
    // Ranks of earlier versions know the frame and its field by these names.
    #[serde(rename = "Bulletin")]
    Broadcast {
        #[serde(rename = "pipeline")]
        listener: u64,
        text: String,
    },
    End(Option<Error>),
}

/// This is a frame to send, with the tensors that follow it.
type Outgoing = (Frame, Vec<Tensor>);

pub struct Part {
    pub label: String,
    /// The value is in JSON.
    pub value: String,
    /// The tensors are contiguous, and on the CPU.
    pub tensors: Vec<Tensor>,
}

/// A listener takes a pipeline's or a save's broadcasts and failures from the mesh. It is called on the mesh's
/// threads, and must not wait.
pub trait Listener: Send + Sync {
    fn receive(&self, text: &str) -> Result<()>;
    fn failure(&self, error: Error);
    /// This says that a communicator of that device has failed while no call was waiting for it.
    fn broken(&self, device: usize, cause: &str);
}

pub struct Mesh {
    pub rank: usize,
    pub meeting: Meeting,
    pub pulse: Pulse,
    pub communicators: Communicators,
    timeout: Duration,
    backend: Backend,
    /// Every rank but this one has an outbox.
    outboxes: Vec<Option<Sender<Outgoing>>>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    parts: Vec<VecDeque<Part>>,
    watch: Watch,
    /// This is set once this rank has sent its last frames. It is `Err` with the first failure, if any.
    end: Option<Result<()>>,
    /// This counts the readers and writers that are still at work.
    open: usize,
    listeners: HashMap<u64, Weak<dyn Listener>>,
    /// These are the devices' Gloo backends. Closing one may lose data that its other end has not read,
    /// so they all last as long as the mesh.
    kept: Vec<Arc<Backend>>,
}

impl Mesh {
    pub fn start(
        meeting: Meeting,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<(Arc<Self>, Vec<JoinHandle<()>>)> {
        let backend = meeting.gloo("mesh", rank, size).map_err(|error| {
            let hint = "GLOO_SOCKET_IFNAME names the network interface to use";
            Error::Failed(format!("the ranks cannot connect: {}. {hint}", first_line(&error)))
        })?;
        let beat = LONGEST_BEAT.min(timeout / 10).max(Duration::from_millis(10));
        let channels: Vec<_> = (0..size).map(|peer| (peer != rank).then(unbounded)).collect();
        let state = State {
            parts: (0..size).map(|_| VecDeque::new()).collect(),
            watch: Watch::new(size, timeout.div_duration_f64(beat).ceil() as u32),
            end: None,
            open: 2 * (size - 1),
            listeners: HashMap::new(),
            kept: Vec::new(),
        };
        let mesh = Arc::new(Self {
            rank,
            meeting,
            pulse: Pulse::default(),
            communicators: Communicators::default(),
            timeout,
            backend,
            outboxes: channels.iter().map(|both| Some(both.as_ref()?.0.clone())).collect(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let mut threads = vec![mesh.spawn("heartbeat".to_owned(), move |mesh| mesh.beat(beat))?];
        for (peer, both) in channels.into_iter().enumerate() {
            let Some((_, outbox)) = both else { continue };
            let read = move |mesh: &Self| mesh.close_with(mesh.read(peer));
            // Where a write fails, the reader learns why.
            let write = move |mesh: &Self| {
                let _ = mesh.write(peer, &outbox);
                mesh.close_with(Ok(()));
            };
            threads.push(mesh.spawn(format!("from-rank-{peer}"), read)?);
            threads.push(mesh.spawn(format!("to-rank-{peer}"), write)?);
        }
        Ok((mesh, threads))
    }

    pub fn size(&self) -> usize {
        self.outboxes.len()
    }

    pub fn give(&self, to: usize, Part { label, value, tensors }: Part) -> Result<()> {
        let forms = tensors.iter().map(Form::of).collect::<Result<_>>()?;
        if let Some(outbox) = &self.outboxes[to] {
            // A writer goes only when the process group ends, which `take` reports.
            let _ = outbox.send((Frame::Part { label, value, forms }, tensors));
        }
        Ok(())
    }

    /// Waits for that rank's next part.
    pub fn take(&self, from: usize) -> Result<Part> {
        let mut state = self.state.lock();
        loop {
            if let Some(part) = state.parts[from].pop_front() {
                self.pulse.step();
                return Ok(part);
            }
            if let Some(end) = state.end.clone() {
                return Err(end.err().unwrap_or(Error::Invalid("the group has ended".to_owned())));
            }
            self.pulse.waiting(|| self.changed.wait(&mut state));
        }
    }

    /// Registers a listener, and returns its number, which is the same on all ranks.
    pub fn listen(&self, listener: Weak<dyn Listener>) -> u64 {
        let listeners = &mut self.state.lock().listeners;
        let number = listeners.keys().max().map_or(0, |last| last + 1);
        listeners.retain(|_, listener| listener.strong_count() > 0);
        listeners.insert(number, listener);
        number
    }

    /// Sends `text` to that listener on every other rank.
    pub fn broadcast(&self, listener: u64, text: String) {
        self.tell_all(&Frame::Broadcast { listener, text });
    }

    pub fn keep(&self, backend: Backend) -> Arc<Backend> {
        let backend = Arc::new(backend);
        self.state.lock().kept.push(backend.clone());
        backend
    }

    /// Sends the last frames, unless they have been sent. Returns how the process group ended.
    pub fn end(&self, outcome: Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(earlier) = &state.end {
            return earlier.clone();
        }
        state.end = Some(outcome.clone());
        self.tell_all(&Frame::End(outcome.clone().err()));
        self.changed.notify_all();
        let listeners: Vec<_> = state.listeners.values().filter_map(Weak::upgrade).collect();
        drop(state);
        if let Err(error) = &outcome {
            listeners.iter().for_each(|listener| listener.failure(error.clone()));
            // Only now, so that a device whose GPU this lets go on finds the failure.
            self.communicators.abort_all();
        }
        outcome
    }

    /// Returns how the process group ended, or `None` if it has not ended within `limit`.
    pub fn wait_for_end(&self, limit: Duration) -> Option<Result<()>> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.end.is_none(), limit);
        state.end.clone()
    }

    /// Waits a moment after a transfer has failed. If that is since a rank has died, the mesh ends
    /// meanwhile, and names the rank.
    pub fn await_news_of_a_death(&self) {
        self.wait_for_end(PARTING);
    }

    /// Lets the last frames cross. Call it after [`Self::end`].
    pub fn part(&self) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.open > 0, PARTING);
    }

    /// Makes every thread return. A process that is about to exit has no need of it.
    pub fn abort(&self) {
        self.communicators.abort_all();
        self.communicators.join();
        let kept = std::mem::take(&mut self.state.lock().kept);
        for backend in kept.iter().map(Arc::as_ref).chain([&self.backend]) {
            // Nothing more can be done about a backend that will not even abort.
            let _ = backend.abort();
        }
    }

    fn listener(&self, listener: u64) -> Option<Arc<dyn Listener>> {
        self.state.lock().listeners.get(&listener).and_then(Weak::upgrade)
    }

    fn tell_all(&self, frame: &Frame) {
        for outbox in self.outboxes.iter().flatten() {
            let _ = outbox.send((frame.clone(), Vec::new()));
        }
    }

    fn spawn(
        self: &Arc<Self>,
        name: String,
        body: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let mesh = self.clone();
        let thread = thread::Builder::new().name(name).spawn(move || body(&mesh));
        thread.map_err(|error| {
            let error = Error::no_thread(&format!("rank {}", self.rank), &error);
            self.end(Err(error.clone())).err().unwrap_or(error)
        })
    }

    fn beat(&self, interval: Duration) {
        while self.wait_for_end(interval).is_none() {
            for (pipeline, device, cause) in self.communicators.failures() {
                self.listener(pipeline).inspect(|listener| listener.broken(device, &cause));
            }
            let beat = self.pulse.beat();
            self.tell_all(&Frame::Beat(beat));
            let mut state = self.state.lock();
            state.watch.hear(self.rank, Some(beat));
            let stalled = state.watch.tick();
            drop(state);
            if let Some(rank) = stalled {
                let seconds = self.timeout.as_secs_f64();
                let how = format!("has stalled for the timeout of {seconds} seconds");
                let _ = self.end(Err(Error::Lost { rank, how }));
            }
        }
    }

    fn write(&self, peer: usize, outbox: &Receiver<Outgoing>) -> Result<()> {
        for (frame, tensors) in outbox {
            wire::send_note(&self.backend, peer, &frame)?;
            tensors.iter().try_for_each(|tensor| wire::send_data(&self.backend, peer, tensor))?;
            if let Frame::End(_) = frame {
                break;
            }
        }
        Ok(())
    }

    fn read(&self, peer: usize) -> Result<()> {
        let hear = |beat| self.state.lock().watch.hear(peer, beat);
        loop {
            match wire::receive_note(&self.backend, peer)? {
                Frame::Beat(beat) => hear(Some(beat)),
                Frame::Part { label, value, forms } => {
                    let receive = |form: &Form| {
                        let tensor = form.empty(Device::Cpu)?;
                        wire::receive_data(&self.backend, peer, &tensor)?;
                        hear(None);
                        self.pulse.step();
                        Ok(tensor)
                    };
                    let tensors = forms.iter().map(receive).collect::<Result<_>>()?;
                    self.state.lock().parts[peer].push_back(Part { label, value, tensors });
                    self.changed.notify_all();
                }
                Frame::Broadcast { listener, text } => {
                    self.listener(listener).map_or(Ok(()), |listener| listener.receive(&text))?;
                }
                Frame::End(failure) => {
                    if let Some(error) = failure {
                        let _ = self.end(Err(error));
                    }
                    return Ok(());
                }
            }
        }
    }

    fn close_with(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            let _ = self.end(Err(match error {
                Error::Lost { .. } => error,
                own => Error::Failed(format!("rank {}: {}", self.rank, first_line(&own))),
            }));
        }
        self.state.lock().open -= 1;
        self.changed.notify_all();
    }
}
