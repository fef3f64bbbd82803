use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// This is the result of a runtime call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// This is what a layer may fail with.
pub type LayerError = Box<dyn std::error::Error + Send + Sync>;

/// An error says why a runtime call failed.
#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The model, the split or an input is wrong. Nothing ran.
    #[error("{0}")]
    Invalid(String),
    /// No allowed plan fits the budgets. The figures are those of the closest one.
    #[error("logical device {device} needs {needed} bytes of temporary memory and has {budget}")]
    DoesNotFit {
        /// This is the logical device that lacks the most.
        device: usize,
        /// This is that device's predicted peak, in bytes.
        needed: u64,
        /// This is that device's budget, in bytes.
        budget: u64,
    },
    /// A file could not be read or written.
    #[error("{}: {reason}", path.display())]
    File {
        /// This is the file's path.
        path: PathBuf,
        /// This says what went wrong with the file.
        reason: String,
    },
    /// A checkpoint's file is missing, cut short or changed. One that may be whole, but that cannot
    /// be read now or by this version, gives [`Self::File`].
    #[error("{}: {reason}", path.display())]
    Damaged {
        /// This is the file's path.
        path: PathBuf,
        /// This says what is wrong with the file.
        reason: String,
    },
    /// A device failed while running. The update in progress was applied nowhere.
    #[error("{0}")]
    Failed(String),
    /// Another process of the process group has died, stalled or left.
    #[error("rank {rank} {how}")]
    Lost {
        /// This is the rank of the lost process.
        rank: usize,
        /// This says what became of the process.
        how: String,
    },
}

/// Every error about an infinity or a NaN contains these words.
pub(crate) const NOT_FINITE: &str = "not finite";

impl Error {
    pub(crate) fn no_thread(owner: &str, cause: &std::io::Error) -> Self {
        Self::Failed(format!(
            "the system refused a thread for {owner} ({cause}). Use fewer devices, or raise the \
             limit on threads (`ulimit -u`, or a container's limit on processes)"
        ))
    }

    /// Returns whether values or gradients were not finite, so that the weights may have diverged.
    pub fn is_not_finite(&self) -> bool {
        matches!(self, Self::Failed(reason) if reason.contains(NOT_FINITE))
    }

    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Returns an error's first line, without tch's prefix or the C++ stack that libtorch appends.
pub(crate) fn first_line(error: &impl ToString) -> String {
    let text = error.to_string();
    text.trim_start_matches("Internal torch error: ").lines().next().unwrap_or_default().to_owned()
}

/// Returns in one line why a transfer failed.
pub(crate) fn cause(error: &impl ToString) -> String {
    let (text, first) = (error.to_string(), first_line(error));
    // libtorch 2.16 has what failed in the first line, and NCCL's own words after this.
    if let Some((what, why)) = text.split_once("NCCL Last Error:") {
        return format!(
            "{}. Last error: {}",
            first_line(&what).trim_end(),
            first_line(&why.trim())
        );
    }
    if first.starts_with("NCCL error") {
        // The first line has the place in libtorch's source, and the cause comes after it.
        let lines =
            text.lines().skip(1).take_while(|line| !line.starts_with("Exception raised from"));
        let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
        return if words.is_empty() { first } else { words.join(" ") };
    }
    // Gloo starts with the place in its source, in brackets, and ends with advice.
    match first.strip_prefix('[').and_then(|rest| rest.split_once("] ")) {
        Some((_, rest)) => rest.split(". ").next().unwrap_or_default().to_owned(),
        None => first,
    }
}

/// Returns the error in one line, if memory has run out.
pub(crate) fn out_of_memory(error: &Error) -> Option<String> {
    let line = Some(first_line(error)).filter(|line| line.contains("out of memory"))?;
    // NCCL's message ends with the cause.
    if line.contains("Last error:") {
        return Some(line);
    }
    // CUDA's message goes on about its allocator's settings.
    Some(line.split(". ").take(3).collect::<Vec<_>>().join(". ").trim_end_matches('.').to_owned())
}

/// Rewrites an out-of-memory error of `device` as one line that says what to change. Any other error is
/// returned as it is.
pub(crate) fn with_memory_advice(error: Error, device: &str) -> Error {
    let Some(facts) = out_of_memory(&error) else { return error };
    let place =
        if facts.contains(&format!("on {device}")) { String::new() } else { format!("{device}: ") };
    Error::Failed(format!(
        "{place}{facts}. Give the pipeline less memory to plan with (`device_memory`, or that device's \
  `available_memory_proportion`), make the micro-batches smaller, or use more devices"
    ))
}
