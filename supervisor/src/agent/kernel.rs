//! What the kernel knows of a failure: a kill for memory, and a GPU's Xid.
//!
//! These files are the kernel's own, so reading them never waits for a disk. Where they are absent
//! or forbidden, nothing is added to a failure.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use launch_runner_core::escape;

use crate::model::{text, units};
use crate::os;
use crate::protocol::ProcessExit;

/// A read of the log fails unless a whole record fits.
const RECORD_SIZE: usize = 8 << 10;
/// A log that grows as fast as it is read must not hold the agent up.
const MAX_RECORDS: usize = 20_000;
const MAX_QUOTE: usize = 200;
/// What a shell exits with when SIGKILL has ended its program.
const KILLED: u8 = 137;

/// Follows the kernel's log and the memory cgroup from the start of an attempt.
#[derive(Default)]
pub struct KernelWatch {
    log: Option<File>,
    /// The file that counts the cgroup's kills, and how many of them are accounted for.
    counter: Option<(PathBuf, u64)>,
    /// The id and the size of each process that the log says was killed for memory.
    kills: Vec<(i32, u64)>,
    xid: Option<String>,
}

impl KernelWatch {
    pub fn begin() -> Self {
        if os::native() { Self::under(Path::new("/")) } else { Self::default() }
    }

    fn under(root: &Path) -> Self {
        let mut options = File::options();
        let log = options.read(true).custom_flags(libc::O_NONBLOCK).open(root.join("dev/kmsg"));
        let log = log.and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log)).ok();
        Self { log, counter: find_counter(root), ..Self::default() }
    }

    /// Adds what the kernel knows to the exit of process `pid`. `last_size` is its memory in bytes
    /// when that was last measured.
    pub fn explain(&mut self, ended: &mut ProcessExit, pid: i32, last_size: Option<u64>) {
        if !ended.is_failure || ended.was_stopped || ended.exit.problem.is_some() {
            return;
        }
        self.read_log();
        let exit = &mut ended.exit;
        if exit.code == KILLED {
            exit.problem = self.confirm_kill(pid, last_size);
        }
        if let Some(xid) = &self.xid {
            exit.problem = Some(format!("{}; its host has logged \"{xid}\"", exit.fate()));
        }
    }

    fn confirm_kill(&mut self, pid: i32, last_size: Option<u64>) -> Option<String> {
        let is_counted = self.counter.as_mut().is_some_and(|(path, known)| {
            let has_risen = count_kills(path).is_some_and(|kills| kills > *known);
            *known += u64::from(has_risen);
            has_risen
        });
        let logged = self.kills.iter().rfind(|(killed, _)| *killed == pid);
        let (source, size) = match (logged, &self.kills[..]) {
            (Some((_, size)), _) => ("the kernel's log", Some(*size)),
            _ if !is_counted => return None,
            // The log has another id for a process in a container, or under a wrapper.
            (None, [(_, size)]) => ("its cgroup", Some(*size)),
            (None, _) => ("its cgroup", last_size),
        };
        let size = size.map(|bytes| format!(" at {}", units::size(bytes))).unwrap_or_default();
        Some(format!("{}{size}, according to {source}", text::OUT_OF_MEMORY))
    }

    fn read_log(&mut self) {
        let Some(log) = &mut self.log else { return };
        let mut record = vec![0; RECORD_SIZE];
        for _ in 0..MAX_RECORDS {
            let length = match log.read(&mut record) {
                Ok(length @ 1..) => length,
                // Some records were overwritten, and the next read gives the oldest that is left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                _ => return,
            };
            for line in String::from_utf8_lossy(&record[..length]).lines() {
                self.kills.extend(parse_kill(line));
                // The first Xid is the cause, and those that follow are mostly its effects.
                if let Some(at) = line.find("NVRM: Xid").filter(|_| self.xid.is_none()) {
                    self.xid = Some(escape::line(&text::cut(&line[at..], MAX_QUOTE)));
                }
            }
        }
    }
}

/// The id and the resident bytes in `Killed process 7 (python) total-vm:9kB, anon-rss:4kB, ...`.
fn parse_kill(line: &str) -> Option<(i32, u64)> {
    let (pid, rest) = line.split_once("Killed process ")?.1.split_once(' ')?;
    let sizes = rest.rsplit_once("total-vm:")?.1.split("-rss:").skip(1);
    let kib = sizes.filter_map(|it| it.split_once("kB")?.0.parse::<u64>().ok());
    Some((pid.parse().ok()?, kib.reduce(u64::saturating_add)?.saturating_mul(1024)))
}

/// The counter of this process's memory cgroup, in version 1 or 2, and its value.
fn find_counter(root: &Path) -> Option<(PathBuf, u64)> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let mount = root.join("sys/fs/cgroup");
    groups.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, name) = match controllers {
            "memory" => (mount.join("memory"), "memory.oom_control"),
            "" => (mount.clone(), "memory.events"),
            _ => return None,
        };
        // A group may have no controller of its own, and a container sees its group as the root.
        let mut files = Path::new(group).ancestors().map(|it| mount.join(it).join(name));
        files.find_map(|path| count_kills(&path).map(|kills| (path, kills)))
    })
}

fn count_kills(path: &Path) -> Option<u64> {
    let counters = fs::read_to_string(path).ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::model::Exit;

    const KILL: &str = "3,91,5,-;Memory cgroup out of memory: Killed process 77 (a-rss:9kB) \
        total-vm:9000000kB, anon-rss:2097152kB, file-rss:1048576kB, shmem-rss:0kB, UID:0";

    /// A folder that stands in for the root of a host.
    struct Host(tempfile::TempDir);

    impl Host {
        fn with(files: &[(&str, &str)]) -> Self {
            let host = Self(tempfile::tempdir().unwrap());
            files.iter().for_each(|(name, text)| host.write(name, text));
            host
        }

        fn write(&self, name: &str, text: &str) {
            let path = self.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn log(&self, line: &str) {
            let log = File::options().append(true).open(self.0.path().join("dev/kmsg"));
            writeln!(log.unwrap(), "{line}").unwrap();
        }
    }

    fn problem(watch: &mut KernelWatch, pid: i32, code: u8) -> Option<String> {
        let mut ended = ProcessExit {
            exit: Exit { code, ..Exit::default() },
            is_failure: true,
            was_stopped: false,
            is_helper: false,
            traceback_age: None,
        };
        watch.explain(&mut ended, pid, Some(5 << 20));
        ended.exit.problem
    }

    #[test]
    fn the_log_confirms_only_a_new_kill_of_the_same_process() {
        let host = Host::with(&[("dev/kmsg", KILL)]);
        let mut watch = KernelWatch::under(host.0.path());
        assert_eq!(problem(&mut watch, 77, KILLED), None);
        host.log(KILL);
        assert_eq!(problem(&mut watch, 78, KILLED), None);
        assert_eq!(
            problem(&mut watch, 77, KILLED).unwrap(),
            "was killed for lack of memory at 3.0 GiB, according to the kernel's log"
        );
    }

    #[test]
    fn each_kill_that_a_cgroup_counts_confirms_one_exit() {
        for (group, counter) in [
            ("4:memory:/job/step\n0::/\n", "sys/fs/cgroup/memory/job/step/memory.oom_control"),
            ("0::/job/step\n", "sys/fs/cgroup/job/memory.events"),
        ] {
            let before = "oom_kill_disable 0\noom_kill 2\n";
            let host = Host::with(&[("proc/self/cgroup", group), (counter, before)]);
            let mut watch = KernelWatch::under(host.0.path());
            assert_eq!(problem(&mut watch, 7, KILLED), None);
            host.write(counter, "oom_kill 3\n");
            assert_eq!(problem(&mut watch, 7, 1), None);
            assert_eq!(
                problem(&mut watch, 7, KILLED).unwrap(),
                "was killed for lack of memory at 5.0 MiB, according to its cgroup"
            );
            assert_eq!(problem(&mut watch, 8, KILLED), None);
        }
    }

    #[test]
    fn the_first_xid_is_quoted() {
        let host = Host::with(&[("dev/kmsg", "")]);
        let mut watch = KernelWatch::under(host.0.path());
        host.log("4,7,9,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.");
        host.log("4,8,9,-;NVRM: Xid (PCI:0000:3b:00): 45, Ch 00000008");
        assert_eq!(
            problem(&mut watch, 7, 1).unwrap(),
            "exited with code 1; its host has logged \
             \"NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\""
        );
    }
}
