//! Stands in for the metadata service, on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::LAUNCH;

/// A server that lives as long as the test process.
pub struct Service {
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Service {
    /// Answers with `statuses` in turn, and then with the last for ever. Status 0 stalls.
    pub fn start(statuses: &'static [u16], tpu_env: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (seen, tpu_env) = (requests.clone(), tpu_env.to_owned());
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for (number, mut stream) in listener.incoming().flatten().enumerate() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: String = lines.take_while(|line| !line.is_empty()).collect();
                let body = if request.contains("/tpu-env ") { &tpu_env } else { "w-0:1:192.0.2.1" };
                seen.lock().unwrap().push(request.to_ascii_lowercase());
                match statuses[number.min(statuses.len() - 1)] {
                    0 => stalled.push(stream),
                    status => {
                        let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {}", body.len());
                        let _ = write!(stream, "{head}\r\n\r\n{body}");
                    }
                }
            }
        });
        Self { address, requests }
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }

    /// `launch` and `words` on a machine whose metadata service this is. `home` holds its sysfs,
    /// and all that it writes.
    pub fn launch(&self, home: &Path, words: &str) -> Command {
        let mut command = launch_fixtures::at_home(LAUNCH, home);
        command.env("TMPDIR", home).env("GCE_METADATA_HOST", &self.address);
        command.args(words.split_whitespace());
        command
    }
}
