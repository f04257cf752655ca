//! Finding the lines of one stream that are progress.

use std::time::{Duration, Instant};

use anstyle_parse::{Parser, Perform};
use regex::bytes::Regex;

use super::STDIO_BLOCK;
use crate::protocol::Advance;

/// Only so much of the start of a line is matched.
const MATCHED_BYTES: usize = 16 << 10;
/// A rate is that of the last one to two such periods, or of the last step if that took longer.
const RATE_PERIOD: Duration = Duration::from_secs(10);
const ESCAPE: u8 = 0x1b;

/// A line that has matched.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub at: Instant,
    pub step: Option<u64>,
    /// How many have matched, this one included.
    lines: u64,
}

pub struct StepFinder {
    pattern: Regex,
    /// What has come since the last newline or carriage return.
    line: Vec<u8>,
    /// The line follows a carriage return, so it is a bar that is drawn again.
    is_redrawn: bool,
    early: Early,
    pub last: Option<Mark>,
    /// The start of the last period for the rate, and that of the one before.
    periods: [Option<Mark>; 2],
    unreported: Option<Advance>,
}

/// A bar's line ends only when the next is drawn, so it is also tried once before its end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Early {
    NotTried,
    Missed,
    Matched,
}

impl StepFinder {
    pub fn new(pattern: Regex) -> Self {
        Self {
            pattern,
            line: Vec::new(),
            is_redrawn: false,
            early: Early::NotTried,
            last: None,
            periods: [None; 2],
            unreported: None,
        }
    }

    /// Takes the bytes of one read.
    pub fn feed(&mut self, bytes: &[u8], now: Instant) {
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes) {
            self.append(&bytes[start..end]);
            self.end_line(now);
            self.is_redrawn = bytes[end] == b'\r';
            start = end + 1;
        }
        self.append(&bytes[start..]);
        // A full buffer may have cut the step's number in two.
        let may_be_cut = bytes.len().is_multiple_of(STDIO_BLOCK);
        if self.is_redrawn && self.early == Early::NotTried && !may_be_cut && !self.line.is_empty()
        {
            self.early = if self.try_line(now) { Early::Matched } else { Early::Missed };
        }
    }

    /// Also to be called at the end of the stream.
    pub fn end_line(&mut self, now: Instant) {
        if !self.line.is_empty() && self.early != Early::Matched {
            self.try_line(now);
        }
        self.line.clear();
        self.early = Early::NotTried;
    }

    /// The progress since the last call.
    pub fn take_advance(&mut self) -> Option<Advance> {
        self.unreported.take()
    }

    /// Steps each second, or lines where they have no step. It falls while the next one is overdue.
    pub fn rate(&self, now: Instant) -> Option<f64> {
        let (first, last) = (self.periods[1].or(self.periods[0])?, self.last?);
        let lines = last.lines - first.lines;
        let steps = last.step.zip(first.step).map_or(lines, |(to, from)| to.saturating_sub(from));
        let seconds = Some((last.at - first.at).as_secs_f64()).filter(|it| *it > 0.0)?;
        let overdue = (now - last.at).as_secs_f64() - seconds / lines as f64;
        Some(steps as f64 / (seconds + overdue.max(0.0)))
    }

    fn append(&mut self, bytes: &[u8]) {
        self.line.extend_from_slice(&bytes[..bytes.len().min(MATCHED_BYTES - self.line.len())]);
    }

    /// Says whether the line matches.
    fn try_line(&mut self, now: Instant) -> bool {
        let plain = memchr::memchr(ESCAPE, &self.line).map(|_| without_escapes(&self.line));
        let line = plain.as_ref().map_or(&self.line[..], |it| it.as_bytes());
        // Most lines do not match, and finding that out needs no memory for groups.
        if !self.pattern.is_match(line) {
            return false;
        }
        let group = self.pattern.captures(line).and_then(|it| it.iter().skip(1).flatten().next());
        let step = group.and_then(|group| number(group.as_bytes()));
        // A heartbeat may repeat the last step for ever, and so may a bar that updates its clock.
        if step.is_none() || step != self.last.and_then(|it| it.step) {
            self.count(step, now);
        }
        true
    }

    fn count(&mut self, step: Option<u64>, now: Instant) {
        let (before, lines) = self.last.map_or((None, 0), |last| (last.step, last.lines));
        let mark = Mark { at: now, step: step.or(before), lines: lines + 1 };
        let has_gone_back = mark.step < before;
        match self.periods[0].filter(|_| !has_gone_back) {
            None => self.periods = [Some(mark), None],
            Some(began) if now - began.at >= RATE_PERIOD => {
                self.periods = [Some(mark), Some(began)]
            }
            Some(_) => {}
        }
        self.last = Some(mark);
        let advance = self.unreported.get_or_insert_default();
        advance.highest_step = advance.highest_step.max(step);
        advance.lines = mark.lines;
        advance.has_gone_back |= has_gone_back;
    }
}

/// A whole number, which may have separators as in `1,841`.
fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.trim().replace([',', '_'], "").parse().ok()
}

fn without_escapes(line: &[u8]) -> String {
    struct Text(String);
    impl Perform for Text {
        fn print(&mut self, character: char) {
            self.0.push(character);
        }

        fn execute(&mut self, byte: u8) {
            self.0.extend((byte == b'\t').then_some('\t'));
        }
    }
    let (mut text, mut parser): (_, Parser) = (Text(String::new()), Parser::default());
    for &byte in line {
        parser.advance(&mut text, byte);
    }
    text.0
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::MeasureSettings;

    fn finder(pattern: &str) -> StepFinder {
        let settings = MeasureSettings { progress: Some(pattern.to_owned()) };
        StepFinder::new(settings.pattern().unwrap().unwrap())
    }

    /// The last step and the count of lines, after these reads.
    fn after(pattern: &str, reads: &[&str]) -> Option<(Option<u64>, u64)> {
        let mut finder = finder(pattern);
        for read in reads {
            finder.feed(read.as_bytes(), Instant::now());
        }
        finder.last.map(|last| (last.step, last.lines))
    }

    #[test]
    fn the_first_group_that_takes_part_is_the_step() {
        assert_eq!(after(r"step (\S+)", &["a\nstep 1,8", "41 b\r\n"]), Some((Some(1841), 1)));
        assert_eq!(after(r"a(\d)|b(\d)", &["a1\nb2\n"]), Some((Some(2), 2)));
        assert_eq!(after(r"step (\S+)", &["step 3\nstep x\n"]), Some((Some(3), 2)));
        assert_eq!(after(r"step ([\d,]+)", &["step 1,841, loss 2\n"]), Some((Some(1841), 1)));
        assert_eq!(after("^loss$", &["loss\nloss \nloss"]), Some((None, 1)));
        assert_eq!(after("", &["\n\r\n"]), None);
    }

    #[test]
    fn a_line_that_repeats_the_step_is_no_progress() {
        let lines = ["step 4\nstep 5\nstep 5\nalive\nstep 5\n"];
        assert_eq!(after(r"step (\d+)", &lines), Some((Some(5), 2)));
        assert_eq!(after(r"step \d+", &lines), Some((None, 4)));
    }

    #[test]
    fn a_bar_counts_as_soon_as_it_is_drawn_with_a_new_step() {
        let bar = |step| format!("\r\x1b[2K 9%|█▏ | \x1b[32m{step}\x1b[0m/99 [00:01]");
        let pattern = r"▏ \| (\d+)/99";
        assert_eq!(after(pattern, &[&bar(7)]), Some((Some(7), 1)));
        assert_eq!(after(pattern, &[&bar(7), "\r \ralive\n", &bar(7)]), Some((Some(7), 1)));
        assert_eq!(after(pattern, &[&bar(7), &bar(8), "\n"]), Some((Some(8), 2)));
        assert_eq!(after("/99", &[&bar(7), &bar(8), "\n"]), Some((None, 2)));
    }

    #[test]
    fn a_step_that_a_full_buffer_has_cut_is_not_taken_for_a_lower_one() {
        let block = format!("{:>STDIO_BLOCK$}", "\rstep 11\rstep 1");
        assert_eq!(after(r"step (\d+)", &[&block, "2"]), Some((Some(12), 2)));
    }

    #[test]
    fn an_endless_line_is_matched_by_its_start() {
        let (mut finder, now) = (finder(r"step (\d+)"), Instant::now());
        finder.feed(b"step 4 ", now);
        (0..100).for_each(|_| finder.feed(&[b'x'; 1 << 16], now));
        assert_eq!(finder.line.len(), MATCHED_BYTES);
        finder.end_line(now);
        assert_eq!(finder.take_advance().unwrap().highest_step, Some(4));
    }

    #[test]
    fn the_rate_is_the_recent_one_and_falls_in_a_stall() {
        let (mut finder, began) = (finder(r"(\d+)"), Instant::now());
        let at = |second| began + Duration::from_secs(second);
        for second in 0..=100 {
            let step = if second < 50 { second } else { 5 * second };
            finder.feed(format!("{step}\n").as_bytes(), at(second));
        }
        assert_eq!([101, 111].map(|it| finder.rate(at(it))), [Some(5.0), Some(2.5)]);
        assert!(!finder.take_advance().unwrap().has_gone_back);
        finder.feed(b"0\n", at(112));
        assert_eq!(finder.rate(at(112)), None);
        assert!(finder.take_advance().unwrap().has_gone_back);
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn it_does_not_matter_where_reads_end(
            lines in prop::collection::vec((any::<Option<u32>>(), any::<Vec<u8>>()), 0..12),
            size in 1..40usize,
        ) {
            let (mut finder, mut bytes) = (finder(r"^step (\d+);"), Vec::new());
            for (step, junk) in &lines {
                bytes.extend(step.map_or(String::new(), |it| format!("\x1b[1mstep {it};")).bytes());
                bytes.extend(junk.iter().chain(b"\n"));
            }
            bytes.chunks(size).for_each(|read| finder.feed(read, Instant::now()));
            let mut steps: Vec<_> = lines.iter().filter_map(|it| it.0.map(u64::from)).collect();
            steps.dedup();
            let found = finder.take_advance().unwrap_or_default();
            prop_assert_eq!(found.lines, steps.len() as u64);
            prop_assert_eq!(found.highest_step, steps.iter().copied().max());
        }
    }
}
