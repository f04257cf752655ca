//! Writing the files of a call's input. In it, each file's contents follow a line `LENGTH PATH`.

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::path::{Component, Path};

use super::Head;
use crate::protocol::{CallFromAgent, CallToAgent};

const MAX_LINE: u64 = 1 << 10;

/// The input, as its pieces arrive.
pub struct Pieces<'a> {
    head: &'a Head,
    /// How many bytes have yet to arrive.
    due: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(head: &'a Head, size: u64) -> Self {
        Self { head, due: size, piece: io::Cursor::default() }
    }
}

impl BufRead for Pieces<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.due > 0 && self.piece.fill_buf()?.is_empty() {
            let Ok(CallToAgent::Input(bytes)) = self.head.messages.recv() else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            (self.head.send)(CallFromAgent::InputWritten);
            self.due = self.due.saturating_sub(bytes.len() as u64);
            self.piece = io::Cursor::new(bytes);
        }
        self.piece.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.piece.consume(amount);
    }
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.piece.read(buffer)
    }
}

pub fn unpack(mut input: impl BufRead, folder: &Path) -> io::Result<()> {
    loop {
        let mut line = String::new();
        if input.by_ref().take(MAX_LINE).read_line(&mut line)? == 0 {
            return Ok(());
        }
        let (length, path) = parse(&line).ok_or_else(damaged)?;
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let (mut file, mut contents) = (File::create_new(path)?, input.by_ref().take(length));
        // `io::copy` would pass every byte through a small buffer of its own.
        while contents.limit() > 0 {
            let bytes =
                Some(contents.fill_buf()?).filter(|it| !it.is_empty()).ok_or_else(damaged)?;
            file.write_all(bytes)?;
            let written = bytes.len();
            contents.consume(written);
        }
    }
}

fn parse(line: &str) -> Option<(u64, &Path)> {
    let (length, path) = line.strip_suffix('\n')?.split_once(' ')?;
    let stays_inside = Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
    Some((length.parse().ok()?, Path::new(path))).filter(|_| stays_inside)
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the input of the call is damaged")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use proptest::prelude::*;

    use super::*;

    fn unpack_pieces(bytes: &[u8], step: usize, folder: &Path) -> io::Result<()> {
        let (sender, messages) = mpsc::channel();
        bytes.chunks(step).for_each(|it| sender.send(CallToAgent::Input(it.into())).unwrap());
        let head = Head { messages, send: Box::new(drop) };
        unpack(Pieces::new(&head, bytes.len() as u64), folder)
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn files_survive_any_cutting(
            files in prop::collection::btree_map("(d/)?[ab]( c)?", any::<Vec<u8>>(), 0..4),
            step in 1..200usize,
        ) {
            let entry = |(path, bytes): (&String, &Vec<u8>)| {
                [format!("{} {path}\n", bytes.len()).as_bytes(), bytes].concat()
            };
            let folder = tempfile::tempdir()?;
            unpack_pieces(&Vec::from_iter(files.iter().flat_map(entry)), step, folder.path())?;
            for (path, bytes) in &files {
                prop_assert_eq!(&fs::read(folder.path().join(path))?, bytes);
            }
        }
    }

    #[test]
    fn a_damaged_input_is_refused() {
        for text in ["1 ../a\nx", "1 /a\nx", "2 a\nx", "x a\n", "0 a", "0\n"] {
            let folder = tempfile::tempdir().unwrap();
            let error = unpack_pieces(text.as_bytes(), 3, folder.path()).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{text:?}");
        }
    }
}
