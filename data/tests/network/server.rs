//! Serves HTTP on loopback, with one request for each connection.
#![allow(dead_code, reason = "the tests of each feature use a part")]

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Server {
    pub url: String,
    seen: Arc<Mutex<Vec<Arc<Request>>>>,
}

pub struct Request {
    /// This is the method and the target, as in `GET /a?b`.
    pub line: String,
    headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

/// The connection closes when this is dropped.
pub struct Reply(TcpStream);

impl Server {
    pub fn start(answer: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, seen: Arc::default() };
        let (seen, answer) = (Arc::clone(&server.seen), Arc::new(answer));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (seen, answer) = (Arc::clone(&seen), Arc::clone(&answer));
                thread::spawn(move || {
                    let Some(request) = Request::read(&stream).map(Arc::new) else { return };
                    seen.lock().unwrap().push(Arc::clone(&request));
                    answer(&request, &mut Reply(stream));
                });
            }
        });
        server
    }

    /// Returns the requests so far whose line begins with `start`.
    pub fn seen(&self, start: &str) -> Vec<Arc<Request>> {
        self.seen.lock().unwrap().iter().filter(|it| it.line.starts_with(start)).cloned().collect()
    }
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = reader.by_ref().lines().map_while(Result::ok);
        let line = lines.next()?.rsplit_once(' ')?.0.to_owned();
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let mut request = Self { line, headers: lines.map_while(header).collect(), body: vec![] };
        request.body = vec![0; request.header("content-length").parse().unwrap_or(0)];
        reader.read_exact(&mut request.body).ok().map(|()| request)
    }

    /// An absent header is empty.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

impl Reply {
    pub fn head(&mut self, status: u16, headers: &[&str]) -> &mut Self {
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        self.send(&format!("HTTP/1.1 {status} \r\nConnection: close\r\n{headers}\r\n"))
    }

    pub fn whole(&mut self, status: u16, headers: &[&str], body: &str) {
        let length = format!("Content-Length: {}", body.len());
        self.head(status, &[headers, &[&length]].concat()).send(body);
    }

    pub fn send(&mut self, text: &str) -> &mut Self {
        // The client may have given up.
        let _ = self.0.write_all(text.as_bytes());
        self
    }

    /// Stays silent until the client hangs up.
    pub fn stall(&mut self) {
        let _ = self.0.read(&mut [0]);
    }
}
