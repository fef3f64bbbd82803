//! Turns a panic on a device's thread into an error, so that it is reported once.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, Result};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs `body`. The panic hook stays as it was for all other code, and also for `body` if
/// `RUST_BACKTRACE` is `full`.
pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = panic::take_hook();
        let backtraces = std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value == "full");
        panic::set_hook(Box::new(move |info| {
            // A thread that is ending may have no `LOCATION` any more.
            if CATCHING.get() {
                LOCATION.set(info.location().map(ToString::to_string));
            }
            if backtraces || !CATCHING.get() {
                previous(info);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    CATCHING.set(outer);
    result.unwrap_or_else(|payload| {
        if let Some(error) = payload.downcast_ref::<Error>() {
            return Err(error.clone());
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::Failed(match libtorch_message(text) {
            Some(message) => message.to_owned(),
            None => format!("panic at {}: {text}", LOCATION.take().unwrap_or_default()),
        }))
    })
}

/// Leaves for the nearest [`catching`], which fails with just this reason.
pub fn give_up(reason: &str) -> ! {
    panic::resume_unwind(Box::new(Error::Failed(reason.to_owned())))
}

/// tch's plain methods panic with a debug print of libtorch's error and its C++ stack.
fn libtorch_message(panic_text: &str) -> Option<&str> {
    let (_, message) = panic_text.split_once("value: Torch(\"")?;
    Some(message.split("\\nException raised from").next()?.trim_end_matches("\")"))
}
