//! A small HTTP client for the tests. It speaks HTTP/1.0, so that an answer is simply everything until the
//! connection ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::harness::*;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) address: String,
    headers: String,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    head: String,
    pub(crate) body: Value,
}

pub(crate) struct Stream(BufReader<TcpStream>);

impl Api {
    /// A client of one server, with no token yet.
    pub(crate) fn of(cluster: &Cluster, server: u64) -> Self {
        let status = cluster.json("status");
        let (_, address) =
            status["servers"][server as usize - 1]["url"].as_str().unwrap().split_once("://").unwrap();
        Self { address: address.into(), headers: String::new() }
    }

    pub(crate) fn with(&self, header: &str) -> Self {
        Self { headers: format!("{}{header}\r\n", self.headers), ..self.clone() }
    }

    pub(crate) fn holding(&self, token: &str) -> Self {
        self.with(&format!("Authorization: Bearer {token}"))
    }

    pub(crate) fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        socket
    }

    fn begin<S: Read + Write>(&self, mut over: S, request: &str, body: &str) -> (Answer, BufReader<S>) {
        let text =
            format!("{request} HTTP/1.0\r\n{}Content-Length: {}\r\n\r\n{body}", self.headers, body.len());
        over.write_all(text.as_bytes()).unwrap();
        let mut reader = BufReader::new(over);
        let mut head = String::new();
        while reader.read_line(&mut head).unwrap() > 2 {}
        let status = head.split(' ').nth(1).and_then(|status| status.parse().ok()).unwrap();
        (Answer { status, head, body: Value::Null }, reader)
    }

    pub(crate) fn send_over(&self, over: impl Read + Write, request: &str, body: &str) -> Answer {
        let (answer, reader) = self.begin(over, request, body);
        let text = std::io::read_to_string(reader).unwrap();
        Answer { body: serde_json::from_str(&text).unwrap_or(text.into()), ..answer }
    }

    /// Sends a request, such as `"GET /v1/jobs"`, and returns the whole answer.
    pub(crate) fn send(&self, request: &str, body: impl ToString) -> Answer {
        self.send_over(self.connect(), request, &body.to_string())
    }

    pub(crate) fn ask(&self, request: &str) -> Answer {
        self.send(request, "")
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.ask(&format!("GET {path}")).expect(200)
    }

    #[track_caller]
    pub(crate) fn submit(&self, job: Value) -> u64 {
        self.send("POST /v1/jobs", job).expect(201)["id"].as_u64().unwrap()
    }

    /// Fetches every page of a listing, and returns all the items. The path must already have a query string.
    #[track_caller]
    pub(crate) fn pages(&self, path: &str) -> Vec<Vec<Value>> {
        let mut pages = Vec::new();
        let mut after = String::new();
        loop {
            let page = self.get(&format!("{path}{after}"));
            pages.push(page["items"].as_array().unwrap().clone());
            let Some(next) = page["next"].as_str() else { return pages };
            after = format!("&after={next}");
        }
    }

    #[track_caller]
    pub(crate) fn follow(&self) -> Stream {
        let (answer, reader) = self.begin(self.connect(), "GET /v1/events/stream", "");
        assert_eq!(answer.header("content-type"), "text/event-stream", "{answer:?}");
        Stream(reader)
    }
}

impl Answer {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        self.body
    }

    #[track_caller]
    pub(crate) fn problem(&self, status: u16, detail: &str) {
        let is_problem =
            self.header("content-type") == "application/problem+json" && self.body["status"] == status;
        let says = self.body["detail"].as_str().is_some_and(|shown| shown.contains(detail));
        assert!(self.status == status && is_problem && says, "expected {status} and {detail:?}: {self:?}");
    }
}

impl Iterator for Stream {
    /// The data of one server-sent event. If the event has an id, the data must have the same id.
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut id = Value::Null;
        let mut data = None;
        let deadline = std::time::Instant::now() + WAIT_TIMEOUT;
        loop {
            assert!(std::time::Instant::now() < deadline, "no event came");
            let line = self.0.by_ref().lines().next()?.unwrap();
            match (line.split_once(": "), data.take()) {
                (Some(("id", text)), _) => id = text.into(),
                (Some(("data", text)), _) => data = serde_json::from_str::<Value>(text).ok(),
                (None, Some(data)) => return Some(data).inspect(|data| assert_eq!(data["id"], id)),
                (None, None) => id = Value::Null,
                _ => {}
            }
        }
    }
}
