//! Turns a panic on a device's thread into an error, so that it is reported once.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, Result};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Installs, once for the whole process, a hook that notes where a panic inside [`catching`] was. The
/// previous hook still runs for all other panics, and also for those if `RUST_BACKTRACE` is `full`.
pub fn install_hook() {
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
}

/// Runs `body`, and turns a panic in it into an error. The error says where the panic was only if
/// [`install_hook`] has been called.
pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    CATCHING.set(outer);
    result.unwrap_or_else(|payload| {
        if let Some(error) = payload.downcast_ref::<Error>() {
            return Err(error.clone());
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let place = LOCATION.take().map(|location| format!(" at {location}")).unwrap_or_default();
        let plain = || format!("panic{place}: {text}");
        Err(Error::Failed(libtorch_message(text).map_or_else(plain, str::to_owned)))
    })
}

/// Unwinds to the nearest [`catching`], which fails with just this reason.
pub fn give_up(reason: &str) -> ! {
    panic::resume_unwind(Box::new(Error::Failed(reason.to_owned())))
}

/// Picks libtorch's message out of a panic's text. tch's plain methods panic with a debug print of
/// libtorch's error and its C++ stack.
fn libtorch_message(panic_text: &str) -> Option<&str> {
    let (_, message) = panic_text.split_once("value: Torch(\"")?;
    Some(message.split("\\nException raised from").next()?.trim_end_matches("\")"))
}
