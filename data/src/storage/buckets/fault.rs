//! Explains a client's errors in the user's terms.
//!
//! Of a server's answer only the status and the error's code are kept. The rest may repeat the
//! request, with its key's id and token.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};

use object_store::client::HttpError;

use super::connect::Connection;
use crate::storage::Provider;

/// The status follows this in an error's text. It is read from there, since the library's type is
/// private.
const BEFORE_STATUS: &str = "non-2xx status code: ";
const BARE_REDIRECT: &str = "redirect without LOCATION";

static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

/// Tells whether this process has given up on a server that failed. An error is then no fault of the
/// user's input, whichever file it names.
pub fn has_given_up() -> bool {
    HAS_GIVEN_UP.load(Ordering::Relaxed)
}

/// Returns the code of the error in a server's answer, such as `NoSuchKey`.
pub(super) fn code(error: &object_store::Error) -> Option<String> {
    let text = error.to_string();
    let (code, _) = text.split_once("<Code>")?.1.split_once("</Code>")?;
    code.bytes().all(|byte| byte.is_ascii_alphanumeric()).then(|| code.to_owned())
}

/// Tells whether the connection failed, or the server asks for patience. S3 may do that with the
/// status 200.
pub(super) fn is_transient(error: &object_store::Error) -> bool {
    causes(error).any(|cause| cause.is::<HttpError>())
        || matches!(status(error), Some(408 | 429 | 500..))
        || matches!(code(error).as_deref(), Some("InternalError" | "SlowDown"))
}

fn status(error: &object_store::Error) -> Option<u16> {
    error.to_string().split_once(BEFORE_STATUS)?.1.get(..3)?.parse().ok()
}

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &dyn Error), |&cause| cause.source())
}

/// Turns a client's error into a message for the user. The kind is `NotFound` only if the server
/// itself says that the object is absent. A gateway's bare 404, or a bucket that has gone, must not
/// pass for a missing file.
pub(super) fn explain(error: &object_store::Error, connection: &Connection) -> io::Error {
    let Connection { provider, bucket, server, credentials, retry } = connection;
    let (text, code, block) = (error.to_string(), code(error), provider.block());
    let status = status(error);
    let answer = match (status, &code) {
        (Some(status), Some(code)) => format!("{status} {code}"),
        (Some(status), None) => format!("status {status}"),
        (None, Some(code)) => code.clone(),
        (None, None) => causes(error).last().map(ToString::to_string).unwrap_or_default(),
    };
    let is_elsewhere = *provider == Provider::S3
        && (text.contains(BARE_REDIRECT)
            || code.as_deref() == Some("AuthorizationHeaderMalformed"));
    let (kind, message) = match (status, code.as_deref()) {
        (_, Some("NoSuchKey")) => (ErrorKind::NotFound, "no such file".to_owned()),
        (_, Some("NoSuchBucket")) => (
            ErrorKind::InvalidInput,
            format!("{server} has no bucket `{bucket}`. Check the name, or create the bucket"),
        ),
        _ if is_elsewhere => (
            ErrorKind::InvalidInput,
            format!("the bucket `{bucket}` is in another region. Set `s3.region` or AWS_REGION"),
        ),
        (Some(401 | 403), _) | (_, Some("ExpiredToken" | "InvalidToken")) => (
            ErrorKind::PermissionDenied,
            format!(
                "{server} refuses {credentials} ({answer}). Check that the credentials are right, \
                 have not expired, and allow this in the bucket `{bucket}`"
            ),
        ),
        _ if is_transient(error) => {
            let seconds = retry.as_secs();
            let message = format!(
                "{server} is out of reach ({answer}). Check the server and the network; \
                 `{block}.retry_seconds` ({seconds}) is how long Baton waits for it"
            );
            (ErrorKind::NotConnected, message)
        }
        _ => (ErrorKind::Other, format!("{server} gave an unexpected answer ({answer})")),
    };
    HAS_GIVEN_UP
        .fetch_or(matches!(kind, ErrorKind::NotConnected | ErrorKind::Other), Ordering::Relaxed);
    io::Error::new(kind, message)
}
