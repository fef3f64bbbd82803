//! The named schedules, as rules for the one list scheduler in `order`.
//!
//! With three devices and four micro-batches (a digit is a forward pass; `a` to `d` are input
//! backwards, and `A` to `D` weight backwards):
//!
//! ```text
//! gpipe         0123......aAbBcCdD      1f1b   012....aA3bB.cC.dD
//!               .0123...aAbBcCdD..             .01..aA2bB3cC.dD..
//!               ..0123aAbBcCdD....             ..0aA1bB2cC3dD....
//!
//! zero-bubble   012..aA3bBcCdD
//!               .01.a2bA3cBdCD
//!               ..0a1b2cA3dBCD
//! ```

use super::layout::Layout;

/// A schedule is the order in which devices work through an update's micro-batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// The planner takes whichever order is fastest in the simulator and fits the budgets: one of those
    /// below, or one that also fills idle time with recomputation and further forward passes.
    #[default]
    Auto,
    /// All forward passes run first, and then all backward passes.
    GPipe,
    /// Once the pipeline is full, one forward pass runs for each backward pass.
    OneForwardOneBackward,
    /// This is 1F1B with the weight gradients left for moments when a device would be idle.
    ZeroBubble,
}

#[derive(Debug, Clone, Copy)]
pub struct Policy {
    /// A stage may have this many micro-batches in flight, as a multiple of its depth. With `None` it
    /// may have all of them, and a device runs nothing backward until its forward passes are done.
    pub lead: Option<usize>,
    /// This says whether a forward pass goes first when a backward pass is ready too.
    pub prefers_forward: bool,
    pub defers_weights: bool,
    /// This says whether a stage may recompute before the gradient it waits for has come.
    pub recomputes_early: bool,
}

impl Policy {
    /// Returns whether every micro-batch runs forward before any runs backward.
    pub fn holds_all(self, layout: &Layout) -> bool {
        self.lead.is_none() || layout.graph.barrier().is_some()
    }
}

impl Schedule {
    /// Returns the policy to try when there is time for no more.
    pub(super) fn likeliest_policy(self) -> Policy {
        match self {
            Self::Auto => Policy { recomputes_early: true, ..Self::ZeroBubble.likeliest_policy() },
            named => named.policies()[0],
        }
    }
    /// Returns the policies to try, of which the planner keeps the fastest. Of equally fast ones it
    /// keeps the first, so those that hold less memory come first.
    pub(super) fn policies(self) -> Vec<Policy> {
        let in_step = Policy {
            lead: Some(1),
            prefers_forward: true,
            defers_weights: false,
            recomputes_early: false,
        };
        let either_preference =
            |policy| [true, false].map(|prefers_forward| Policy { prefers_forward, ..policy });
        match self {
            Self::GPipe => vec![Policy { lead: None, ..in_step }],
            Self::OneForwardOneBackward => vec![in_step],
            Self::ZeroBubble => {
                either_preference(Policy { defers_weights: true, ..in_step }).into()
            }
            Self::Auto => {
                let filling = |lead| Policy {
                    lead: Some(lead),
                    defers_weights: true,
                    recomputes_early: true,
                    ..in_step
                };
                let mut policies = Self::OneForwardOneBackward.policies();
                policies.extend(Self::ZeroBubble.policies());
                policies.extend([1, 2].map(filling).into_iter().flat_map(either_preference));
                policies.extend(Self::GPipe.policies());
                policies
            }
        }
    }
}
