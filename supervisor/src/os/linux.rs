//! What only Linux offers: subreapers, `/proc` and pidfds.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, io};

use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal};

use super::{OrLog, Process};

/// A container may have no `/proc`, or one that numbers processes differently.
pub fn is_usable() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        std::env::var_os("LAUNCH_PORTABLE").is_none_or(|forced| forced != "1")
            && fs::read_link("/proc/self")
                .is_ok_and(|pid| pid.as_os_str() == &*super::own_pid().to_string())
    });
    *ANSWER
}

pub fn adopt_orphans() {
    process::set_child_subreaper(Some(process::getpid())).or_log("become a subreaper");
}

pub fn terminate_with_parent(command: &mut Command) {
    // SAFETY: it makes one system call.
    unsafe {
        command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?))
    };
}

pub fn link(pid: i32, name: &str) -> Option<String> {
    Some(fs::read_link(format!("/proc/{pid}/{name}")).ok()?.to_string_lossy().into_owned())
}

pub fn descendants(root: i32) -> Vec<Process> {
    static LISTS_CHILDREN: LazyLock<bool> =
        LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
    if !*LISTS_CHILDREN {
        let all = numbered_entries("/proc").filter_map(inspect).collect();
        return super::family(all, root, |_| false);
    }
    walk(root, children)
}

/// A process whose parent dies during the walk becomes a child of `root`, which has been read
/// already. So the walk is repeated, but only a few times, since a job can make orphans without end.
fn walk(root: i32, mut children: impl FnMut(i32) -> Vec<Process>) -> Vec<Process> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for _ in 0..4 {
        let (before, mut parents) = (found.len(), VecDeque::from([root]));
        while let Some(parent) = parents.pop_front() {
            for child in children(parent).into_iter().filter(|child| seen.insert(child.pid)) {
                parents.push_back(child.pid);
                found.push(child);
            }
        }
        if found.len() == before {
            break;
        }
    }
    found
}

fn children(pid: i32) -> Vec<Process> {
    let lists = numbered_entries(&format!("/proc/{pid}/task"))
        .filter_map(|thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok())
        .collect::<String>();
    lists.split_whitespace().filter_map(|child| inspect(child.parse().ok()?)).collect()
}

/// The letter for the state of a process, and the kernel's function that it sleeps in.
pub fn state(pid: i32) -> Option<(char, String)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let letter = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.chars().next()?;
    let function = fs::read_to_string(format!("/proc/{pid}/wchan")).ok();
    Some((letter, function.filter(|name| name != "0").unwrap_or_default()))
}

/// The stopped processes that have `file` open.
pub fn suspended_holders(file: &std::path::Path) -> Vec<i32> {
    let Ok(file) = file.canonicalize() else { return Vec::new() };
    let is_stopped = |pid: &i32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('T'))
    };
    let holds = |pid: &i32| {
        numbered_entries(&format!("/proc/{pid}/fd"))
            .any(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|it| it == file))
    };
    numbered_entries("/proc").filter(is_stopped).filter(holds).collect()
}

fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn inspect(pid: i32) -> Option<Process> {
    parse_stat(pid, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
}

/// Reads the fields of proc_pid_stat(5). A zombie counts as gone unless other threads of it run.
fn parse_stat(pid: i32, stat: &str) -> Option<Process> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    if rest.starts_with(['Z', 'X']) && number(20)? <= 1 {
        return None;
    }
    Some(Process {
        pid,
        parent: number(4)?.try_into().ok()?,
        group: number(5).and_then(|it| it.try_into().ok()).unwrap_or_default(),
        name: name.to_owned(),
        started: number(22)?,
        ignored: number(33)?,
        caught: number(34)?,
    })
}

pub fn kill_if_same(known: &Process) {
    let Some(pid) = Pid::from_raw(known.pid) else { return };
    // The pidfd is opened before the check, so it refers to the process that was checked.
    let handle = process::pidfd_open(pid, PidfdFlags::empty());
    if inspect(known.pid).is_some_and(|now| now.started == known.started) {
        let killed = match handle {
            Ok(handle) => process::pidfd_send_signal(handle, Signal::KILL),
            Err(_) => process::kill_process(pid, Signal::KILL),
        };
        killed.or_log("kill a process");
    }
}

pub fn set_mark(mark: u64) -> Option<u64> {
    let limit = Rlimit { current: Some(mark), ..process::getrlimit(Resource::Locks) };
    process::setrlimit(Resource::Locks, limit).or_log("mark this process")?;
    // Some sandboxes accept the limit, and do not show it.
    mark_of(super::own_pid()).filter(|found| *found == mark)?;
    let boot = fs::read("/proc/sys/kernel/random/boot_id").or_log("read the boot id")?;
    let namespace = link(super::own_pid(), "ns/pid")?;
    Some(BuildHasherDefault::<DefaultHasher>::new().hash_one((boot, namespace)))
}

pub fn marked(marks: &[u64]) -> Vec<Process> {
    let is_marked = |pid: &i32| mark_of(*pid).is_some_and(|mark| marks.contains(&mark));
    // The second look makes sure that the start time is that of the marked process.
    let found = numbered_entries("/proc").filter(is_marked).filter_map(inspect);
    found.filter(|process| is_marked(&process.pid)).collect()
}

fn mark_of(pid: i32) -> Option<u64> {
    lock_limit(pid, 0)
}

/// The hard limit on file locks of process `pid`, if it has one.
pub fn hard_lock_limit(pid: i32) -> Option<u64> {
    lock_limit(pid, 1)
}

fn lock_limit(pid: i32, column: usize) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits.split_once("Max file locks")?.1.split_whitespace().nth(column)?.parse().ok()
}

/// Gives process `pid`, or this one, that hard limit. Its soft limit becomes that of this process,
/// which is the agent's mark. It makes only system calls, so it is safe after `fork`.
pub fn set_hard_lock_limit(pid: Option<i32>, limit: u64) {
    let current = process::getrlimit(Resource::Locks).current;
    let limits = Rlimit { current, maximum: Some(limit) };
    // Without the limit, the process is still found by its group and its parent.
    process::prlimit(pid.and_then(Pid::from_raw), Resource::Locks, limits).ok();
}

/// Whether this process has no hard limit on file locks, and has a soft one.
pub fn can_set_hard_lock_limit() -> bool {
    let limits = process::getrlimit(Resource::Locks);
    limits.maximum.is_none() && limits.current.is_some()
}

/// Binds an abstract socket name. Like the port, it belongs to one network namespace, and it is
/// freed when its holder exits.
pub fn claim_port(port: u16) -> io::Result<OwnedFd> {
    let name = SocketAddr::from_abstract_name(format!("launch-port-{port}"))?;
    Ok(UnixDatagram::bind_addr(&name)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stat(name: &str, state: char, threads: u32) -> String {
        format!(
            "7 ({name}) {state} 3 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 991 \
             0 0 0 0 0 0 0 0 0 0 16384 2 0 0 0 17"
        )
    }

    #[test]
    fn a_name_with_brackets_does_not_shift_the_fields() {
        let process = parse_stat(7, &stat("a) R (b", 'S', 1)).unwrap();
        assert_eq!((process.name.as_str(), process.parent, process.started), ("a) R (b", 3, 991));
        assert!(process.ignores(libc::SIGTERM) && process.catches(libc::SIGINT));
    }

    #[test]
    fn a_zombie_is_gone_unless_its_threads_run_on() {
        assert_eq!(parse_stat(7, &stat("x", 'Z', 1)), None);
        assert!(parse_stat(7, &stat("x", 'Z', 4)).is_some());
    }

    #[test]
    fn a_process_that_is_orphaned_during_the_walk_is_found() {
        let (agent, shell, trainer, loader) = (1, 2, 3, 4);
        let mut reads = 0;
        let found = super::walk(agent, |parent| {
            reads += 1;
            // The shell dies after the first read.
            let tree = if reads == 1 {
                [(shell, agent), (trainer, shell)]
            } else {
                [(trainer, agent), (loader, trainer)]
            };
            let own = tree.into_iter().filter(|link| link.1 == parent);
            own.map(|(pid, parent)| super::Process { pid, parent, ..Default::default() }).collect()
        });
        assert_eq!(found.iter().map(|it| it.pid).collect::<Vec<_>>(), [shell, trainer, loader]);
    }
}
