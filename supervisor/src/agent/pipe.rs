//! One output stream of one process, cut at the ends of lines.
//!
//! The start of a line is held back briefly, in case the rest is about to come. If it does not,
//! it is a prompt or a progress bar, and goes out as it is.

mod steps;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use self::steps::StepFinder;
use super::connection::is_transient;
use super::disk;
use crate::model::traceback;

const MAX_LINE: usize = 1 << 20;
const TAIL_SIZE: usize = 8 << 10;
const BAR_DELAY: Duration = Duration::from_millis(20);
const PROMPT_DELAY: Duration = Duration::from_millis(100);
/// C's stdio writes to a pipe in blocks of this size, wherever lines end.
const STDIO_BLOCK: usize = 4096;
/// The wait for a line that fills whole blocks, whose rest is probably being written.
const LONG_LINE_DELAY: Duration = Duration::from_millis(500);

/// A file that gets a copy of the output.
struct Copy {
    path: String,
    file: File,
    /// Nothing more is written after an error.
    failure: OnceLock<std::io::Error>,
}

pub struct Pipe {
    source: Option<File>,
    /// Whether it is sent to the head.
    pub is_shown: bool,
    copies: Vec<Arc<Copy>>,
    partial_line: Vec<u8>,
    /// When `partial_line` goes out although its line has not ended.
    pub flush_at: Option<Instant>,
    /// The start of a line has been sent, and the head's screen may be waiting for its end.
    pub is_mid_line: bool,
    /// The last bytes that were read, for the report.
    tail: Vec<u8>,
    /// When the last traceback began.
    pub traceback_at: Option<Instant>,
    /// When the last bytes were read.
    pub read_at: Option<Instant>,
    /// Present for a rank, in a job with a pattern for progress.
    pub steps: Option<StepFinder>,
    /// Present while the process's health check waits for a line.
    pub awaited_line: Option<StepFinder>,
}

impl Pipe {
    pub fn new(
        source: OwnedFd,
        is_shown: bool,
        copies: Vec<(String, File)>,
    ) -> std::io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        let copy = |(path, file)| Arc::new(Copy { path, file, failure: OnceLock::new() });
        Ok(Self {
            source: Some(source.into()),
            is_shown,
            copies: copies.into_iter().map(copy).collect(),
            partial_line: Vec::new(),
            flush_at: None,
            is_mid_line: false,
            tail: Vec::new(),
            traceback_at: None,
            read_at: None,
            steps: None,
            awaited_line: None,
        })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().map(AsFd::as_fd)
    }

    /// Reads once. Gives what is ready to send, or `None` if there was nothing to read.
    pub fn read(&mut self, buffer: &mut [u8], now: Instant) -> Option<Vec<u8>> {
        let bytes = match self.source.as_ref()?.read(buffer) {
            Err(error) if is_transient(&error) => return None,
            Ok(0) => {
                self.steps.iter_mut().for_each(|steps| steps.end_line(now));
                return Some(self.close());
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read the output of a process");
                return Some(self.close());
            }
            Ok(read) => &buffer[..read],
        };
        self.read_at = Some(now);
        self.update_tail(bytes, now);
        self.steps.iter_mut().chain(&mut self.awaited_line).for_each(|it| it.feed(bytes, now));
        for copy in &self.copies {
            let (copy, bytes) = (Arc::clone(copy), bytes.to_vec());
            disk::queue(bytes.len(), move || {
                if copy.failure.get().is_none()
                    && let Err(error) = (&copy.file).write_all(&bytes)
                {
                    copy.failure.get_or_init(|| error);
                }
            });
        }
        Some(if self.is_shown { self.take_whole_lines(bytes, now) } else { Vec::new() })
    }

    pub fn has_copies(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Gives up each copy that could not be written, with a warning. With `is_final`, that includes
    /// those which the disk has still not taken.
    pub fn take_warnings(&mut self, is_final: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        self.copies.retain(|copy| {
            // Each write that is queued holds a reference.
            let is_late = is_final && Arc::strong_count(copy) > 1;
            let warning = match copy.failure.get() {
                Some(error) => format!("{} is cut short: {error}", copy.path),
                None if is_late => format!("{} may be cut short: its disk is slow", copy.path),
                None => return true,
            };
            warnings.push(warning);
            false
        });
        warnings
    }

    /// Stops reading, and gives what was held back.
    pub fn close(&mut self) -> Vec<u8> {
        self.source = None;
        self.flush_partial_line()
    }

    /// Gives what was held back.
    pub fn flush_partial_line(&mut self) -> Vec<u8> {
        self.flush_at = None;
        self.is_mid_line |= !self.partial_line.is_empty();
        std::mem::take(&mut self.partial_line)
    }

    pub fn tail(&self) -> String {
        String::from_utf8_lossy(&self.tail).into_owned()
    }

    fn take_whole_lines(&mut self, bytes: &[u8], now: Instant) -> Vec<u8> {
        let (lines, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1));
        let mut ready = Vec::new();
        if !lines.is_empty() {
            ready = [&self.partial_line, lines].concat();
            self.partial_line = Vec::new();
            self.flush_at = None;
            self.is_mid_line = false;
        }
        self.partial_line.extend_from_slice(rest);
        if self.partial_line.len() > MAX_LINE {
            ready.extend(self.flush_partial_line());
        } else if !rest.is_empty() {
            let delay = match bytes.len().is_multiple_of(STDIO_BLOCK) {
                true if self.partial_line.len().is_multiple_of(STDIO_BLOCK) => LONG_LINE_DELAY,
                // The rest of this line is in the program's buffer, and comes with the next block.
                // Showing its start now would break the line, however slow the program is.
                true => return ready,
                false if rest.contains(&b'\r') => BAR_DELAY,
                false => PROMPT_DELAY,
            };
            self.flush_at = Some(self.flush_at.map_or(now + delay, |at| at.min(now + delay)));
        }
        ready
    }

    fn update_tail(&mut self, bytes: &[u8], now: Instant) {
        let recent = &bytes[bytes.len().saturating_sub(TAIL_SIZE)..];
        if memchr::memmem::find(recent, traceback::HEADER.as_bytes()).is_some() {
            self.traceback_at = Some(now);
        }
        self.tail.drain(..(self.tail.len() + recent.len()).saturating_sub(TAIL_SIZE));
        self.tail.extend_from_slice(recent);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pipe() -> Pipe {
        Pipe::new(std::io::pipe().unwrap().0.into(), true, Vec::new()).unwrap()
    }

    #[test]
    fn only_whole_lines_go_out_at_once() {
        let (mut pipe, now) = (pipe(), Instant::now());
        assert_eq!(pipe.take_whole_lines(b"one\ntw", now), b"one\n");
        assert_eq!(pipe.flush_at, Some(now + PROMPT_DELAY));
        assert_eq!(pipe.take_whole_lines(b"o\n", now), b"two\n");
        assert_eq!(pipe.flush_at, None);
    }

    #[test]
    fn a_line_that_a_full_buffer_has_cut_waits_for_its_rest() {
        let (mut pipe, now) = (pipe(), Instant::now());
        let block = [&b"one\n"[..], &[b'x'; STDIO_BLOCK - 4]].concat();
        assert_eq!(pipe.take_whole_lines(&block, now), b"one\n");
        assert_eq!(pipe.flush_at, None);
        assert_eq!(pipe.take_whole_lines(&[b'x'; STDIO_BLOCK], now), b"");
        assert_eq!(pipe.flush_at, None);
        pipe.take_whole_lines(b"> ", now);
        assert_eq!(pipe.flush_at, Some(now + PROMPT_DELAY));
    }

    #[test]
    fn a_line_that_fills_a_block_goes_out_soon_after_a_block_of_lines_too() {
        let (mut pipe, now) = (pipe(), Instant::now());
        pipe.take_whole_lines(&[[b'\n'; STDIO_BLOCK], [b'x'; STDIO_BLOCK]].concat(), now);
        assert_eq!(pipe.flush_at, Some(now + LONG_LINE_DELAY));
    }

    #[test]
    fn an_unfinished_line_of_any_size_goes_out_soon() {
        for edge in [STDIO_BLOCK, 2 * STDIO_BLOCK, 1 << 16, MAX_LINE, 2 * MAX_LINE] {
            for size in edge - 1..=edge + 1 {
                let (mut pipe, now, line) = (pipe(), Instant::now(), vec![b'x'; size]);
                let sent: usize =
                    line.chunks(1 << 16).map(|it| pipe.take_whole_lines(it, now).len()).sum();
                let is_due = pipe.flush_at.is_some_and(|at| at <= now + LONG_LINE_DELAY);
                assert!(sent == size || is_due, "{size}");
            }
        }
    }

    #[test]
    fn a_copy_on_a_disk_that_hangs_blocks_no_read_and_loses_nothing() {
        let ((source, mut rank), (mut hung, file)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let copies = vec![("log".to_owned(), OwnedFd::from(file).into())];
        let mut pipe = Pipe::new(source.into(), false, copies).unwrap();
        let mut written = 0;
        while written < 2 << 20 {
            rank.write_all(&[b'x'; 512]).unwrap();
            pipe.read(&mut [0; 512], Instant::now()).unwrap();
            written += 512;
        }
        assert!(disk::busy_until().is_some());
        assert_eq!(pipe.take_warnings(true), ["log may be cut short: its disk is slow"]);
        assert_eq!(std::io::copy(&mut hung, &mut std::io::sink()).unwrap(), written);
    }

    #[test]
    fn an_endless_line_goes_out_in_pieces() {
        let mut pipe = pipe();
        let sent: usize =
            (0..40).map(|_| pipe.take_whole_lines(&[b'x'; 1 << 16], Instant::now()).len()).sum();
        assert!(pipe.partial_line.len() <= MAX_LINE);
        assert_eq!(sent + pipe.partial_line.len(), 40 << 16);
    }
}
