use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::User;
use crate::server::{Reply, Server};

const FETCH: &str = "file lab/tiny config.json";
const CONTENTS: &str = "0123456789";
const MODEL: &str = ".cache/huggingface/hub/models--lab--tiny";
const COMMIT: &str = "X-Repo-Commit: c0ffee";
const SIZE: &str = "Content-Length: 10";

/// Serves a file whose ETag is only in the answer to HEAD.
fn mirror(get: impl Fn(&mut Reply) + Send + Sync + 'static) -> Server {
    Server::start(move |request, reply| match request.line.starts_with("HEAD") {
        true => _ = reply.head(200, &[COMMIT, "ETag: W/\"e7a9\"", SIZE]),
        false => get(reply),
    })
}

fn send_whole(reply: &mut Reply) {
    reply.whole(200, &[], CONTENTS);
}

fn user_of(server: &Server) -> User {
    let mut user = User::new();
    user.set("HF_ENDPOINT", &format!("{}/", server.url));
    user
}

#[track_caller]
fn assert_nothing_cached(user: &User) {
    let entries = walkdir::WalkDir::new(user.path(MODEL)).into_iter().flatten();
    let files = Vec::from_iter(entries.filter(|entry| !entry.file_type().is_dir()));
    assert!(files.is_empty(), "{files:?}");
}

#[test]
fn a_file_enters_the_cache_as_python_lays_it_out_and_is_fetched_once() {
    let server = mirror(send_whole);
    let user = user_of(&server);
    let (model, link) = (user.path(MODEL), user.path(MODEL).join("snapshots/c0ffee/config.json"));
    for _ in 0..2 {
        assert_eq!(user.call(FETCH).unwrap(), CONTENTS);
    }
    assert_eq!(fs::read_to_string(model.join("refs/main")).unwrap(), "c0ffee");
    assert_eq!(fs::read_link(&link).unwrap(), Path::new("../../blobs/e7a9"));
    assert_eq!(server.seen("").len(), 2);
    assert_eq!(server.seen("GET /lab/tiny/resolve/main/config.json").len(), 1);

    assert_eq!(user.call("file lab/tiny text/config.json").unwrap(), CONTENTS);
    assert_eq!(server.seen("GET").len(), 1);
    fs::remove_file(model.join("blobs/e7a9")).unwrap();
    assert_eq!(user.call(FETCH).unwrap(), CONTENTS);
}

#[test]
fn the_token_goes_only_to_the_endpoint() {
    let store = Server::start(|request, reply| match request.line.as_str() {
        "GET /first" => reply.whole(302, &["Location: /second"], ""),
        _ => send_whole(reply),
    });
    let location = format!("Location: {}/first", store.url);
    let linked = [COMMIT, "X-Linked-Etag: \"large\"", "X-Linked-Size: 10", "ETag: \"pointer\""];
    let hub = Server::start(move |request, reply| match request.line.contains("/renamed") {
        false => reply.whole(307, &["Location: /renamed"], ""),
        true => reply.whole(302, &[&linked[..], &[&location]].concat(), ""),
    });
    for (name, value, expected) in [
        ("UNUSED", "", "Bearer saved"),
        ("HF_TOKEN", "given", "Bearer given"),
        ("HF_TOKEN_PATH", "other", "Bearer named"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", ""),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0", "Bearer saved"),
        ("HF_HUB_CACHE", "", "Bearer saved"),
    ] {
        let mut user = user_of(&hub);
        user.write("moved/token", "saved\n");
        user.write("other", "named");
        assert_eq!(user.set("HF_HOME", "moved").set(name, value).call(FETCH).unwrap(), CONTENTS);
        assert!(user.path("moved/hub/models--lab--tiny/blobs/large").is_file());
        assert!(hub.seen("").iter().rev().take(4).all(|it| it.header("authorization") == expected));
    }
    assert_eq!(store.seen("GET").len(), 12);
    assert!(store.seen("").iter().all(|request| request.header("authorization").is_empty()));
}

#[test]
fn a_download_that_is_cut_off_or_refused_leaves_nothing() {
    let cases: [(fn(&mut Reply), _); 4] = [
        (|reply| _ = reply.head(200, &[SIZE]).send("01234"), "check the network"),
        (|reply| _ = reply.head(200, &[]).send("01234"), "5 bytes came of a file of 10"),
        (|reply| reply.whole(400, &[], CONTENTS), "HTTP error: 400"),
        (|reply| reply.whole(302, &["Location: /again"], ""), "too many redirects"),
    ];
    for (get, message) in cases {
        let user = user_of(&mirror(get));
        user.fails(FETCH, message);
        assert_nothing_cached(&user);
    }
}

#[test]
fn an_answer_that_cannot_be_filed_is_refused() {
    let cases: [(u16, &[&str], _); 6] = [
        (404, &[], "of `lab/tiny`: the hub has no such public model or file"),
        (401, &[], "check the spelling, and HF_TOKEN"),
        (200, &[COMMIT, SIZE], "no usable ETag"),
        (200, &[COMMIT, "ETag: \"../up\"", SIZE], "no usable ETag"),
        (200, &["X-Repo-Commit: ..", "ETag: a", SIZE], "no usable X-Repo-Commit"),
        (200, &[COMMIT, "ETag: a"], "does not give the file's size"),
    ];
    for (status, headers, message) in cases {
        let user = user_of(&Server::start(move |_, reply| _ = reply.head(status, headers)));
        user.fails(FETCH, message);
        assert_nothing_cached(&user);
    }
}

#[test]
fn a_stalled_download_ends_in_an_error() {
    let in_the_body = mirror(|reply| reply.head(200, &[SIZE]).send("01234").stall());
    for server in [in_the_body, Server::start(|_, reply| reply.stall())] {
        let mut user = user_of(&server);
        user.set("HF_HUB_DOWNLOAD_TIMEOUT", "2").fails("weights lab/tiny", "sent nothing for 2 s");
        assert_nothing_cached(&user);
        assert_eq!(server.seen("HEAD").len(), 1);
    }
}

#[test]
fn a_slow_download_may_outlast_the_timeout() {
    let mut user = user_of(&mirror(|reply| {
        reply.head(200, &[SIZE]);
        for digit in 0..10 {
            thread::sleep(Duration::from_millis(400));
            reply.send(&digit.to_string());
        }
    }));
    assert_eq!(user.set("HF_HUB_DOWNLOAD_TIMEOUT", "3").call(FETCH).unwrap(), CONTENTS);
}

#[test]
fn transient_faults_are_retried() {
    let count = AtomicUsize::new(0);
    let server = mirror(move |reply| match count.fetch_add(1, Ordering::Relaxed) {
        0 => reply.whole(503, &[], "later"),
        1 => {}
        _ => send_whole(reply),
    });
    assert_eq!(user_of(&server).call(FETCH).unwrap(), CONTENTS);
}

#[test]
fn weights_are_taken_in_the_form_that_the_hub_has() {
    let server = Server::start(|request, reply| match request.line.ends_with(".bin") {
        true => reply.whole(200, &[COMMIT, "ETag: a"], CONTENTS),
        false => reply.whole(404, &[], ""),
    });
    assert_eq!(user_of(&server).call("weights lab/tiny").unwrap(), CONTENTS);
}

#[test]
fn a_fault_in_one_form_of_weights_is_not_taken_for_its_absence() {
    for (faulty, requests) in [("model.safetensors", 1), ("pytorch_model.bin", 3)] {
        let server = Server::start(move |request, reply| {
            reply.whole(if request.line.ends_with(faulty) { 400 } else { 404 }, &[], "");
        });
        let message = format!("{faulty} of `lab/tiny`: HTTP error: 400");
        user_of(&server).fails("weights lab/tiny", &message);
        assert_eq!(server.seen("").len(), requests);
    }
}

#[test]
fn a_download_waits_for_the_process_that_has_the_lock() {
    let server = mirror(send_whole);
    let (user, lock) =
        (user_of(&server), ".cache/huggingface/hub/.locks/models--lab--tiny/e7a9.lock");
    user.write(lock, "");
    let lock = File::open(user.path(lock)).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let call = scope.spawn(|| user.call(FETCH));
        while server.seen("HEAD").is_empty() && !call.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(300));
        user.write(&format!("{MODEL}/blobs/e7a9"), "the other's");
        lock.unlock().unwrap();
        assert_eq!(call.join().unwrap().unwrap(), "the other's");
    });
    assert!(server.seen("GET").is_empty());
}

#[test]
fn a_proxy_is_used() {
    let (proxy, hub) = (mirror(send_whole), Server::start(|_, reply| reply.whole(404, &[], "")));
    let mut user = user_of(&hub);
    assert_eq!(user.set("HTTP_PROXY", &proxy.url).call(FETCH).unwrap(), CONTENTS);
    user.set("NO_PROXY", "127.0.0.1").fails("file lab/tiny vocab.txt", "no such public model");
}
