//! Downloads one file of a model's main branch into the cache.
//!
//! A HEAD request tells the file's commit, ETag and size, which some mirrors give in no other answer.
//! A GET request then fetches the file, unless the cache has a blob of that ETag.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, iter, thread};

use indicatif::{ProgressBar, ProgressStyle};
use reqwest::blocking::{Client, Response};
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode, Url, redirect};

use super::cache::{self, CachedModel};
use super::{Fault, is_on};
use crate::storage::drafts::Draft;

const BAR: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";
const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// A server may be silent for this many seconds, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const DEFAULT_SILENCE: u32 = 60;
const MOST_REDIRECTS: usize = 10;
/// A request that fails for a transient reason is sent again after each of these pauses.
const PAUSES_MS: [u64; 5] = [100, 200, 400, 800, 1600];
const BUFFER_BYTES: usize = 256 << 10;

type Result<T> = std::result::Result<T, Fault>;

/// Returns the file's path in the cache. A blob enters the cache whole or not at all.
pub(super) fn download(name: &str, file: &str) -> Result<PathBuf> {
    let (hub, cached) = (Hub::new(name, file)?, CachedModel::new(&cache::root(), name));
    let Version { commit, etag, size } = hub.version()?;
    let (_lock, blob) = (cached.lock(&etag), cached.blob(&etag));
    if !blob.is_file() {
        let style =
            ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(0).with_style(style).with_message(format!("{name}/{file}"));
        let fetched = hub.fetch(&blob, size, &bar);
        bar.finish_and_clear();
        fetched?;
    }
    cached.add(&commit, file, &etag).map_err(unwritable)
}

/// Asks the hub for one file.
struct Hub {
    client: Client,
    url: Url,
    /// Only the scheme, host and port of `url` get this.
    authorization: Option<HeaderValue>,
    silence: Duration,
}

struct Version {
    commit: String,
    etag: String,
    size: Option<u64>,
}

impl Hub {
    fn new(name: &str, file: &str) -> Result<Self> {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| DEFAULT_ENDPOINT.to_owned());
        let url = file_url(&endpoint, name, file).ok_or_else(|| {
            Fault::Other(format!("HF_ENDPOINT must be a URL such as {DEFAULT_ENDPOINT}"))
        })?;
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_SILENCE);
        let silence = Duration::from_secs(seconds.into());
        let client = Client::builder()
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // The blocking client applies this to each read, not to the whole download.
            .timeout(silence)
            .build()
            .map_err(|error| Fault::Network(format!("{} ({})", cause(&error), origin(&url))))?;
        let authorization = token().and_then(|token| format!("Bearer {token}").parse().ok());
        Ok(Self { client, url, authorization, silence })
    }

    fn version(&self) -> Result<Version> {
        // The hub describes a large file in its redirect to the server that has it.
        let answer = self.follow(Method::HEAD, |answer| {
            text(answer, "x-linked-etag").or(text(answer, "etag")).is_some()
                && text(answer, "x-repo-commit").is_some()
        })?;
        let etag = text(&answer, "x-linked-etag").or(text(&answer, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        // Both become names of files.
        let checked = |value: Option<&str>, header| {
            let name = value.filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
            let fault = || format!("{} gives no usable {header} header", origin(answer.url()));
            name.map(str::to_owned).ok_or_else(|| Fault::Other(fault()))
        };
        let length = text(&answer, "content-length").filter(|_| answer.status().is_success());
        let size = text(&answer, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Version {
            etag: checked(etag, "ETag")?,
            commit: checked(text(&answer, "x-repo-commit"), "X-Repo-Commit")?,
            // Some servers give the length of this answer's own empty body.
            size: size.filter(|&size| size > 0),
        })
    }

    fn fetch(&self, blob: &Path, size: Option<u64>, bar: &ProgressBar) -> Result<()> {
        let mut answer = self.follow(Method::GET, |_| false)?;
        let (url, size) = (answer.url().clone(), size.or(answer.content_length()));
        let has_end_mark = answer.version() >= reqwest::Version::HTTP_2
            || text(&answer, "transfer-encoding").is_some_and(|it| it.ends_with("chunked"));
        if size.is_none() && !has_end_mark {
            let problem = "does not give the file's size, so a part could pass for the whole";
            return Err(Fault::Other(format!("{} {problem}", origin(&url))));
        }
        bar.set_length(size.unwrap_or(0));
        let draft = Draft::of(blob).map_err(unwritable)?;
        let mut file = File::create(draft.path()).map_err(unwritable)?;
        let (mut buffer, mut received) = (vec![0; BUFFER_BYTES], 0);
        while let count @ 1.. =
            answer.read(&mut buffer).map_err(|error| self.broke(&error, &url))?
        {
            file.write_all(&buffer[..count]).map_err(unwritable)?;
            received += count as u64;
            bar.set_position(received);
        }
        if let Some(size) = size.filter(|&size| size != received) {
            let problem = format!("{received} bytes came of a file of {size} ({})", origin(&url));
            return Err(Fault::Network(problem));
        }
        draft.finish().map_err(unwritable)
    }

    /// Follows redirects to a success, or to one that leaves its server and `is_enough`.
    fn follow(&self, method: Method, is_enough: fn(&Response) -> bool) -> Result<Response> {
        let mut url = self.url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let answer = self.send(&method, &url)?;
            let location = text(&answer, "location").and_then(|location| url.join(location).ok());
            match (answer.status().as_u16(), location) {
                (200, _) => return Ok(answer),
                (300..=399, Some(next)) if next.origin() != url.origin() && is_enough(&answer) => {
                    return Ok(answer);
                }
                (300..=399, Some(next)) => url = next,
                (401 | 403 | 404, _) if method == Method::HEAD => return Err(Fault::Absent),
                (401 | 403 | 404, _) if url.origin() == self.url.origin() => {
                    return Err(Fault::Absent);
                }
                _ => {
                    let problem = format!("HTTP error: {} ({})", answer.status(), origin(&url));
                    return Err(Fault::Other(problem));
                }
            }
        }
        Err(Fault::Network(format!("too many redirects ({})", origin(&url))))
    }

    fn send(&self, method: &Method, url: &Url) -> Result<Response> {
        let mut headers = HeaderMap::new();
        // A compressed answer would not have the file's size.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let authorization =
            self.authorization.clone().filter(|_| url.origin() == self.url.origin());
        headers.extend(authorization.map(|value| (header::AUTHORIZATION, value)));
        let mut pauses = PAUSES_MS.into_iter();
        loop {
            let sent =
                self.client.request(method.clone(), url.clone()).headers(headers.clone()).send();
            let is_transient = match &sent {
                Ok(answer) => is_transient(answer.status()),
                Err(error) => error.is_request() && !error.is_timeout(),
            };
            match pauses.next().filter(|_| is_transient) {
                Some(pause) => thread::sleep(Duration::from_millis(pause)),
                None => return sent.map_err(|error| self.unanswered(&error, url)),
            }
        }
    }

    fn broke(&self, error: &io::Error, url: &Url) -> Fault {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(error) => self.unanswered(error, url),
            None => Fault::Network(format!("{} ({})", cause(error), origin(url))),
        }
    }

    fn unanswered(&self, error: &reqwest::Error, url: &Url) -> Fault {
        let (server, seconds) = (origin(url), self.silence.as_secs());
        Fault::Network(match error.is_timeout() {
            true => format!("{server} sent nothing for {seconds} s (HF_HUB_DOWNLOAD_TIMEOUT)"),
            false => format!("{} ({server})", cause(error)),
        })
    }
}

fn file_url(endpoint: &str, name: &str, file: &str) -> Option<Url> {
    let url = format!("{}/{name}/resolve/main", endpoint.trim_end_matches('/'));
    let mut url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    url.path_segments_mut().ok()?.extend(file.split('/'));
    Some(url)
}

fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let files = cache::path_in("HF_TOKEN_PATH").into_iter().chain([cache::home().join("token")]);
    let saved = files.filter_map(|file| fs::read_to_string(file).ok());
    let tokens = env::var("HF_TOKEN").into_iter().chain(saved);
    tokens.map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
}

fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

fn text<'a>(answer: &'a Response, header: &str) -> Option<&'a str> {
    answer.headers().get(header)?.to_str().ok()
}

/// Names a server. The rest of a URL may hold a password or a signature.
fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn cause(error: &(dyn Error + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

fn unwritable(error: io::Error) -> Fault {
    let cache = cache::root();
    Fault::Other(format!("cannot write in {}: {error}; make room, or set HF_HOME", cache.display()))
}
