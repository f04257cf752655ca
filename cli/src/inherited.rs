//! Files that the program which has started `launch` has left open for it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::FromRawFd;

use launch_runner_core::Error;

/// The file with the descriptor `number`. No child process inherits it.
///
/// # Safety
///
/// The process must not have opened a file under that number, and must not call this twice with it.
pub unsafe fn file(number: &OsStr) -> Result<File, Error> {
    // SAFETY: the call only sets a flag, and fails for a number that is no descriptor.
    let take = |number: &i32| unsafe { libc::fcntl(*number, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
    let parsed = number.to_str().and_then(|text| text.parse().ok());
    let descriptor = parsed.filter(|number| *number > libc::STDERR_FILENO).filter(take);
    let descriptor = descriptor.ok_or_else(|| {
        Error::usage(format!("{number:?} is not an open file descriptor above 2"))
            .hint("leave one open for launch, as `3>FILE` does in a shell")
    })?;
    // SAFETY: it is open, and nothing else owns it, as the caller has promised.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}
