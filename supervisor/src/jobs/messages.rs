//! The head's own messages in a job's folder, and when each was printed.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::MESSAGES;
use super::replay::{LONGEST_PIECE, read_at};
use super::stamps::{self, Times};
use crate::os;

/// Lines of `OFFSET MILLISECONDS`, one for each message. The times are not in the messages' own
/// file, since a scheduler writes to that too.
const MESSAGE_TIMES: &str = "message-times";

/// Notes that a message is about to be printed, if stderr is the messages of the job in `folder`.
pub fn note_message_time(folder: &Path) -> io::Result<()> {
    let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?).metadata()?;
    let is_stderr = |file: fs::Metadata| (file.dev(), file.ino()) == (stderr.dev(), stderr.ino());
    if !fs::metadata(folder.join(MESSAGES)).is_ok_and(is_stderr) {
        return Ok(());
    }
    let line = format!("{} {}\n", stderr.len(), os::wall_clock_ms());
    let mut times = File::options().append(true).create(true).open(folder.join(MESSAGE_TIMES))?;
    times.write_all(line.as_bytes())
}

/// Reads a job's messages in order, as they are written.
pub struct Messages {
    path: PathBuf,
    times: Times,
    has_timestamps: bool,
    /// How much of the file has been read.
    offset: u64,
    /// The lines that have been read and not taken, each with the time of the latest message.
    unread: VecDeque<(Option<i64>, Vec<u8>)>,
}

impl Messages {
    /// With `has_timestamps`, each message begins with its time.
    pub fn new(folder: &Path, has_timestamps: bool) -> Self {
        let (path, times) = (folder.join(MESSAGES), Times::new(folder.join(MESSAGE_TIMES)));
        Self { path, times, has_timestamps, offset: 0, unread: VecDeque::new() }
    }

    /// Reads what has been written since the last call.
    pub fn read(&mut self) {
        let bytes = read_at(&self.path, self.offset, LONGEST_PIECE).unwrap_or_default();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let latest = self.times.latest(self.offset);
            let own = latest.filter(|(from, _)| *from == self.offset && self.has_timestamps);
            let stamp = own.map(|(_, time)| stamps::format(time) + " ").unwrap_or_default();
            self.unread.push_back((latest.map(|it| it.1), [stamp.as_bytes(), line].concat()));
            self.offset += line.len() as u64;
        }
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Takes the messages from before `time_ms`. A line with no time is taken only with a later
    /// one that has a time, so the messages of an older release stay at the end.
    pub fn take_before(&mut self, time_ms: i64) -> Vec<u8> {
        let undated = self.unread.partition_point(|(time, _)| time.is_none());
        let dated = self.unread.range(undated..).take_while(|(time, _)| *time < Some(time_ms));
        let count = match dated.count() {
            0 => 0,
            count => undated + count,
        };
        self.unread.drain(..count).flat_map(|(_, line)| line).collect()
    }

    pub fn take_all(&mut self) -> Vec<u8> {
        self.unread.drain(..).flat_map(|(_, line)| line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(text: &str, times: &str) -> Messages {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(MESSAGES), text).unwrap();
        fs::write(folder.path().join(MESSAGE_TIMES), times).unwrap();
        let mut messages = Messages::new(folder.path(), true);
        messages.read();
        messages
    }

    fn short(bytes: Vec<u8>) -> String {
        String::from_utf8(bytes).unwrap().replace("1970-01-01T00:00:00.00", "")
    }

    #[test]
    fn only_the_first_line_of_a_message_is_dated_and_other_lines_keep_their_place() {
        let mut messages = messages("slurm\na\n  more\nb\nslurm\n", "6 2\n15 5\n");
        assert_eq!(short(messages.take_before(2)), "");
        assert_eq!(short(messages.take_before(3)), "slurm\n2Z a\n  more\n");
        assert_eq!(short(messages.take_all()), "5Z b\nslurm\n");
    }

    #[test]
    fn messages_without_times_wait_for_the_end() {
        let mut messages = messages("a\nb", "");
        assert_eq!(short(messages.take_before(9)), "");
        assert_eq!(short(messages.take_all()), "a\nb");
    }
}
