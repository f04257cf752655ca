//! This process, as the plain data that planning takes.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use launch_plan::Caller;

/// This process's environment, working directory and host name.
pub fn current() -> &'static Caller {
    static CALLER: LazyLock<Caller> = LazyLock::new(|| {
        let system = rustix::system::uname();
        let mut caller = Caller::new(system.nodename().to_string_lossy(), working_directory());
        caller.env = std::env::vars_os().collect();
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
        caller.terminal = size.map(|size| (size.ws_col, size.ws_row)).filter(|size| size.0 > 0);
        caller
    });
    &CALLER
}

/// The directory by the name that the shell has for it. A link such as `/home` often leads to a
/// mount point that other hosts name differently.
fn working_directory() -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    std::env::var_os("PWD")
        .map(PathBuf::from)
        .filter(|pwd| pwd.is_absolute() && pwd.components().all(|c| c != Component::ParentDir))
        .filter(|pwd| identity(pwd).is_some_and(|id| Some(id) == identity(Path::new("."))))
        .or_else(|| std::env::current_dir().ok())
        .unwrap_or_else(|| ".".into())
}
