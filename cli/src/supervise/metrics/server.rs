//! An HTTP server with one page.
//!
//! Each connection has a thread and gets one answer. When there are too many, the oldest is closed,
//! so clients that send or read nothing cannot keep another out.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a connection could not be accepted, which would otherwise repeat at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub type Body = Arc<str>;

/// Answers requests until this process exits.
pub fn serve(listener: &TcpListener, body: impl Fn() -> Body + Send + Sync + 'static) {
    let body = Arc::new(body);
    let mut open = VecDeque::<Weak<TcpStream>>::new();
    for connection in listener.incoming() {
        open.retain(|connection| connection.strong_count() > 0);
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade())
        {
            ignore_client_error(oldest.shutdown(Shutdown::Both));
        }
        let thread = connection.map(Arc::new).and_then(|connection| {
            open.push_back(Arc::downgrade(&connection));
            let body = Arc::clone(&body);
            let answering = move || ignore_client_error(answer(&connection, &*body));
            std::thread::Builder::new().spawn(answering)
        });
        if thread.is_err() {
            std::thread::sleep(ACCEPT_RETRY_DELAY);
        }
    }
}

/// A client that has gone, or is too slow, only loses its own answer.
fn ignore_client_error(_result: io::Result<()>) {}

fn answer(mut connection: &TcpStream, body: &dyn Fn() -> Body) -> io::Result<()> {
    connection.set_read_timeout(Some(TIMEOUT))?;
    connection.set_write_timeout(Some(TIMEOUT))?;
    let request = read_request(connection)?;
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
    let (status, body) = match request {
        Some(("GET" | "HEAD", "/metrics" | "/")) => ("200 OK", body()),
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "the metrics are at /metrics\n".into()),
        Some(_) => ("405 Method Not Allowed", "".into()),
        None => ("400 Bad Request", "".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    connection.write_all(head.as_bytes())?;
    match request {
        Some(("HEAD", _)) => Ok(()),
        _ => connection.write_all(body.as_bytes()),
    }
}

/// The method, and the path without its query. Gives `None` for what is not HTTP, or is too long.
fn read_request(mut connection: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut length) = (vec![0; MAX_REQUEST], 0);
    loop {
        match connection.read(&mut bytes[length..])? {
            0 => return Ok(None),
            more => length += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) if length < MAX_REQUEST => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(request.method.map(str::to_owned).zip(path.map(str::to_owned)));
            }
            _ => return Ok(None),
        }
    }
}
