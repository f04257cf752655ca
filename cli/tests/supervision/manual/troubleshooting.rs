//! The messages that the page on troubleshooting quotes.

use super::{files, read, root};

/// The lines of the product's code that have a string, without comments and tests.
fn lines_with_strings() -> Vec<String> {
    let mut lines = Vec::new();
    for file in files(root(), "rs") {
        let path = file.strip_prefix(root()).unwrap().to_str().unwrap();
        if ["tests", "fixtures/", "examples/", "simulation"].iter().any(|it| path.contains(it)) {
            continue;
        }
        let text = read(path);
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        // A string may go on in the next line, after a backslash.
        let code = String::from_iter(code.split("\\\n").map(str::trim_start));
        let is_wanted = |line: &&str| line.contains('"') && !line.trim_start().starts_with("//");
        lines.extend(code.lines().filter(is_wanted).map(str::to_owned));
    }
    lines
}

/// Whether `line` has the parts of `message` in their order. A `…` stands for any text.
fn has(line: &str, message: &str) -> bool {
    let mut parts = message.split('…').map(str::trim);
    parts.try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[test]
fn each_message_is_in_the_source() {
    let (page, lines) = (read("docs/guides/troubleshooting.md"), lines_with_strings());
    let cells =
        page.lines().filter(|row| row.starts_with("| `")).filter_map(|it| it.split('|').nth(1));
    let messages = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    assert!(messages.len() > 30, "the page's tables were not understood");
    let is_gone = |message: &&str| !lines.iter().any(|line| has(line, message));
    assert_eq!(Vec::from_iter(messages.into_iter().filter(is_gone)), [""; 0]);
}
