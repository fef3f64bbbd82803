//! How the processes of a run find each other, through a `TCPStore`.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use baton_torch_ext::c10d::{Backend, Store};

use super::nccl::Purpose;
use crate::error::first_line;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(20);
/// Once all ranks have arrived, each may take this long to answer again.
const SECOND_CALL: Duration = Duration::from_secs(20);
const MOST_RANKS: usize = 4096;

/// A rendezvous says where and as whom a process joins a [`ProcessGroup`](super::ProcessGroup).
///
/// Nothing here has authentication, so the network must be a trusted one. With `localhost` or a
/// loopback address as `host`, everything stays on loopback.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rendezvous {
    /// The rank is this process's number, below `size`.
    pub rank: usize,
    /// This is the number of processes.
    pub size: usize,
    /// This is the machine of rank 0, or of the launcher's store.
    pub host: String,
    /// This is the store's port on `host`.
    pub port: u16,
    /// This says whether a launcher serves the store, as torchrun does. If not, rank 0 does.
    pub launcher_has_store: bool,
    /// Rank 0 serves on this socket, if it has one on `port` already.
    pub listener: Option<TcpListener>,
    /// A rank may take this long to arrive, and later may stall for this long. The default is 600 s.
    pub timeout: Duration,
}

impl Rendezvous {
    /// Creates a rendezvous at a store that rank 0 serves.
    pub fn new(rank: usize, size: usize, host: &str, port: u16) -> Self {
        let (host, timeout) = (host.to_owned(), Duration::from_secs(600));
        Self { rank, size, host, port, launcher_has_store: false, listener: None, timeout }
    }

    /// Meets the other ranks, and returns once every one is there.
    pub(super) fn meet(mut self) -> Result<Meeting> {
        let Self { rank, size, port, timeout, .. } = self;
        if rank >= size || size > MOST_RANKS {
            let limit = format!("ranks count from 0, and there are at most {MOST_RANKS}");
            return Err(Error::Invalid(format!("this is rank {rank} of {size}, but {limit}")));
        }
        let deadline = Instant::now() + timeout;
        let serves = rank == 0 && !self.launcher_has_store;
        let listener = serves.then(|| self.listen()).transpose()?;
        let place = format!("{}:{port}", self.host);
        let store = Store::open(&self.host, port, listener, timeout).map_err(|error| {
            let whose = if self.launcher_has_store { "the launcher" } else { "rank 0" };
            Error::Failed(format!("{whose} cannot be reached at {place}: {}", first_line(&error)))
        })?;

        let mut absent: Vec<usize> = (0..size).filter(|&other| other != rank).collect();
        let attempt = self.roll_call(&store, &mut absent, deadline).map_err(|cause| {
            let ranks = absent.iter().take(16).map(ToString::to_string).collect::<Vec<_>>();
            let ranks = match absent.len() {
                1 => format!("rank {}", ranks[0]),
                2..=16 => format!("ranks {}", ranks.join(", ")),
                many => format!("ranks {} and {} more", ranks.join(", "), many - 16),
            };
            Error::Failed(format!("{ranks} never arrived at {place}: {cause}"))
        })?;
        let prefix = format!("baton/{attempt}");
        self.second_call(&store, &prefix)?;
        Ok(Meeting { store, prefix, address: self.own_address() })
    }

    /// Returns a number for this attempt, and leaves in `absent` who has not answered.
    ///
    /// A launcher's store outlives a restart, with all the keys of the dead ranks. So each rank
    /// leaves a fresh token, and believes only the answer to that token.
    fn roll_call(
        &self,
        store: &Store,
        absent: &mut Vec<usize>,
        deadline: Instant,
    ) -> Result<u64, String> {
        let token = RandomState::new().hash_one(Instant::now());
        let mut attempt = (self.rank == 0).then_some(token);
        let mut ask = |absent: &mut Vec<usize>| -> Result<Option<u64>, tch::TchError> {
            if attempt.is_none() {
                store.set(&format!("baton/token/{}", self.rank), token)?;
                attempt = store.get(&format!("baton/answer/{token}"))?;
            }
            let Some(attempt) = attempt else { return Ok(None) };
            store.set(&format!("baton/{attempt}/here/{}", self.rank), 1)?;
            for other in absent.clone() {
                if store.get(&format!("baton/{attempt}/here/{other}"))?.is_some() {
                    absent.retain(|&rank| rank != other);
                } else if self.rank == 0
                    && let Some(token) = store.get(&format!("baton/token/{other}"))?
                {
                    store.set(&format!("baton/answer/{token}"), attempt)?;
                }
            }
            Ok(Some(attempt))
        };
        let mut answered = self.rank == 0;
        let cause = loop {
            match ask(absent) {
                Ok(Some(attempt)) if absent.is_empty() => return Ok(attempt),
                Ok(attempt) => answered = attempt.is_some(),
                Err(_) => break "the store has closed, so whoever served it has gone".to_owned(),
            }
            if Instant::now() > deadline {
                break format!("waited {} seconds", self.timeout.as_secs_f64());
            }
            std::thread::sleep(POLL);
        };
        // Without rank 0's answer, nothing is known of the others.
        if !answered {
            *absent = vec![0];
        }
        Err(cause)
    }

    /// Finds a rank that died while it waited for the others. Gloo would wait for it without a name.
    fn second_call(&self, store: &Store, prefix: &str) -> Result<()> {
        let (deadline, key) = (Instant::now() + SECOND_CALL.min(self.timeout), |rank| {
            format!("{prefix}/ready/{rank}")
        });
        let lost = |rank| Error::Lost {
            rank,
            how: "is lost: it arrived, and then did not answer".to_owned(),
        };
        store.set(&key(self.rank), 1).map_err(|_| lost(0))?;
        for rank in 0..self.size {
            while store.get(&key(rank)).map_err(|_| lost(rank))?.is_none() {
                if Instant::now() > deadline {
                    return Err(lost(rank));
                }
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }

    fn listen(&mut self) -> Result<TcpListener> {
        let port = self.port;
        let bound = match (self.listener.take(), self.loopback()) {
            (Some(listener), _) => Ok(listener),
            (None, Some(address)) => TcpListener::bind((address, port)),
            (None, None) => {
                let all: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
                TcpListener::bind(&all.map(|address| (address, port).into())[..])
            }
        };
        bound.map_err(|error| {
            Error::Invalid(format!("rank 0 cannot listen on port {port}: {error}. Choose another"))
        })
    }

    pub(super) fn loopback(&self) -> Option<IpAddr> {
        let named = (self.host == "localhost").then_some(Ipv4Addr::LOCALHOST.into());
        self.host.parse().ok().filter(IpAddr::is_loopback).or(named)
    }

    /// Returns the address from which this machine reaches the store. A host's own name, which libtorch
    /// would take, often stands for a loopback address.
    fn own_address(&self) -> Option<IpAddr> {
        let route = |any: &str| {
            // Connecting a UDP socket chooses a route, and sends nothing.
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect((self.host.as_str(), self.port)).ok()?;
            Some(socket.local_addr().ok()?.ip())
        };
        let chosen = std::env::var_os("GLOO_SOCKET_IFNAME").is_some();
        self.loopback().or_else(|| route("0.0.0.0").or_else(|| route("::")).filter(|_| !chosen))
    }
}

/// A meeting has what ranks that have met need to form backends.
pub(crate) struct Meeting {
    store: Store,
    /// All keys of this attempt start with this prefix.
    prefix: String,
    address: Option<IpAddr>,
}

impl Meeting {
    pub fn gloo(&self, name: &str, rank: usize, size: usize) -> Result<Backend> {
        let name = format!("{}/gloo/{name}", self.prefix);
        Ok(Backend::gloo(&self.store, &name, rank, size, self.address)?)
    }

    pub fn nccl(&self, name: &str, rank: usize, size: usize, purpose: Purpose) -> Result<Backend> {
        let name = format!("{}/nccl/{name}", self.prefix);
        Ok(Backend::nccl(&self.store, &name, rank, size, purpose.most_blocks())?)
    }
}
