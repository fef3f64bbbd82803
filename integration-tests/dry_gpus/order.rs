//! Replays the ranks' logs of NCCL calls under NCCL's strictest rules.
//!
//! A GPU runs one launch at a time, in the host's order. A send and its receive end together, with no
//! buffer between them, and a collective needs all of its ranks, as does forming a communicator.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::Path;

#[derive(Debug, Clone, PartialEq)]
pub struct Operation {
    communicator: String,
    rank: i64,
    size: i64,
    pub kind: String,
    peer: i64,
    elements: i64,
}

/// Has each GPU's launches, in order. A launch is the operations of one NCCL group.
#[derive(Clone)]
pub struct Logs(pub Vec<VecDeque<Vec<Operation>>>);

impl Logs {
    pub fn read(folder: &Path) -> Self {
        let mut gpus = BTreeMap::<_, BTreeMap<i64, Vec<Operation>>>::new();
        for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let text = fs::read_to_string(&file).unwrap();
            for line in text.lines().filter(|_| file.extension().unwrap() == "nccl") {
                let cells: Vec<_> = line.split('\t').collect();
                let [gpu, launch, rank, size, peer, elements] =
                    [0, 1, 3, 4, 6, 7].map(|column| cells[column].parse().unwrap());
                let (communicator, kind) = (cells[2].to_owned(), cells[5].to_owned());
                let launches = gpus.entry((file.clone(), gpu)).or_default();
                let operation = Operation { communicator, rank, size, kind, peer, elements };
                launches.entry(launch).or_default().push(operation);
            }
        }
        Self(gpus.into_values().map(|launches| launches.into_values().collect()).collect())
    }

    /// Returns the longest chain of operations in which each waits for the one before, or else what the
    /// GPUs are stuck at.
    pub fn replay(mut self) -> Result<usize, String> {
        let mut depths = vec![0; self.0.len()];
        while let Some(meeting) = self.next_meeting() {
            let depth = 1 + meeting.iter().map(|&(gpu, _)| depths[gpu]).max().unwrap();
            for (gpu, operation) in meeting {
                let launch = &mut self.0[gpu][0];
                launch.remove(launch.iter().position(|it| *it == operation).unwrap());
                self.0[gpu].pop_front_if(|launch| launch.is_empty());
                depths[gpu] = depth;
            }
        }
        let stuck: Vec<_> = self.0.iter().filter_map(VecDeque::front).collect();
        if !stuck.is_empty() {
            return Err(format!("NCCL would deadlock at {stuck:#?}"));
        }
        Ok(depths.into_iter().max().unwrap_or(0))
    }

    /// Finds an operation that all of its ends have come to.
    fn next_meeting(&self) -> Option<Vec<(usize, Operation)>> {
        let running = || {
            let launches =
                self.0.iter().enumerate().filter_map(|(gpu, it)| Some((gpu, it.front()?)));
            launches.flat_map(|(gpu, launch)| launch.iter().map(move |operation| (gpu, operation)))
        };
        let find = |end: Operation| Some((running().find(|it| *it.1 == end)?.0, end));
        running().find_map(|(_, operation)| operation.ends().into_iter().map(find).collect())
    }
}

impl Operation {
    /// Lists this operation as each rank that takes part must have made it.
    fn ends(&self) -> Vec<Self> {
        let other = |kind: &str| Self {
            kind: kind.to_owned(),
            rank: self.peer,
            peer: self.rank,
            ..self.clone()
        };
        match &*self.kind {
            "send" => vec![self.clone(), other("receive")],
            "receive" => vec![self.clone(), other("send")],
            _ => (0..self.size).map(|rank| Self { rank, ..self.clone() }).collect(),
        }
    }
}
