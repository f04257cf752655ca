//! Keeping the folder of `--sync` as it was when a job was submitted.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use launch_runner_core::Error;

use super::SyncFolder;
use super::listing::{Listing, unreadable_at};
use crate::protocol::SyncPart;

/// Each entry, with its contents if it is a file.
type Packed = Vec<(SyncPart, Vec<u8>)>;

impl SyncFolder {
    /// Copies what would be sent from `root` into the new folder `copy`.
    pub fn copy(root: &Path, copy: &Path) -> Result<(), Error> {
        let parts = entries(root)?.into_iter().map(|part| (part, ()));
        write(parts, copy, |path, ()| fs::copy(root.join(path), copy.join(path)).map(drop))
    }
}

/// What `--sync` would send from `root`, as bytes. Refuses more than `limit` of them.
pub fn pack(root: &Path, limit: u64) -> Result<Vec<u8>, Error> {
    let (mut packed, mut size) = (Packed::new(), 0u64);
    for part in entries(root)? {
        let mut contents = Vec::new();
        if let SyncPart::File { path, .. } = &part {
            let path = root.join(path);
            let unreadable = |error| unreadable_at(&path, &error);
            size = size.saturating_add(path.metadata().map_err(unreadable)?.len());
            if size > limit {
                let (limit, path) = (limit >> 20, path.display());
                return Err(Error::usage(format!(
                    "--sync can store at most {limit} MiB with this launcher, and passes that at {path}"
                ))
                .hint("list large files in .gitignore or .ignore, or put the code in the image"));
            }
            contents = fs::read(&path).map_err(unreadable)?;
        }
        packed.push((part, contents));
    }
    postcard::to_stdvec(&packed)
        .map_err(|error| Error::usage(format!("--sync has failed: {error}")))
}

/// Makes the folder `copy` from the bytes of [`pack`].
pub fn unpack(bytes: &[u8], copy: &Path) -> Result<(), Error> {
    let packed: Packed = postcard::from_bytes(bytes)
        .map_err(|_| Error::usage("the job's code is damaged").hint("submit it again"))?;
    write(packed, copy, |path, contents| fs::write(copy.join(path), contents))
}

fn entries(root: &Path) -> Result<Vec<SyncPart>, Error> {
    Ok(Listing::of(root)?.changes_since(&Listing::default()))
}

/// `write_file` gets a file's path within `copy`.
fn write<T>(
    parts: impl IntoIterator<Item = (SyncPart, T)>,
    copy: &Path,
    write_file: impl Fn(&Path, T) -> io::Result<()>,
) -> Result<(), Error> {
    let failed = |path: &Path, error: io::Error| {
        Error::usage(format!(
            "--sync cannot copy {} to {}: {error}",
            path.display(),
            copy.display()
        ))
        .hint("make room there, or list it in .gitignore to leave it out")
    };
    // With this, the rules of a repository above the copy do not apply when it is listed.
    fs::create_dir_all(copy.join(".git")).map_err(|error| failed(".".as_ref(), error))?;
    for (part, contents) in parts {
        let (copied, path) = match part {
            SyncPart::Folder(path) => (fs::create_dir(copy.join(&path)), path),
            SyncPart::Link { path, target } => (symlink(target, copy.join(&path)), path),
            SyncPart::File { path, mode } => {
                let set_mode =
                    |()| fs::set_permissions(copy.join(&path), PermissionsExt::from_mode(mode));
                (write_file(path.as_ref(), contents).and_then(set_mode), path)
            }
            _ => continue,
        };
        copied.map_err(|error| failed(path.as_ref(), error))?;
    }
    Ok(())
}
