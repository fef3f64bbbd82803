use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::server::{Reply, Request, Server};
use crate::{User, large};

const READ: &str = "read s3://lab/a";
const KEYS: &str = "aws_access_key_id = saved\naws_secret_access_key = hidden\n";

/// Answers as a bucket in which every object is `text`.
fn bucket(request: &Request, reply: &mut Reply) {
    let headers = ["ETag: \"e\"", "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT"];
    match request.line.split_once(' ').unwrap() {
        ("GET", _) => {
            reply.whole(206, &[headers[0], headers[1], "Content-Range: bytes 0-3/4"], "text")
        }
        ("POST", target) if target.contains("?uploads") => {
            reply.whole(200, &[], "<Result><UploadId>one</UploadId></Result>");
        }
        ("POST", _) => reply.whole(200, &[], "<Result><ETag>e</ETag></Result>"),
        _ => reply.whole(200, &[&format!("ETag: from{}", request.body.first().unwrap_or(&0))], ""),
    }
}

fn user_of(server: &Server) -> User {
    let mut user = User::new();
    user.set("AWS_ENDPOINT_URL", &server.url).set("GOOGLE_BASE_URL", &server.url);
    user
}

fn with_keys(mut user: User) -> User {
    user.set("AWS_ACCESS_KEY_ID", "exported").set("AWS_SECRET_ACCESS_KEY", "hidden");
    user
}

/// Reads an object, and returns the id and the region with which that server was asked.
fn signer(user: &User, server: &Server) -> String {
    let before = server.seen("").len();
    assert_eq!(user.call(READ).unwrap(), "text");
    let request = &server.seen("")[before];
    let scope = request.header("authorization").split_once("Credential=").unwrap().1;
    let parts = Vec::from_iter(scope.split('/'));
    format!("{} {}", parts[0], parts[2])
}

#[test]
fn a_profile_gives_its_region_and_keys() {
    let server = Server::start(bucket);
    let mut user = user_of(&server);
    user.write(".aws/credentials", &format!("[default]\n{KEYS}"));
    assert_eq!(signer(&user, &server), "saved us-east-1");
    let config = format!(
        "[default]\ns3 =\n  region = nested\n# region = old\nregion = eu-west-1\n\
         [profile \"lab\"]\nregion=ap-south-1\n{}[lab]\nregion = no-profile\n",
        KEYS.replace("saved", "configured")
    );
    user.write(".aws/config", &config);
    assert_eq!(signer(&user, &server), "saved eu-west-1");
    assert_eq!(signer(user.set("AWS_PROFILE", "lab"), &server), "configured ap-south-1");
    user = with_keys(user);
    assert_eq!(signer(&user, &server), "exported ap-south-1");
    assert_eq!(signer(user.set("AWS_CONFIG_FILE", "absent"), &server), "exported us-east-1");
    assert_eq!(signer(user.set("AWS_REGION", "us-west-2"), &server), "exported us-west-2");
}

/// The proxy keeps a request on loopback even if the profile's endpoint is overlooked.
#[test]
fn a_profile_gives_its_endpoint() {
    let [general, of_s3, of_variable, proxy] = [(); 4].map(|()| Server::start(bucket));
    let mut user = with_keys(User::new());
    user.set("HTTPS_PROXY", &proxy.url);
    let config = format!("[default]\nendpoint_url = {}\n", general.url);
    user.write(".aws/config", &config);
    signer(&user, &general);
    let services = format!("[services own]\ns3 =\n  endpoint_url = {}\n", of_s3.url);
    user.write(".aws/config", &format!("{config}services = own\n{services}"));
    signer(&user, &of_s3);
    user.write(".aws/config", "[default]\nendpoint_url = http://me:hidden@127.0.0.1\n");
    assert!(!user.fails(READ, "endpoint_url in the AWS profile [default]").contains("hidden"));
    signer(user.set("AWS_ENDPOINT_URL", &of_variable.url), &of_variable);
}

#[test]
fn a_profile_that_fetches_its_keys_is_named_with_the_command_that_exports_them() {
    let server = Server::start(bucket);
    let command = r#"eval "$(aws configure export-credentials --profile lab --format env)""#;
    for key in ["role_arn", "credential_process", "sso_session"] {
        let mut user = user_of(&server);
        user.write(".aws/credentials", &format!("[default]\n{KEYS}"));
        user.write(".aws/config", &format!("[profile lab]\nregion = eu-west-1\n{key} = hidden\n"));
        let message = user.set("AWS_PROFILE", "lab").fails(READ, command);
        assert!(message.contains(key) && !message.contains("hidden"), "{message}");
        user = with_keys(user);
        assert_eq!(signer(&user, &server), "exported eu-west-1");
        user.set("PROFILE", "lab").fails(READ, "leave out `s3.profile`");
    }
}

#[test]
fn a_google_file_without_a_key_is_named_and_a_token_stands_in() {
    let server = Server::start(bucket);
    for kind in ["external_account", "impersonated_service_account"] {
        let mut user = user_of(&server);
        let text = format!(r#"{{"type": "{kind}", "source": {{"type": "authorized_user"}}}}"#);
        user.write("my key.json", &text);
        user.set("GOOGLE_APPLICATION_CREDENTIALS", "my key.json");
        let command = "export GOOGLE_OAUTH_ACCESS_TOKEN=$(GOOGLE_APPLICATION_CREDENTIALS='my key.json' \
            gcloud auth application-default print-access-token)";
        assert!(user.fails("read gs://lab/a", command).contains(kind));
        user.set("GOOGLE_OAUTH_ACCESS_TOKEN", kind);
        assert_eq!(user.call("read gs://lab/a").unwrap(), "text");
        assert_eq!(
            server.seen("").pop().unwrap().header("authorization"),
            format!("Bearer {kind}")
        );
    }
}

#[test]
fn a_request_is_signed_anew_while_it_is_retried() {
    let first_signatures = Mutex::new(HashMap::<String, String>::new());
    let server = Server::start(move |request, reply| {
        let signature = request.header("authorization");
        let mut first = first_signatures.lock().unwrap();
        let is_first = first.entry(request.line.clone()).or_insert(signature.into()) == signature;
        drop(first);
        match is_first && !request.line.starts_with("POST") {
            true => reply.whole(503, &[], ""),
            false => bucket(request, reply),
        }
    });
    let mut user = with_keys(user_of(&server));
    user.set("RETRY_SECONDS", "12");
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(user.call(READ).unwrap(), "text"));
        user.call("write s3://lab/a").unwrap();
    });
    let part = |number| server.seen(&format!("PUT /lab/a?partNumber={number}")).pop().unwrap();
    assert!([1, 2, 3].map(|number| part(number).body.clone()).concat() == large());
    let list = String::from_utf8(server.seen("POST").pop().unwrap().body.clone()).unwrap();
    assert!(
        ["from0", "from8", "from16"].map(|etag| list.find(etag).unwrap()).is_sorted(),
        "{list}"
    );
    assert!(server.seen("DELETE").is_empty());
}

#[test]
fn retries_end_when_their_time_is_over() {
    let mut user = with_keys(user_of(&Server::start(|_, reply| reply.whole(503, &[], ""))));
    let start = Instant::now();
    user.set("RETRY_SECONDS", "2").fails(READ, "is out of reach (status 503)");
    assert!(start.elapsed() >= Duration::from_secs(2));
}

#[test]
fn an_upload_that_is_refused_is_aborted() {
    let server = Server::start(|request, reply| match request.line.contains("partNumber=2") {
        true => reply.whole(403, &[], ""),
        false => bucket(request, reply),
    });
    with_keys(user_of(&server)).fails("write s3://lab/a", "refuses the credentials");
    assert_eq!([server.seen("POST").len(), server.seen("DELETE").len()], [1, 1]);
}
