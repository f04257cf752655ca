//! Reads a user's file, however an editor saved it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use launch_runner_core::Error;
use launch_runner_core::limits::MAX_FILE_BYTES;

/// Reads a file or a pipe as [`decode`] does, refusing one of more than [`MAX_FILE_BYTES`].
pub fn read(path: impl AsRef<Path>) -> Result<String, Error> {
    let path = path.as_ref();
    decode(&read_bytes(path)?).map_err(|error| error.at(path.display()))
}

/// Decodes UTF-8 or UTF-16, drops byte-order marks, and ends every line with `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    if let Some(text) = utf16(bytes) {
        return normalize(text?);
    }
    let text = std::str::from_utf8(bytes).map_err(|error| {
        let line = 1 + bytes.iter().take(error.valid_up_to()).filter(|&&b| b == b'\n').count();
        Error::usage(format!("line {line} is not UTF-8 text")).hint("save the file as UTF-8")
    })?;
    normalize(text.to_owned())
}

/// As [`decode`], for formats in which only a comment can hold anything but ASCII.
pub(crate) fn decode_lossy(bytes: Vec<u8>) -> Result<String, Error> {
    normalize(match utf16(&bytes) {
        Some(text) => text?,
        None => String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    })
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, Error> {
    if let Some(copy) = kept().as_ref().and_then(|copies| copies.get(path)) {
        return Ok(copy.clone());
    }
    let file = File::open(path).map_err(|error| unreadable(&error));
    let bytes = file.and_then(read_limited).map_err(|error| error.at(path.display()))?;
    if let Some(copies) = &mut *kept() {
        copies.insert(path.to_owned(), bytes.clone());
    }
    Ok(bytes)
}

fn kept() -> MutexGuard<'static, Option<BTreeMap<PathBuf, Vec<u8>>>> {
    static COPIES: Mutex<Option<BTreeMap<PathBuf, Vec<u8>>>> = Mutex::new(None);
    COPIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on this process reads each file once, and takes `copies` in place of those files. A
/// submitted job thus reads what its submitter has read.
#[doc(hidden)] // For the `launch` command alone.
pub fn use_copies(copies: impl IntoIterator<Item = (PathBuf, Vec<u8>)>) {
    kept().get_or_insert_default().extend(copies);
}

/// The files that have been read since [`use_copies`].
#[doc(hidden)] // For the `launch` command alone.
pub fn copies() -> BTreeMap<PathBuf, Vec<u8>> {
    kept().clone().unwrap_or_default()
}

pub(crate) fn read_limited(source: impl Read) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(&error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(Error::usage(format!(
            "larger than the limit of {limit} MiB for an input file"
        ))
        .hint("check that this is the input that you meant"));
    }
    Ok(bytes)
}

/// The user's text, quoted for a message: cut short, and with control characters escaped.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 80;
    let mut shown = String::new();
    for character in text.chars().take(MAX_CHARS) {
        match character {
            '\t' => shown.push(' '),
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    let more = if text.chars().nth(MAX_CHARS).is_some() { "..." } else { "" };
    format!("`{shown}{more}`")
}

/// A message with the middle of each very long line left out, since it may repeat megabytes of input.
pub fn shortened(message: &str) -> String {
    const KEPT_CHARS: usize = 500;
    let shorten = |line: &str| {
        let head = line.char_indices().nth(KEPT_CHARS);
        match head.zip(line.char_indices().nth_back(KEPT_CHARS)) {
            Some(((head, _), (tail, _))) if head < tail => {
                format!("{} ... {}", &line[..head], &line[tail..])
            }
            _ => line.to_owned(),
        }
    };
    message.split_inclusive('\n').map(shorten).collect()
}

/// A number made of digits alone: `str::parse` would also take a sign.
pub(crate) fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    is_digits(text).then(|| text.parse().ok()).flatten()
}

pub(crate) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn unreadable(error: &io::Error) -> Error {
    let (message, hint) = match error.kind() {
        io::ErrorKind::NotFound => {
            ("no such file".to_owned(), "check the path; a relative one starts at this folder")
        }
        io::ErrorKind::IsADirectory => ("this is a folder".to_owned(), "name a file in it"),
        _ => (format!("cannot be read: {error}"), "check the path and its permissions"),
    };
    Error::usage(message).hint(hint)
}

/// `None` for bytes that are not UTF-16. Without a byte-order mark, a zero byte in the first
/// character shows that they are.
fn utf16(bytes: &[u8]) -> Option<Result<String, Error>> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return None,
    };
    let (pairs, rest) = bytes.as_chunks::<2>();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    Some(text.ok().filter(|_| rest.is_empty()).ok_or_else(|| {
        Error::usage("starts as UTF-16 text, but is not valid UTF-16")
            .hint("save the file as UTF-8")
    }))
}

fn normalize(mut text: String) -> Result<String, Error> {
    if text.contains('\0') {
        return Err(Error::usage("contains NUL bytes, so it is not UTF-8 or UTF-16 text")
            .hint("save the file as plain UTF-8 text"));
    }
    if text.contains('\r') {
        text = if text.contains('\n') {
            text.replace("\r\r\n", "\n").replace("\r\n", "\n")
        } else {
            text.replace('\r', "\n")
        };
    }
    // Files that were joined with `cat` have a mark at the start of each part.
    if text.contains('\u{feff}') {
        text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    }
    // DOS tools end a file with Ctrl-Z.
    text.truncate(text.trim_end_matches('\u{1a}').len());
    Ok(text)
}
