//! Reading a rank's record of collectives, which PyTorch calls the Flight Recorder.
//!
//! The start-up hook leaves a rank's files in its own folder. All of it is private to PyTorch and
//! may change, so whatever cannot be read counts as no answer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use serde::Deserialize;

use crate::model::ProcessName;
use crate::os::OrLog;
use crate::protocol::{GroupId, Series};

/// A longer answer or file is not read.
const MAX_BYTES: usize = 32 << 20;
/// Each library's handler, and whether that is NCCL.
const HANDLERS: [(&str, bool); 2] = [("fr_trace_json", false), ("dump_nccl_trace_json", true)];

/// The hook's files for one rank.
#[derive(Clone)]
pub struct RankFiles {
    /// The rank as PyTorch counts it.
    rank: u32,
    stem: PathBuf,
}

/// What a rank has recorded.
#[derive(Default)]
pub struct Trace {
    pub groups: Vec<GroupId>,
    /// In the order of entry. `None` if the rank gave no answer that could be read.
    pub entries: Option<Vec<Entry>>,
    /// How much was read, which is a measure of what it cost.
    pub bytes: usize,
}

#[derive(Default, Deserialize)]
pub struct Entry {
    /// `None` for a send, a receive, or a collective of a group that is not known.
    #[serde(skip)]
    pub series: Option<Series>,
    /// Its name and its description.
    process_group: (String, String),
    pub collective_seq_id: u64,
    #[serde(default)]
    is_p2p: bool,
    pub profiling_name: String,
    pub input_sizes: Vec<Vec<u64>>,
    #[serde(default)]
    pub input_dtypes: Vec<String>,
    retired: bool,
    #[serde(default)]
    state: String,
    pub time_created_ns: i64,
}

#[derive(Deserialize)]
struct Dump {
    #[serde(default)]
    entries: Vec<Entry>,
    pg_config: BTreeMap<String, GroupConfig>,
}

#[derive(Deserialize)]
struct GroupConfig {
    /// A list in JSON, which Gloo leaves empty.
    ranks: String,
}

/// The hook's note of a group that the rank has joined.
#[derive(Deserialize)]
struct Note {
    pid: i32,
    ns: i64,
    id: GroupId,
}

impl Entry {
    pub fn is_pending(&self) -> bool {
        !self.retired && self.state != "completed"
    }
}

impl RankFiles {
    pub fn new(folder: &Path, rank: u32) -> Self {
        Self { rank, stem: folder.join(format!("rank{rank}")) }
    }

    /// `None` unless `process` is a rank.
    pub fn of(folder: &Path, process: &ProcessName) -> Option<Self> {
        let files = Self::new(folder, process.rank?);
        Some(Self { rank: process.replica_rank.unwrap_or(files.rank), ..files })
    }

    /// Removes what an earlier attempt has left.
    pub fn remove(&self) {
        for extension in ["groups", "socket", "last"] {
            match fs::remove_file(self.stem.with_extension(extension)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => drop(result.or_log("remove a rank's old record")),
            }
        }
    }

    /// The process that has joined the job's world as this rank.
    pub fn pid(&self) -> Option<i32> {
        self.notes().first().map(|note| note.pid)
    }

    fn notes(&self) -> Vec<Note> {
        let text = self.read_file("groups").unwrap_or_default();
        let mut notes: Vec<Note> =
            serde_json::Deserializer::from_slice(&text).into_iter().map_while(Result::ok).collect();
        let latest = notes.last().map(|note| note.id.generation);
        notes.retain(|note| Some(note.id.generation) == latest);
        notes
    }

    fn read_file(&self, extension: &str) -> Option<Vec<u8>> {
        let (file, mut bytes) = (File::open(self.stem.with_extension(extension)).ok()?, Vec::new());
        file.take(MAX_BYTES as u64).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Asks the rank, or reads what it left on exiting.
    pub fn read(&self, deadline: Instant) -> Trace {
        let notes = self.notes();
        let Some(&Note { ns: since, id: GroupId { generation, .. }, .. }) = notes.first() else {
            return Trace::default();
        };
        let groups = notes.into_iter().map(|note| note.id).collect();
        let mut trace = Trace { groups, ..Trace::default() };
        let Some(dumps) = self.dumps(deadline, &mut trace.bytes) else { return trace };
        let mut places: BTreeMap<_, _> =
            trace.groups.iter().map(|group| group.name.clone()).zip(0..).collect();
        let mut entries = Vec::new();
        for (dump, is_nccl) in dumps {
            // The hook does not see a group that is split from another, but NCCL lists its ranks.
            for (name, config) in dump.pg_config {
                if !places.contains_key(&name)
                    && let Ok(ranks) = serde_json::from_str::<Vec<u32>>(&config.ranks)
                    && let Some(&first) = ranks.iter().min().filter(|_| ranks.contains(&self.rank))
                {
                    places.insert(name.clone(), trace.groups.len() as u32);
                    let size = ranks.len() as u32;
                    trace.groups.push(GroupId { size, name, first, generation });
                }
            }
            for mut entry in dump.entries.into_iter().filter(|it| it.time_created_ns >= since) {
                let group = places.get(&entry.process_group.0).filter(|_| !entry.is_p2p);
                entry.series = group.map(|&group| Series { group, is_nccl });
                entries.push(entry);
            }
        }
        entries.sort_by_key(|entry| entry.time_created_ns);
        Trace { entries: Some(entries), ..trace }
    }

    /// One library's record alone could make a rank that waits in the other look idle. So there is
    /// no answer unless every record that exists can be read.
    fn dumps(&self, deadline: Instant, bytes: &mut usize) -> Option<Vec<(Dump, bool)>> {
        let parse = |json: &[u8]| serde_json::from_slice(json).ok();
        let mut dumps = Vec::new();
        for (handler, is_nccl) in HANDLERS {
            let mut answer = Vec::new();
            let result = post(&self.stem.with_extension("socket"), handler, deadline, &mut answer);
            *bytes += answer.len();
            if result.is_err() {
                return Some(vec![(parse(&self.read_file("last")?)?, false)]);
            }
            match answer.get(9..12)? {
                b"404" => {}
                b"200" => {
                    let body = &answer[memchr::memmem::find(&answer, b"\r\n\r\n")?..];
                    dumps.push((parse(body)?, is_nccl));
                }
                _ => return None,
            }
        }
        Some(dumps).filter(|dumps| !dumps.is_empty())
    }
}

fn post(socket: &Path, handler: &str, deadline: Instant, answer: &mut Vec<u8>) -> io::Result<()> {
    let mut stream =
        UnixStream::from(rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?);
    rustix::io::fcntl_setfd(&stream, rustix::io::FdFlags::CLOEXEC)?;
    // A stopped rank accepts nothing, and `connect` would wait for ever once its queue is full.
    stream.set_nonblocking(true)?;
    rustix::net::connect(&stream, &SocketAddrUnix::new(socket)?)?;
    stream.set_nonblocking(false)?;
    let headers = "Host: rank\r\nConnection: close\r\nContent-Length: 0";
    stream
        .write_all(format!("POST /handler/{handler} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
    let mut buffer = vec![0; 64 << 10];
    while answer.len() <= MAX_BYTES {
        let left =
            deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        // macOS refuses this once the other end has closed, and the read then does not wait.
        stream.set_read_timeout(Some(left.max(Duration::from_millis(1)))).ok();
        match stream.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => answer.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::FileTooLarge.into())
}
