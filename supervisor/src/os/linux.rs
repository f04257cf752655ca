//! What only Linux offers: subreapers, `/proc` and pidfds.

use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;
use std::{fs, io};

use rustix::process::{self, Pid, PidfdFlags, Signal};

use super::Process;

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
    let _ = process::set_child_subreaper(Some(process::getpid()));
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
    let mut found = children(root);
    let mut next = 0;
    while let Some(pid) = found.get(next).map(|process| process.pid) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

fn children(pid: i32) -> Vec<Process> {
    let lists = numbered_entries(&format!("/proc/{pid}/task"))
        .filter_map(|thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok())
        .collect::<String>();
    lists.split_whitespace().filter_map(|child| inspect(child.parse().ok()?)).collect()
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
        name: name.to_owned(),
        started: number(22)?,
        ignored: number(33)?,
        caught: number(34)?,
    })
}

pub fn kill_if_same(known: &Process) {
    let Some(pid) = Pid::from_raw(known.pid) else { return };
    // Opened before the check, the descriptor cannot come to mean another process after it.
    let handle = process::pidfd_open(pid, PidfdFlags::empty());
    if inspect(known.pid).is_some_and(|now| now.started == known.started) {
        let _ = match handle {
            Ok(handle) => process::pidfd_send_signal(handle, Signal::KILL),
            Err(_) => process::kill_process(pid, Signal::KILL),
        };
    }
}

/// An abstract socket name: it is per network, like the port, and goes when its holder does.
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
}
