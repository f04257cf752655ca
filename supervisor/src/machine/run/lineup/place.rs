//! Reading where a rank is from its stack.

use launch_runner_core::escape;

use crate::model::text;

/// A path with one of these is not the user's own code.
const LIBRARY_PATHS: [&str; 4] = ["/site-packages/", "/dist-packages/", "/lib/python", "<frozen "];
const MAX_NAME: usize = 80;

struct Frame<'a> {
    path: &'a str,
    line: &'a str,
    function: &'a str,
}

/// The frames of the form `File "train.py", line 12 in load_shard`, the innermost first.
fn frames(stack: &str) -> impl Iterator<Item = Frame<'_>> {
    stack.lines().filter_map(|frame| {
        let (path, rest) = frame.strip_prefix("File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(Frame { path, line, function })
    })
}

/// The innermost frame of the user's own code, or else of any.
pub fn describe(stack: &str) -> Option<String> {
    let is_own = |frame: &Frame<'_>| !LIBRARY_PATHS.iter().any(|it| frame.path.contains(it));
    let frame = frames(stack).find(is_own).or_else(|| frames(stack).next())?;
    let [function, file, line] = [frame.function, frame.path.rsplit('/').next()?, frame.line]
        .map(|it| escape::line(&text::cut(it, MAX_NAME)));
    Some(format!("`{function}` ({file}:{line})"))
}

/// Some waits are in no record: Gloo's `recv`, a store's `get`, and the making of a group.
pub fn may_wait_for_a_peer(stack: &str) -> bool {
    frames(stack).next().is_some_and(|frame| {
        frame.path.contains("torch/distributed/") && frame.function != "destroy_process_group"
    })
}
