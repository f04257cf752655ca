//! The head's side of a call: sending its input to each host, and storing the ranks' results.
//!
//! Both go in pieces of which only a few are on their way, and both files are used on threads of
//! their own. So a heartbeat waits neither for a large value nor for a disk.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use launch_runner_core::Error;
use launch_runner_core::supervision::Call;
use tokio::sync::mpsc;

use crate::machine::MachineInput;
use crate::model::AgentId;
use crate::os::blocking::BlockingThread;
use crate::os::limits;
use crate::protocol::link::Sender;
use crate::protocol::{CallFromAgent, CallToAgent, ResultPiece, ToAgent};
use crate::transport::EventSender;

/// How much is queued before waiting, which is also the most that a heartbeat waits behind.
const PIECE: u64 = 256 << 10;
/// How many pieces may be on their way to a host's disk.
const PIECES_IN_FLIGHT: u64 = 32;

pub struct CallChannel {
    input: Arc<Input>,
    /// For each agent that is sent the input, the way to say that it has written a piece.
    transfers: HashMap<AgentId, mpsc::UnboundedSender<()>>,
    results: Arc<Mutex<ResultFile>>,
    writer: BlockingThread,
}

struct Input {
    path: PathBuf,
    size: u64,
    /// Reads it, for all hosts.
    reader: BlockingThread,
}

impl CallChannel {
    pub fn new(call: &Call) -> Self {
        let reader = BlockingThread::default();
        Self {
            input: Arc::new(Input { path: call.input.clone(), size: call.input_size, reader }),
            transfers: HashMap::new(),
            results: Arc::new(Mutex::new(ResultFile { path: call.results.clone(), open: None })),
            writer: BlockingThread::default(),
        }
    }

    /// Starts sending the input. Call it before the agent is told to prepare its host.
    pub fn send_input(&mut self, agent: AgentId, link: Sender, events: EventSender) {
        link.send(&ToAgent::Call(CallToAgent::Begin(self.input.size)));
        let (written, acknowledged) = mpsc::unbounded_channel();
        self.transfers.insert(agent, written);
        let input = Arc::clone(&self.input);
        tokio::spawn(async move {
            if let Err(error) = input.send(&link, acknowledged).await {
                events.send(MachineInput::Fatal(error));
            }
        });
    }

    /// Gives what the machine should know of `message`.
    pub fn on_message(
        &self,
        agent: AgentId,
        message: CallFromAgent,
        link: Sender,
        events: EventSender,
    ) -> MachineInput {
        let CallFromAgent::Result(piece) = message else {
            // The transfer ends without waiting for its last pieces to be written.
            self.transfers.get(&agent).map(|written| written.send(()));
            return MachineInput::SyncProgress;
        };
        let results = Arc::clone(&self.results);
        let store = move || {
            let mut results = results.lock().unwrap_or_else(PoisonError::into_inner);
            match results.add(&piece) {
                Ok(()) => link.send(&ToAgent::Call(CallToAgent::ResultStored)),
                Err(error) => events.send(MachineInput::Fatal(cannot_store(piece.rank, &error))),
            }
        };
        // A rank that is handing over its result is no more hung than one that writes output.
        self.writer.start(store).map_or_else(MachineInput::Fatal, |()| MachineInput::Output(agent))
    }

    pub fn forget(&mut self, agent: AgentId) {
        self.transfers.remove(&agent);
    }
}

impl Input {
    /// Also returns once the agent is no longer connected.
    async fn send(
        &self,
        link: &Sender,
        mut acknowledged: mpsc::UnboundedReceiver<()>,
    ) -> Result<(), Error> {
        let cannot = |error| limits::cannot("read the function and its arguments", &error);
        let path = self.path.clone();
        let file = Arc::new(self.reader.call(move || File::open(path).map_err(cannot)).await?);
        for number in 0..self.size.div_ceil(PIECE) {
            let (file, offset) = (Arc::clone(&file), number * PIECE);
            let length = PIECE.min(self.size - offset) as usize;
            let read = move || {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(cannot)
            };
            link.send(&ToAgent::Call(CallToAgent::Input(self.reader.call(read).await?)));
            let is_ahead = number >= PIECES_IN_FLIGHT;
            if !link.written().await || is_ahead && acknowledged.recv().await.is_none() {
                break;
            }
        }
        Ok(())
    }
}

/// The pieces of the latest attempt that has any, in the order of their arrival. Each follows a
/// line `ATTEMPT RANK LENGTH REMAINING`.
struct ResultFile {
    path: PathBuf,
    /// With the attempt that it holds.
    open: Option<(u32, File)>,
}

impl ResultFile {
    fn add(&mut self, piece: &ResultPiece) -> io::Result<()> {
        let ResultPiece { attempt, rank, remaining, bytes } = piece;
        self.open.take_if(|(held, _)| *held < *attempt);
        let (held, file) = match &mut self.open {
            Some(open) => open,
            closed => {
                let file =
                    File::options().append(true).create(true).mode(0o600).open(&self.path)?;
                file.set_len(0)?;
                closed.insert((*attempt, file))
            }
        };
        if held == attempt {
            file.write_all(format!("{attempt} {rank} {} {remaining}\n", bytes.len()).as_bytes())?;
            file.write_all(bytes)?;
        }
        // NFS sends a file's data to the server when any descriptor of it is closed, and another
        // host may read it as soon as the job has ended.
        if *remaining == 0 { file.try_clone().map(drop) } else { Ok(()) }
    }
}

fn cannot_store(rank: u32, error: &io::Error) -> Error {
    let mut error = limits::cannot(format_args!("store the result of rank {rank}"), error);
    error.hint.get_or_insert(
        "make room in TMPDIR, or for a detached or submitted job in XDG_STATE_HOME".into(),
    );
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_attempt_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("results");
        std::fs::write(&path, "from an earlier allocation").unwrap();
        let mut file = ResultFile { path: path.clone(), open: None };
        for (attempt, rank, remaining, text) in
            [(1, 0, 0, "old"), (2, 1, 1, "ne"), (1, 1, 0, "late"), (2, 1, 0, "w")]
        {
            file.add(&ResultPiece { attempt, rank, remaining, bytes: text.into() }).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), "2 1 2 1\nne2 1 1 0\nw");
    }
}
