//! Asks Slurm's own commands what its variables do not tell.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

/// Longer than Slurm's default `MessageTimeout`, after which the command gives up by itself.
const TIMEOUT: Duration = Duration::from_secs(15);
/// What the commands say when the controller does not answer.
const UNREACHABLE: [&str; 3] = ["Unable to contact", "timed out", "Zero Bytes"];

/// What `program` prints on stdout and stderr, or `None` if it fails.
///
/// Each question is asked once. Sites limit how often a user may ask the controller, and a
/// supervisor must not wait for it when it restarts a job.
pub(crate) fn ask(program: &str, arguments: &[&str]) -> Option<String> {
    static ANSWERS: Mutex<BTreeMap<String, Option<String>>> = Mutex::new(BTreeMap::new());
    let mut answers = ANSWERS.lock().unwrap_or_else(PoisonError::into_inner);
    let question = format!("{program} {arguments:?}");
    let answer = || {
        let mut command = Command::new(program);
        command.args(arguments);
        run(command, "").ok()
    };
    answers.entry(question).or_insert_with(answer).clone()
}

/// Why a command has not succeeded.
pub(crate) struct Failure {
    pub message: String,
    /// The command itself has found the request wrong, so another try would not help.
    pub was_refused: bool,
}

/// Gives `input` to `command`, and returns what it prints on stdout and stderr.
pub(crate) fn run(mut command: Command, input: &str) -> Result<String, Failure> {
    let program = command.get_program().display().to_string();
    let failed = |what: &dyn Display| Failure {
        message: format!("cannot run {program}: {what}"),
        was_refused: false,
    };
    let (mut reader, writer) = std::io::pipe().map_err(|error| failed(&error))?;
    command.stdin(Stdio::piped()).stdout(writer.try_clone().map_err(|error| failed(&error))?);
    let mut child = command.stderr(writer).spawn().map_err(|error| failed(&error))?;
    // It holds the pipe open.
    drop(command);
    let (stdin, input) = (child.stdin.take(), input.to_owned());
    let (sender, receiver) = mpsc::channel();
    // If the thread cannot start, the sender is dropped and the wait below ends at once.
    let _ = std::thread::Builder::new().spawn(move || {
        // A command that fails may exit without reading, and then says why.
        let _ = stdin.map(|mut stdin| stdin.write_all(input.as_bytes()));
        let mut bytes = Vec::new();
        sender.send(reader.read_to_end(&mut bytes).map(|_| bytes))
    });
    let output = receiver.recv_timeout(TIMEOUT).ok().and_then(Result::ok);
    if output.is_none() {
        // This fails only if the child has exited already.
        let _ = child.kill();
    }
    let succeeded = child.wait().is_ok_and(|status| status.success());
    let output = output.ok_or_else(|| failed(&"it has not answered"))?;
    let text = String::from_utf8_lossy(&output).into_owned();
    if succeeded {
        return Ok(text);
    }
    let was_refused = !UNREACHABLE.iter().any(|words| text.contains(words));
    Err(Failure { message: format!("{program} has failed: {}", text.trim()), was_refused })
}
