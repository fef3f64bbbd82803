//! Tells the ranks how one another's parts of a sharded save have ended.
//!
//! A save may run on any thread while training goes on, so these messages stay apart from the
//! process group's exchanges, whose order the training thread decides.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::process_group::{Listener, wire};
use crate::{Error, ProcessGroup, Result};

/// A wait looks this often whether the process group has ended.
const POLL: Duration = Duration::from_millis(50);

/// A receipt has the CRC-32 of each file that a rank has written, or the reason why it could not.
pub type Receipt = Result<BTreeMap<String, u32>, String>;

/// This is one rank's end of the messages. Dropping it early fails the save on the other ranks, so
/// that none waits for ever.
pub struct Receipts {
    group: ProcessGroup,
    /// The mesh knows the inbox by this number.
    number: u64,
    inbox: Arc<Inbox>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Written(usize, Receipt),
    /// Rank 0 has made the checkpoint whole, or has failed to.
    Closed(Result<(), String>),
}

#[derive(Default)]
struct Inbox {
    heard: Mutex<Heard>,
    changed: Condvar,
}

#[derive(Default)]
struct Heard {
    receipts: BTreeMap<usize, Receipt>,
    closing: Option<Result<(), String>>,
}

impl Receipts {
    /// Every rank calls this at the same point, and then makes an exchange before it sends anything.
    pub fn listen(group: &ProcessGroup) -> Self {
        let inbox = Arc::new(Inbox::default());
        let listener: Weak<Inbox> = Arc::downgrade(&inbox);
        let number = group.mesh().map_or(0, |mesh| mesh.listen(listener));
        Self { group: group.clone(), number, inbox }
    }

    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// Sends this rank's receipt, and waits for all. Returns them as one, or the first that failed.
    pub fn exchange(&self, own: Receipt) -> Result<Receipt> {
        self.send(Message::Written(self.rank(), own));
        self.wait(|Heard { receipts, .. }| {
            (receipts.len() == self.group.size()).then(|| {
                let all = receipts.values().cloned().collect::<Result<Vec<_>, _>>();
                Ok(all?.into_iter().flatten().collect())
            })
        })
    }

    /// Tells every rank how rank 0 has ended the save.
    pub fn close(&self, outcome: Result<(), String>) {
        self.send(Message::Closed(outcome));
    }

    pub fn wait_for_closing(&self) -> Result<Result<(), String>> {
        self.wait(|heard| heard.closing.clone())
    }

    fn send(&self, message: Message) {
        if let Some(mesh) = self.group.mesh() {
            mesh.broadcast(self.number, wire::encode(&message).expect("it is plain data"));
        }
        self.inbox.note(message);
    }

    fn wait<T>(&self, answer: impl Fn(&Heard) -> Option<T>) -> Result<T> {
        loop {
            // The end is read first, since every message that came before it is in the inbox by then.
            let end = self.group.mesh().and_then(|mesh| mesh.wait_for_end(Duration::ZERO));
            let mut heard = self.inbox.heard.lock();
            if let Some(answer) = answer(&heard) {
                return Ok(answer);
            }
            if let Some(end) = end {
                return Err(end.err().unwrap_or(Error::Invalid("the group has ended".to_owned())));
            }
            let mesh = self.group.mesh().expect("a lone process has heard all that it has sent");
            mesh.pulse.waiting(|| self.inbox.changed.wait_for(&mut heard, POLL));
        }
    }
}

impl Drop for Receipts {
    fn drop(&mut self) {
        let (rank, heard) = (self.rank(), self.inbox.heard.lock());
        let (has_written, is_closed) =
            (heard.receipts.contains_key(&rank), heard.closing.is_some());
        drop(heard);
        let reason = format!("rank {rank} has given up the save");
        if !has_written {
            self.send(Message::Written(rank, Err(reason.clone())));
        }
        if rank == 0 && !is_closed {
            self.close(Err(reason));
        }
    }
}

impl Inbox {
    fn note(&self, message: Message) {
        let mut heard = self.heard.lock();
        match message {
            Message::Written(rank, receipt) => drop(heard.receipts.insert(rank, receipt)),
            Message::Closed(outcome) => heard.closing = Some(outcome),
        }
        self.changed.notify_all();
    }
}

impl Listener for Inbox {
    fn receive(&self, text: &str) -> Result<()> {
        wire::decode(text).map(|message| self.note(message))
    }

    fn failure(&self, _: Error) {
        self.changed.notify_all();
    }

    /// A save uses no communicator.
    fn broken(&self, _: usize, _: &str) {}
}
