//! Passing the ranks' results on to the head.
//!
//! A rank connects, and writes its attempt, its rank and the length of its result, as little-endian
//! numbers of 32, 32 and 64 bits. The result follows. The rank gets one byte once the head has
//! stored all of it, and only then exits. So no job ends while a result is on its way.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use super::Head;
use crate::os::OrLog;
use crate::protocol::{CallFromAgent, MAX_RESULT_BYTES, ResultPiece};

const PIECES_IN_FLIGHT: u32 = 4;

/// Serves one rank after the other, since all share one connection to the head anyway.
pub(super) fn serve(listener: &UnixListener, window: u32, head: &Head) {
    let mut unstored = 0;
    while let Some((rank, _)) = listener.accept().or_log("wait for a rank's result") {
        let piece_size = (window / PIECES_IN_FLIGHT).max(1).into();
        pass_on(rank, piece_size, head, &mut unstored).or_log("pass on a rank's result");
    }
}

/// `unstored` counts the pieces that the head has not answered. A rank that is killed leaves some.
fn pass_on(
    mut stream: UnixStream,
    piece_size: u64,
    head: &Head,
    unstored: &mut u32,
) -> io::Result<()> {
    let attempt = u32::from_le_bytes(read_array(&mut stream)?);
    let rank = u32::from_le_bytes(read_array(&mut stream)?);
    let mut remaining = u64::from_le_bytes(read_array(&mut stream)?);
    if remaining > MAX_RESULT_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    while remaining > 0 {
        let mut bytes = vec![0; remaining.min(piece_size) as usize];
        stream.read_exact(&mut bytes)?;
        remaining -= bytes.len() as u64;
        (head.send)(CallFromAgent::Result(ResultPiece { attempt, rank, remaining, bytes }));
        *unstored += 1;
        while *unstored >= if remaining > 0 { PIECES_IN_FLIGHT } else { 1 } {
            head.messages.recv().map_err(io::Error::other)?;
            *unstored -= 1;
        }
    }
    stream.write_all(b"\n")
}

fn read_array<const N: usize>(stream: &mut UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}
