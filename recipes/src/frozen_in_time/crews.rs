//! Shares out the decoding of an epoch, so that the cores of every rank take part.
//!
//! Each replica has a crew: the ranks that read its clips, and its share of those that read none. The
//! crew takes the replica's samples in turn. So frames travel no further than activations do.

use anyhow::Result;
use baton_data::{Dataset, storage};
use baton_trainer::Ranks;

/// A rank looks for this many of the files, and helps only if it has those that the readers have.
const FILES_PROBED: usize = 16;

pub struct Crews {
    /// Each replica has the ranks that read its clips here.
    readers: Vec<Vec<usize>>,
    /// Each replica has the ranks that decode for it here.
    decoders: Vec<Vec<usize>>,
    first_position: usize,
    batch_size: usize,
    update_samples: usize,
}

impl Crews {
    /// `reads` says for each replica whether this rank reads its clips. From the first position on,
    /// micro-batches go to the replicas in turn, starting afresh with each update.
    pub fn gather(
        ranks: &Ranks,
        dataset: &Dataset,
        reads: Vec<bool>,
        [first_position, batch_size, update_samples]: [usize; 3],
    ) -> Result<Self> {
        let probed = (0..dataset.len()).step_by(dataset.len().div_ceil(FILES_PROBED));
        let is_here = |item| {
            let location = dataset.item(item)?.location;
            Ok(location.is_some_and(|it| storage::is_remote(&it.file) || it.file.is_file()))
        };
        let found = probed.filter(|_| !ranks.is_alone()).map(is_here).collect::<Result<Vec<_>>>();
        let all = ranks.gather("who reads the clips", found.map(|found| (reads, found)))?;
        let (readers, decoders) = assign(&all);
        Ok(Self { readers, decoders, first_position, batch_size, update_samples })
    }

    /// Returns the rank that decodes a position.
    pub fn decoder(&self, position: usize) -> usize {
        let (replica, turn) = self.place(position);
        self.decoders[replica][turn % self.decoders[replica].len()]
    }

    /// Returns the ranks that need a position's frames.
    pub fn readers(&self, position: usize) -> &[usize] {
        &self.readers[self.place(position).0]
    }

    /// Returns a position's replica, and its place among that replica's, counting micro-batches as full.
    fn place(&self, position: usize) -> (usize, usize) {
        let (replicas, offset) = (self.readers.len(), position - self.first_position);
        let (update, place) = (offset / self.update_samples, offset % self.update_samples);
        let (within, row) = (place / self.batch_size, place % self.batch_size);
        let micro_batches = self.update_samples.div_ceil(self.batch_size);
        let replica = within % replicas;
        let earlier = update * (micro_batches - replica).div_ceil(replicas) + within / replicas;
        (replica, earlier * self.batch_size + row)
    }
}

/// Takes what each rank reads and which files it has found. It returns each replica's readers and decoders.
fn assign(ranks: &[(Vec<bool>, Vec<bool>)]) -> (Vec<Vec<usize>>, Vec<Vec<usize>>) {
    let replicas = ranks[0].0.len();
    let those =
        |test: &dyn Fn(usize) -> bool| Vec::from_iter((0..ranks.len()).filter(|&it| test(it)));
    let readers =
        Vec::from_iter((0..replicas).map(|replica| those(&|rank| ranks[rank].0[replica])));
    let idle = those(&|rank| !ranks[rank].0.contains(&true));
    let crew = |(replica, readers): (usize, &Vec<usize>)| {
        let share =
            replica * idle.len() / replicas..((replica + 1) * idle.len()).div_ceil(replicas);
        // Synthetic data has no files, and is quicker to make than to send.
        let has_the_files = |helper: &&usize| {
            let (found, wanted) = (&ranks[**helper].1, &ranks[readers[0]].1);
            wanted.contains(&true) && found == wanted
        };
        readers.iter().chain(idle[share].iter().filter(has_the_files)).copied().collect()
    };
    let decoders = readers.iter().enumerate().map(crew).collect();
    (readers, decoders)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is given as the replicas that it reads, or as `x` if it lacks the files.
    fn decoders(ranks: &[&str], replicas: u32, sizes: [usize; 2]) -> Vec<usize> {
        let reads = |rank: &str| (0..replicas).map(|it| rank.contains(&it.to_string())).collect();
        let (readers, decoders) =
            assign(&Vec::from_iter(ranks.iter().map(|&it| (reads(it), vec![it != "x"]))));
        let [batch_size, micro_batches] = sizes;
        let crews = Crews {
            readers,
            decoders,
            first_position: 5,
            batch_size,
            update_samples: batch_size * micro_batches,
        };
        (5..13).map(|position| crews.decoder(position)).collect()
    }

    #[test]
    fn the_ranks_of_a_replica_take_its_samples_in_turn() {
        assert_eq!(decoders(&["", "0", ""], 1, [2, 2]), [1, 0, 2, 1, 0, 2, 1, 0]);
        assert_eq!(decoders(&["x", "0", ""], 1, [2, 2]), [1, 2, 1, 2, 1, 2, 1, 2]);
        assert_eq!(decoders(&["0", "1"], 2, [2, 2]), [0, 0, 1, 1, 0, 0, 1, 1]);
        assert_eq!(decoders(&["", "0", "", "1"], 2, [1, 2]), [1, 3, 0, 2, 1, 3, 0, 2]);
        assert_eq!(decoders(&["0", "", "1", ""], 2, [1, 3]), [0, 2, 1, 0, 3, 1, 0, 2]);
        assert_eq!(decoders(&["01", ""], 2, [2, 2]), [0, 1, 0, 1, 0, 1, 0, 1]);
    }
}
