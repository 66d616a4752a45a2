//! A minimal plaintext HTTP server that stubs an OAuth token server or an AWS credential endpoint.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct HttpStub {
    pub address: SocketAddr,
    request_bodies: Arc<Mutex<Vec<String>>>,
}

impl HttpStub {
    /// Starts a server on loopback. `build_response` receives the 1-based request number and the
    /// request line, and returns the status code and body.
    pub fn start_server(
        build_response: impl Fn(usize, &str) -> (u16, String) + Send + 'static,
    ) -> HttpStub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stub = HttpStub {
            address: listener.local_addr().unwrap(),
            request_bodies: Arc::default(),
        };
        let request_bodies = stub.request_bodies.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (line, body) = read_request(&stream);
                let mut request_bodies = request_bodies.lock().unwrap();
                request_bodies.push(body);
                let (status, body) = build_response(request_bodies.len(), &line);
                let _ = write!(stream, "HTTP/1.0 {status} Status\r\n\r\n{body}");
            }
        });
        stub
    }

    pub fn list_request_bodies(&self) -> Vec<String> {
        self.request_bodies.lock().unwrap().clone()
    }
}

/// Reads one HTTP request from `stream` and returns its request line and body.
pub fn read_request(stream: &TcpStream) -> (String, String) {
    let mut reader = BufReader::new(stream);
    let header_lines: Vec<_> = (&mut reader)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let content_length = header_lines.iter().find_map(|line| {
        line.to_lowercase()
            .strip_prefix("content-length: ")?
            .parse()
            .ok()
    });
    let body = io::read_to_string(reader.take(content_length.unwrap_or(0)));
    (
        header_lines.into_iter().next().unwrap_or_default(),
        body.unwrap_or_default(),
    )
}
