//! The search for one sentence's translation. It knows no tensor.

use super::END;

/// A beam says how translations are searched for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Beam {
    /// This many hypotheses are kept, and at least one. One is greedy decoding, which knows no penalty.
    pub width: usize,
    /// Hypotheses rank by log-probability over `((5 + length) / 6)` to this power, from 0.
    pub length_penalty: f64,
}

/// A translation is what a search found.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Translation {
    /// The tokens are without the closing mark.
    pub tokens: Vec<u32>,
    /// This is the log-probability of the tokens and of the closing mark, with no penalty.
    pub log_probability: f64,
    /// This is false if the limit on the length came before the closing mark.
    pub has_ended: bool,
}

impl Beam {
    /// This beam always takes the likeliest token.
    pub const GREEDY: Self = Self { width: 1, length_penalty: 0.0 };

    /// Returns how many of a hypothesis's likeliest tokens can enter the beam. The penalty treats all
    /// alike but the closing mark, which it may push down past one more.
    pub(super) fn candidates(self) -> usize {
        self.width + usize::from(self.width > 1)
    }

    fn score(self, log_probability: f64, length: usize) -> f64 {
        log_probability / ((5 + length) as f64 / 6.0).powf(self.length_penalty)
    }
}

pub(super) struct Search {
    beam: Beam,
    /// The hypotheses are in order, from the best. Those that have ended stay, and go on competing.
    pool: Vec<Hypothesis>,
    steps: usize,
    limit: usize,
    is_done: bool,
}

#[derive(Default)]
pub(super) struct Hypothesis {
    pub so_far: Translation,
    /// This is the place, among the last step's open hypotheses, of the one that it extends.
    pub parent: usize,
}

struct Extension {
    score: f64,
    log_probability: f64,
    /// This is the place in the pool of the hypothesis that is extended.
    of: usize,
    /// These are the parent and the token, or `None` for a hypothesis that had ended before.
    step: Option<(usize, u32)>,
}

impl Search {
    /// Starts a search that takes at most `limit` steps.
    pub fn new(beam: Beam, limit: usize) -> Self {
        Self { beam, pool: vec![Hypothesis::default()], steps: 0, limit, is_done: false }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Yields the hypotheses that the next step extends. A search that is not done has at least one.
    pub fn open(&self) -> impl Iterator<Item = &Hypothesis> {
        self.pool.iter().filter(|hypothesis| !hypothesis.so_far.has_ended)
    }

    /// Takes one step. `candidates` gives the likeliest tokens after each open hypothesis, by its place
    /// among them.
    pub fn advance<I: Iterator<Item = (u32, f32)>>(&mut self, candidates: impl Fn(usize) -> I) {
        let (mut extensions, mut parent) = (Vec::new(), 0);
        for (of, Hypothesis { so_far, .. }) in self.pool.iter().enumerate() {
            let mut extend = |cost: f64, counted: bool, step| {
                let log_probability = so_far.log_probability + cost;
                let length = so_far.tokens.len() + usize::from(counted);
                let score = self.beam.score(log_probability, length);
                extensions.push(Extension { score, log_probability, of, step });
            };
            // As published, the closing mark counts towards the length from the step after its own.
            if so_far.has_ended {
                extend(0.0, true, None);
                continue;
            }
            for (token, log_probability) in candidates(parent) {
                extend(log_probability.into(), token != END, Some((parent, token)));
            }
            parent += 1;
        }
        extensions.sort_by(|a, b| b.score.total_cmp(&a.score));
        extensions.truncate(self.beam.width);
        self.pool = extensions.iter().map(|extension| self.extended(extension)).collect();
        self.steps += 1;
        self.is_done = self.steps >= self.limit
            || self.open().next().is_none()
            || self.is_decided(extensions[0].score);
    }

    pub fn into_best(mut self) -> Translation {
        self.pool.swap_remove(0).so_far
    }

    fn extended(&self, &Extension { log_probability, of, step, .. }: &Extension) -> Hypothesis {
        let mut so_far = Translation { log_probability, ..self.pool[of].so_far.clone() };
        match step {
            Some((_, END)) => so_far.has_ended = true,
            Some((_, token)) => so_far.tokens.push(token),
            None => {}
        }
        Hypothesis { so_far, parent: step.map_or(0, |(parent, _)| parent) }
    }

    /// Returns whether further steps would leave the best in its place. One that has ended never loses
    /// score, and no other can gain more than the penalty of its greatest length gives it.
    fn is_decided(&self, best_score: f64) -> bool {
        let falls_short = |Hypothesis { so_far, .. }: &Hypothesis| {
            let longest = if so_far.has_ended { so_far.tokens.len() + 1 } else { self.limit };
            self.beam.score(so_far.log_probability, longest) < best_score
        };
        self.pool[0].so_far.has_ended && self.pool[1..].iter().all(falls_short)
    }
}
