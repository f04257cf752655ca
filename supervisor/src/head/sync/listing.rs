//! What `--sync` copies: the folder's entries, and what has changed among them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use launch_runner_core::Error;

use crate::protocol::SyncPart;

/// Each entry under its path, with the time of a file's last change. A folder sorts before its
/// contents.
#[derive(Default)]
pub struct Listing(BTreeMap<OsString, (SyncPart, (i64, i64))>);

impl Listing {
    /// This takes as long as the folder is large or its disk is slow.
    pub fn of(root: &Path) -> Result<Self, Error> {
        let mut walk = ignore::WalkBuilder::new(root);
        // As for git, the rules above the folder count only up to its repository's root.
        let is_tracked = root.ancestors().any(|folder| folder.join(".git").exists());
        walk.require_git(is_tracked).parents(is_tracked);
        walk.hidden(false).filter_entry(|entry| entry.file_name() != ".git");
        let mut listing = Self::default();
        for entry in walk.build() {
            let entry = entry.map_err(|error| unreadable(&error))?;
            let Ok(path) = entry.path().strip_prefix(root) else { continue };
            if entry.depth() > 0 {
                let added = listing.add(entry.path(), path.into());
                added.map_err(|error| unreadable_at(entry.path(), &error))?;
            }
        }
        Ok(listing)
    }

    /// Sockets, pipes and devices are not copied.
    fn add(&mut self, whole: &Path, path: OsString) -> io::Result<()> {
        let (found, key) = (fs::symlink_metadata(whole)?, path.clone());
        let entry = if found.is_symlink() {
            (SyncPart::Link { path, target: fs::read_link(whole)?.into() }, (0, 0))
        } else if found.is_dir() {
            (SyncPart::Folder(path), (0, 0))
        } else if found.is_file() {
            let mode = found.permissions().mode() & 0o777;
            (SyncPart::File { path, mode }, (found.ctime(), found.ctime_nsec()))
        } else {
            return Ok(());
        };
        self.0.insert(key, entry);
        Ok(())
    }

    /// The parts that turn a copy of `earlier` into a copy of this.
    pub fn changes_since(&self, earlier: &Self) -> Vec<SyncPart> {
        let stale = earlier.0.iter().rev().filter(|(path, old)| self.0.get(*path) != Some(old));
        let new = self.0.iter().filter(|(path, new)| earlier.0.get(*path) != Some(new));
        let removals = stale.map(|(path, _)| SyncPart::Remove(path.clone()));
        removals.chain(new.map(|(_, (part, _))| part.clone())).collect()
    }
}

pub fn unreadable_at(path: &Path, error: &io::Error) -> Error {
    unreadable(&format_args!("{}: {error}", path.display()))
}

fn unreadable(error: &dyn std::fmt::Display) -> Error {
    Error::usage(format!("--sync cannot read {error}"))
        .hint("list it in .gitignore to leave it out")
}
