//! Finding the last lines of a job's output, by reading its index backwards.
//!
//! A line may be in several pieces, between which other processes have written. So each stream of
//! each log has a place of its own from which it is shown.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::replay::{LONGEST_PIECE, read_at};
use crate::model::Stream;
use crate::output::logs::{INDEX, IndexEntry};

const BLOCK: u64 = if cfg!(test) { 50 } else { 64 << 10 };

/// The default leaves nothing out.
#[derive(Default)]
pub struct Tail {
    /// The offset in the index of the first piece to show.
    pub from: u64,
    /// Where the index ended. All that comes later is shown.
    end: u64,
    /// By log and stream, the offset in that log from which it is shown.
    starts: HashMap<(String, Stream), u64>,
}

impl Tail {
    /// What is to be shown of `entry`, whose line is at this offset of the index.
    pub fn cut<'a>(&self, index_offset: u64, entry: IndexEntry<'a>) -> Option<IndexEntry<'a>> {
        if index_offset >= self.end {
            return Some(entry);
        }
        let offset = entry.offset.max(*self.starts.get(&(entry.file.to_owned(), entry.stream))?);
        let length = entry.length.checked_sub(offset - entry.offset).filter(|it| *it > 0)?;
        Some(IndexEntry { offset, length, ..entry })
    }
}

/// The last `lines` lines to end, of the pieces that `is_shown` accepts.
pub fn find(folder: &Path, mut lines: u64, mut is_shown: impl FnMut(&IndexEntry) -> bool) -> Tail {
    let index = folder.join(INDEX);
    let mut backwards = lines_backwards(&index).peekable();
    let end = backwards.peek().map_or(0, |(offset, line)| offset + line.len() as u64);
    let mut tail = Tail { from: end, end, starts: HashMap::new() };
    // The streams that have a line whose end is counted, and whose start has not been found yet.
    let mut open = HashSet::new();
    for (index_offset, line) in backwards {
        if lines == 0 && open.is_empty() {
            break;
        }
        let line = String::from_utf8_lossy(&line);
        let entry = IndexEntry::parse(&line).filter(|it| it.length <= LONGEST_PIECE);
        let Some(entry) = entry.filter(&mut is_shown) else { continue };
        let key = (entry.file.to_owned(), entry.stream);
        let mut is_open = open.remove(&key);
        if lines > 0 || is_open {
            let bytes = read_at(&folder.join(entry.file), entry.offset, entry.length);
            let bytes = bytes.unwrap_or_default();
            let start = start_of_lines(&bytes, &mut lines, &mut is_open);
            if start < bytes.len() {
                tail.from = index_offset;
                tail.starts.insert(key.clone(), entry.offset + start as u64);
            }
        }
        if entry.offset == 0 {
            // Nothing in this log is older, in either of its streams.
            for stream in [Stream::Stdout, Stream::Stderr] {
                open.remove(&(key.0.clone(), stream));
            }
        } else if is_open {
            open.insert(key);
        }
    }
    tail
}

/// Goes back over the line that `is_open`, and then over up to `lines` more.
fn start_of_lines(bytes: &[u8], lines: &mut u64, is_open: &mut bool) -> usize {
    let mut start = bytes.len();
    while start > 0 && (*is_open || *lines > 0) {
        if !*is_open {
            *lines -= 1;
            start -= 1;
        }
        let newline = memchr::memrchr(b'\n', &bytes[..start]);
        *is_open = newline.is_none();
        start = newline.map_or(0, |at| at + 1);
    }
    start
}

/// The whole lines of a file with their offsets, from the last to the first.
fn lines_backwards(path: &Path) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let mut offset = path.metadata().map_or(0, |file| file.len());
    // The bytes from `offset` on that have not been given yet.
    let mut rest = Vec::new();
    let next = move || {
        loop {
            let before_last = rest.split_last().map_or(&[][..], |(_, before)| before);
            if let Some(at) = memchr::memrchr(b'\n', before_last) {
                return Some((offset + at as u64 + 1, rest.split_off(at + 1)));
            }
            if offset == 0 {
                return (!rest.is_empty()).then(|| (0, std::mem::take(&mut rest)));
            }
            // A damaged file may have no line ends, and larger blocks keep the time linear then.
            let length = BLOCK.max(rest.len() as u64).min(offset);
            offset -= length;
            rest.splice(..0, read_at(path, offset, length).ok()?);
        }
    };
    std::iter::from_fn(next).filter(|(_, line)| line.ends_with(b"\n"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::output::OutputSource;
    use crate::output::logs::Logs;

    /// The lines of each of four streams, in the order in which they have ended.
    fn lines_of(pieces: &[(usize, Vec<u8>)]) -> Vec<(usize, Vec<u8>)> {
        let mut lines: Vec<(usize, Vec<u8>)> = Vec::new();
        for (stream, bytes) in pieces {
            for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                let open = lines.iter().position(|it| it.0 == *stream && !it.1.ends_with(b"\n"));
                let start = open.map(|at| lines.remove(at).1).unwrap_or_default();
                lines.push((*stream, [&start, part].concat()));
            }
        }
        lines
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]
        #[test]
        fn the_tail_is_the_last_lines_whole(
            pieces in prop::collection::vec((0..4usize, "[ab\n]{1,5}"), 0..12),
            wanted in 0..8usize,
        ) {
            let parent = tempfile::tempdir().unwrap();
            let mut logs = Logs::create(parent.path(), "id").unwrap();
            let pieces = Vec::from_iter(pieces.into_iter().map(|(at, it)| (at, it.into_bytes())));
            for (number, bytes) in &pieces {
                let mut source = OutputSource::default();
                (source.file, source.host) = ((number / 2).to_string(), "h".into());
                logs.write(&source, [Stream::Stdout, Stream::Stderr][number % 2], bytes);
            }
            let tail = find(&logs.folder, wanted as u64, |_| true);
            let mut shown = Vec::new();
            for (offset, line) in lines_backwards(&logs.folder.join(INDEX)) {
                let entry = IndexEntry::parse(str::from_utf8(&line).unwrap()).unwrap();
                if let Some(it) = tail.cut(offset, entry).filter(|_| offset >= tail.from) {
                    let bytes = read_at(&logs.folder.join(it.file), it.offset, it.length).unwrap();
                    let number = it.file.parse::<usize>().unwrap() * 2 + it.stream as usize;
                    shown.insert(0, (number, bytes));
                }
            }
            let all = lines_of(&pieces);
            prop_assert_eq!(lines_of(&shown), &all[all.len().saturating_sub(wanted)..]);
        }
    }
}
