//! Requests to a head through files in its folder, for hosts that cannot reach its socket.
//!
//! A client writes `request.N`, and the head answers with `reply.N`. Each is renamed into place, so
//! it is whole once it is there. Both sides list the folder, since only then does NFS look for what
//! other hosts wrote.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::socket::{self, Reply, Request};
use crate::head::Control;
use crate::os::{self, OrLog};

const REQUEST: &str = "request.";
const REPLY: &str = "reply.";
/// How often the head looks for requests. The folder may be on a file server that many share.
const HEAD_INTERVAL: Duration = Duration::from_secs(1);
const CLIENT_INTERVAL: Duration = Duration::from_millis(200);

/// The files whose names begin with `prefix`, each with the rest of its name.
fn list(folder: &Path, prefix: &str) -> Vec<(PathBuf, String)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = |entry: fs::DirEntry| {
        Some((entry.path(), entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned()))
    };
    entries.filter_map(named).collect()
}

fn put(folder: &Path, name: &str, value: &impl serde::Serialize) -> io::Result<()> {
    let partial = folder.join(format!("partial.{name}"));
    fs::write(&partial, serde_json::to_vec(value)?)?;
    fs::rename(partial, folder.join(name))
}

/// Removes what clients and earlier heads have left. A reply may hold stacks.
pub fn clear(folder: &Path) {
    for (path, _) in [REQUEST, REPLY].into_iter().flat_map(|prefix| list(folder, prefix)) {
        fs::remove_file(path).or_log("remove an old request");
    }
}

/// Answers requests for as long as `is_wanted` says.
pub fn serve(folder: &Path, control: &Control, is_wanted: impl Fn() -> bool) {
    while is_wanted() {
        for (path, number) in list(folder, REQUEST) {
            let request = fs::read(&path).and_then(|text| fs::remove_file(&path).map(|()| text));
            let Some(request) = request.or_log("take a request") else { continue };
            let (folder, control) = (folder.to_owned(), control.clone());
            let answer = move || {
                let reply = socket::reply_to(&request, &control);
                put(&folder, &format!("{REPLY}{number}"), &reply).or_log("write a reply")
            };
            std::thread::Builder::new().spawn(answer).or_log("answer a request");
        }
        std::thread::sleep(HEAD_INTERVAL);
    }
}

/// Waits for the reply until `timeout`, or until `may_come` says that the head has gone.
pub fn request(
    folder: &Path,
    request: &Request,
    timeout: Duration,
    mut may_come: impl FnMut() -> bool,
) -> io::Result<Reply> {
    let (number, began) = (format!("{:016x}", os::random()), Instant::now());
    put(folder, &format!("{REQUEST}{number}"), request)?;
    loop {
        std::thread::sleep(CLIENT_INTERVAL);
        let is_last_look = began.elapsed() >= timeout || !may_come();
        if let Some((path, _)) = list(folder, REPLY).into_iter().find(|(_, it)| *it == number) {
            let text = fs::read(&path)?;
            fs::remove_file(&path).or_log("remove a reply");
            return Ok(serde_json::from_slice(&text)?);
        }
        if is_last_look {
            fs::remove_file(folder.join(format!("{REQUEST}{number}"))).or_log("withdraw a request");
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
}
