//! The times of logged output, and putting them in front of its lines.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::replay::open_at;
use crate::model::Stream;
use crate::output::{Chunk, OutputSource};

/// The end of the year 9999, after which a time has no form in RFC 3339.
const LATEST_MS: i64 = 253_402_300_799_999;

/// Reads a file of times, from its start to its end. Each holds from an offset in another file on.
pub struct Times {
    path: PathBuf,
    reader: Option<BufReader<File>>,
    /// How much of the file has been read.
    offset: u64,
    current: Option<(u64, i64)>,
    /// An offset and its time that have been read, and that lie ahead.
    next: Option<(u64, i64)>,
}

impl Times {
    pub fn new(path: PathBuf) -> Self {
        Self { path, reader: None, offset: 0, current: None, next: None }
    }

    /// The time that holds at `offset`. The offsets must not go down.
    pub fn at(&mut self, offset: u64) -> Option<i64> {
        self.latest(offset).map(|(_, time)| time)
    }

    /// As [`at`](Self::at), with the offset from which that time holds.
    pub fn latest(&mut self, offset: u64) -> Option<(u64, i64)> {
        loop {
            match self.next.take().or_else(|| self.read()) {
                Some(entry) if entry.0 <= offset => self.current = Some(entry),
                later => {
                    self.next = later;
                    return self.current;
                }
            }
        }
    }

    /// The next line that is not damaged. At its end the file is closed, since it may grow.
    fn read(&mut self) -> Option<(u64, i64)> {
        let reopened = || open_at(&self.path, self.offset).ok().map(BufReader::new);
        let (mut reader, mut line) = (self.reader.take().or_else(reopened)?, Vec::new());
        while reader.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            self.offset += line.len() as u64;
            if let Some(entry) = parse(&line) {
                self.reader = Some(reader);
                return Some(entry);
            }
            line.clear();
        }
        None
    }
}

fn parse(line: &[u8]) -> Option<(u64, i64)> {
    let (offset, time) = str::from_utf8(line).ok()?.trim_end().split_once(' ')?;
    Some((offset.parse().ok()?, time.parse().ok().filter(|it| (0..=LATEST_MS).contains(it))?))
}

/// `2027-01-04T09:30:12.345Z`.
pub fn format(time_ms: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(time_ms.clamp(0, LATEST_MS).unsigned_abs());
    humantime::format_rfc3339_millis(time).to_string()
}

/// Puts a time and the label in front of each line, and of each redrawing of one.
#[derive(Default)]
pub struct Stamper {
    /// By log and stream: the source that adds no label of its own, and the last byte so far.
    streams: HashMap<(String, Stream), (Arc<OutputSource>, u8)>,
}

impl Stamper {
    pub fn stamp(&mut self, chunk: Chunk, time_ms: i64) -> Chunk {
        let (source, last) = (self.streams.entry((chunk.source.file.clone(), chunk.stream)))
            .or_insert_with(|| (Arc::new(chunk.source.without_labels()), b'\n'));
        let start = [format(time_ms).as_bytes(), b" ", chunk.source.label(chunk.stream)].concat();
        let mut bytes = Vec::with_capacity(chunk.bytes.len() + start.len());
        for part in chunk.bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            match (*last, part) {
                (b'\r', b"\n" | b"\r") => {}
                (b'\n' | b'\r', _) => bytes.extend_from_slice(&start),
                _ => {}
            }
            bytes.extend_from_slice(part);
            *last = part.last().copied().unwrap_or(*last);
        }
        Chunk { source: Arc::clone(source), bytes, ..chunk }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_holds_until_the_next_and_damaged_lines_are_skipped() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("times");
        let mut times = Times::new(path.clone());
        assert_eq!(times.at(0), None);
        std::fs::write(&path, "0 5\n\u{0}\u{0}\n40 99999999999999999\n80 7\n120 ").unwrap();
        assert_eq!([0, 40, 80, 120].map(|offset| times.at(offset).unwrap()), [5, 5, 7, 7]);
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + "9\n").unwrap();
        assert_eq!(times.at(120), Some(9));
    }

    #[test]
    fn a_line_in_pieces_is_stamped_once_and_crlf_is_one_ending() {
        let (mut stamper, source) = (Stamper::default(), Arc::new(OutputSource::default()));
        let mut stamp = |text: &str, time| {
            let (source, bytes) = (Arc::clone(&source), text.into());
            let chunk = Chunk { source, stream: Stream::Stdout, bytes, last: false, credit: None };
            let text = String::from_utf8(stamper.stamp(chunk, time).bytes).unwrap();
            text.replace("1970-01-01T00:00:00.00", "")
        };
        assert_eq!(stamp("a\r\n\nb", 1), "1Z a\r\n1Z \n1Z b");
        assert_eq!(stamp("c\r1%\r", 2), "c\r2Z 1%\r");
        assert_eq!(stamp("\nd\n", 3), "\n3Z d\n");
    }
}
