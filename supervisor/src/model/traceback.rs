//! Reading the end of a process's error output.

pub const HEADER: &str = "Traceback (most recent call last)";

/// A traceback with more lines than this after it was dealt with, and is not why the process died.
const LINES_AFTER: usize = 8;
const PLAIN_LINES: usize = 10;
const TRACEBACK_LINES: usize = 30;

/// What programs print when a peer has died, in lower case.
const BROKEN_CONNECTION: [&str; 13] = [
    "broken pipe",
    "brokenpipeerror",
    "by peer",
    "collective operation timeout",
    "connection closed",
    "connection reset",
    "connection was likely closed",
    "distnetworkerror",
    "ncclremoteerror",
    "peer closed",
    "remote process exited",
    "socket closed",
    "timed out waiting",
];
/// These may mean the same, but are as often about a server or a file outside the job.
const POSSIBLY_BROKEN_CONNECTION: [&str; 9] = [
    "connect error",
    "connecterror",
    "connection aborted",
    "connection error",
    "connection refused",
    "connectionerror",
    "eoferror",
    "remote end closed connection",
    "server disconnected",
];

/// What a collective library prints when its peer has closed the connection, and not merely been
/// slow. They count only on a line that also has one of the libraries' names.
const CLOSED_CONNECTION: [&str; 5] = [
    "broken pipe",
    "by peer",
    "connection was likely closed",
    "remote process exited",
    "socket closed",
];
/// The last is no name, but only Gloo words it so.
const COLLECTIVE_LIBRARIES: [&str; 4] =
    ["gloo", "nccl", "torch.distributed", "connection closed by peer"];
const TIME_OUTS: [&str; 2] = ["collective operation timeout", "timed out waiting"];
/// Gloo aborts with this when a peer sends more than the rank expects.
const SIZE_MISMATCH: &str = "op.preamble.length <= op.nbytes";

/// The traceback that `output` ends with.
pub fn final_traceback(output: &str) -> Option<String> {
    let lines = visible_lines(output);
    let lines = &lines[lines.iter().rposition(|line| line.contains(HEADER))?..];
    let last_frame = lines.iter().rposition(|line| line.trim_start().starts_with("File \""))?;
    let after = lines[last_frame..].iter().filter(|line| !line.starts_with(' ')).count();
    if after > LINES_AFTER {
        return None;
    }
    Some(match lines.len().saturating_sub(TRACEBACK_LINES) {
        0 | 1 => lines.join("\n"),
        cut => format!("{}\n  ...\n{}", lines[0], lines[cut..].join("\n")),
    })
}

/// The final traceback, or else the last few lines.
pub fn last_words(output: &str) -> String {
    final_traceback(output).unwrap_or_else(|| {
        let lines = visible_lines(output);
        lines[lines.len().saturating_sub(PLAIN_LINES)..].join("\n")
    })
}

/// Whether this error output says that a peer died first.
pub fn reports_lost_peer(words: &str) -> bool {
    contains_any(words, &BROKEN_CONNECTION)
}

/// Whether they might mean that.
pub fn may_report_lost_peer(words: &str) -> bool {
    contains_any(words, &POSSIBLY_BROKEN_CONNECTION)
}

/// Whether a collective failed because another rank had left.
pub fn reports_departed_rank(words: &str) -> bool {
    error_lines(words)
        .any(|line| has_any(&line, &CLOSED_CONNECTION) && has_any(&line, &COLLECTIVE_LIBRARIES))
}

/// Whether a collective failed because it had waited for too long.
pub fn reports_time_out(words: &str) -> bool {
    contains_any(words, &TIME_OUTS)
}

/// Whether the rank and a peer passed data of different sizes to a collective.
pub fn reports_size_mismatch(words: &str) -> bool {
    words.contains(SIZE_MISMATCH)
}

/// Whether Python's debugger has ended the program, as it does when it can read no command.
pub fn reports_debugger_quit(words: &str) -> bool {
    contains_any(words, &["bdbquit"])
}

fn contains_any(words: &str, phrases: &[&str]) -> bool {
    error_lines(words).any(|line| has_any(&line, phrases))
}

fn has_any(line: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| line.contains(phrase))
}

/// The lines in lower case. A traceback's source lines do not count.
fn error_lines(words: &str) -> impl Iterator<Item = String> {
    let in_traceback = words.contains(HEADER);
    words
        .lines()
        .filter(move |line| !(in_traceback && line.starts_with(' ')))
        .map(str::to_lowercase)
}

/// The code in `application called MPI_Abort(MPI_COMM_WORLD, 7)`.
pub fn abort_code(output: &str) -> Option<i32> {
    let arguments = output.split_once("application called MPI_Abort(")?.1.split_once(')')?.0;
    arguments.rsplit_once(", ")?.1.parse().ok()
}

/// The lines as a terminal would leave them, less the `[rank3]: ` that PyTorch puts before each.
fn visible_lines(output: &str) -> Vec<&str> {
    let visible = output.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.is_empty()));
    visible.map(without_rank_label).filter(|line| !line.trim().is_empty()).collect()
}

fn without_rank_label(line: &str) -> &str {
    let rest = line.strip_prefix("[rank").map(|rest| rest.trim_start_matches(char::is_numeric));
    rest.and_then(|rest| rest.strip_prefix("]: ")).unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAISED: &str = "step 1\n[rank2]: Traceback (most recent call last):\n\
        [rank2]:   File \"t.py\", line 9, in <module>\n\
        [rank2]:     retry(on=ConnectionError)\n[rank2]: ValueError: bad\n";

    #[test]
    fn a_traceback_is_cut_from_what_came_before() {
        insta::assert_snapshot!(last_words(RAISED), @r#"
        Traceback (most recent call last):
          File "t.py", line 9, in <module>
            retry(on=ConnectionError)
        ValueError: bad
        "#);
    }

    #[test]
    fn a_traceback_long_since_handled_is_not_final() {
        assert_eq!(final_traceback(&format!("{RAISED}{}", "step\n".repeat(20))), None);
    }

    #[test]
    fn only_the_error_itself_can_report_a_lost_peer() {
        assert!(!reports_lost_peer(&last_words(RAISED)));
        assert!(!may_report_lost_peer(&last_words(RAISED)));
        let in_source = RAISED.replace("ConnectionError", "BrokenPipeError");
        assert!(!reports_lost_peer(&last_words(&in_source)));
        let reset = RAISED.replace("ValueError: bad", "RuntimeError: Connection closed by peer");
        assert!(reports_lost_peer(&last_words(&reset)));
    }

    #[test]
    fn a_progress_bar_leaves_only_its_last_state() {
        assert_eq!(last_words("\r10%\r20%\r\nboom\n"), "20%\nboom");
    }
}
