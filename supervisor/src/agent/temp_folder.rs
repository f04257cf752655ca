//! The agent's private temporary folder.
//!
//! One full disk should not end a job, so there are several places for it, which are tried in order.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use launch_runner_core::Error;

use crate::os::{self, OrLog, limits};

const OTHER_PLACES: [&str; 3] = ["/tmp", "/dev/shm", "/var/tmp"];
/// A scratch file is made where there is room for this much.
const SCRATCH_SIZE: usize = 128 << 10;

/// It is named before the agent forks, so either process can remove it, and made on first use.
pub struct TempFolder(Arc<TempFiles>);

/// Writes files in it, from any thread.
pub struct TempFiles {
    /// Each with whether it has been made.
    folders: Vec<(PathBuf, AtomicBool)>,
    warning: OnceLock<String>,
    has_warned: AtomicBool,
}

impl TempFolder {
    pub fn new() -> Self {
        let own = std::env::temp_dir();
        let others = OTHER_PLACES.map(PathBuf::from).into_iter().filter(|other| *other != own);
        Self::within([own.clone()].into_iter().chain(others))
    }

    fn within(places: impl Iterator<Item = PathBuf>) -> Self {
        let folder = |it: PathBuf| (it.join(format!("launch-{:016x}", os::random())), false.into());
        let folders = places.map(folder).collect();
        Self(Arc::new(TempFiles { folders, warning: OnceLock::new(), has_warned: false.into() }))
    }

    pub fn files(&self) -> Arc<TempFiles> {
        Arc::clone(&self.0)
    }

    /// Says, once, that a file had to go to another place.
    pub fn take_warning(&self) -> Option<String> {
        self.0.warning.get().filter(|_| !self.0.has_warned.swap(true, Ordering::Relaxed)).cloned()
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        for (folder, _) in &self.0.folders {
            match fs::remove_dir_all(folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => drop(result.or_log("remove the temporary folder")),
            }
        }
    }
}

impl TempFiles {
    /// Writes a file called `name`, and gives its path.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<PathBuf, Error> {
        let write = |path: &Path| {
            fs::write(path, contents).inspect_err(|_| {
                fs::remove_file(path).or_log("remove a part of a temporary file");
            })
        };
        self.create(name, write).map(|(path, ())| path)
    }

    /// Calls `create` with the path of `name` in each place, until it succeeds.
    pub fn create<T>(
        &self,
        name: &str,
        create: impl Fn(&Path) -> io::Result<T>,
    ) -> Result<(PathBuf, T), Error> {
        let mut first_failure = None;
        for (folder, is_made) in &self.folders {
            let path = folder.join(name);
            match make_once(folder, is_made).and_then(|()| create(&path)) {
                Ok(created) => {
                    if let Some(Error { message, .. }) = first_failure {
                        let place = folder.parent().unwrap_or(folder).display();
                        self.warning.get_or_init(|| format!("{message}; using {place} instead"));
                    }
                    return Ok((path, created));
                }
                // A backend may pass on a `TMPDIR` that only the head's host has.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    let action = format!("write {}", path.display());
                    first_failure.get_or_insert(limits::cannot(action, &error));
                }
            }
        }
        let mut error = first_failure.unwrap_or(Error::cluster("there is no temporary folder"));
        error.hint.get_or_insert("set TMPDIR on that host to a folder with room".into());
        Err(error)
    }

    /// The path of the file called `name`, if it has been written.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let made = self.folders.iter().filter(|(_, is_made)| is_made.load(Ordering::Relaxed));
        made.map(|(folder, _)| folder.join(name)).find(|path| path.exists())
    }

    /// An empty file with no name.
    pub fn scratch_file(&self) -> Result<File, Error> {
        let path = self.write("scratch", &vec![0; SCRATCH_SIZE])?;
        let file = File::options().read(true).write(true).truncate(true).open(&path);
        let file = file.and_then(|file| fs::remove_file(&path).map(|()| file));
        file.map_err(|error| limits::cannot(format_args!("open {}", path.display()), &error))
    }
}

fn make_once(folder: &Path, is_made: &AtomicBool) -> io::Result<()> {
    if !is_made.load(Ordering::Relaxed) {
        DirBuilder::new().mode(0o700).create(folder)?;
        is_made.store(true, Ordering::Relaxed);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_place_is_used_with_one_warning_and_left_empty() {
        let good = tempfile::tempdir().unwrap();
        let places = [good.path().join("absent"), "/dev/null".into(), good.path().into()];
        let folder = TempFolder::within(places.into_iter());
        let path = folder.files().write("a", b"text").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"text");
        assert_eq!(folder.files().find("a"), Some(path));
        assert!(folder.take_warning().unwrap().starts_with("cannot write /dev/null/launch-"));
        assert_eq!(folder.take_warning(), None);
        drop(folder);
        assert_eq!(fs::read_dir(&good).unwrap().count(), 0);
    }

    #[test]
    fn with_no_good_place_the_first_is_named() {
        let folder = TempFolder::within(["/dev/null".into(), "/dev/zero".into()].into_iter());
        let error = folder.files().write("a", b"").unwrap_err();
        assert!(error.message.starts_with("cannot write /dev/null/launch-"), "{error}");
    }
}
