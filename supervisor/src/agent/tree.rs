//! Finding and signalling a job's processes, which are known by descent and never by name.

use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use crate::os::{Process, signal};

/// What a rank that is a wrapper shell is running.
#[derive(Default)]
pub struct Wrapped {
    pub principals: Vec<i32>,
    /// Those of them that have been left to the shell's trap.
    pub entrusted: Vec<i32>,
}

/// Sends `number` to a rank. If the rank is a wrapper shell, that means the programs it is running
/// but not their helpers.
pub fn signal_rank(rank: i32, tree: &[Process], number: i32) -> Wrapped {
    let mut wrapped = Wrapped::default();
    match tree.iter().find(|process| process.pid == rank) {
        Some(shell) if shell.is_shell() => through_shell(shell, tree, number, &mut wrapped),
        _ => drop(signal::send(rank, number)),
    }
    wrapped
}

fn through_shell(shell: &Process, tree: &[Process], number: i32, wrapped: &mut Wrapped) {
    let children: Vec<_> = tree.iter().filter(|child| child.parent == shell.pid).collect();
    let fed: Vec<_> = children.iter().chain([&shell]).filter_map(|it| it.pipe(1)).collect();
    // A signal that only informs must not kill a wrapper that has no trap for it.
    let informs = number != libc::SIGTERM;
    if !informs || shell.catches(number) {
        signal::send(shell.pid, number);
    }
    for child in children {
        // A shell starts a background job with SIGQUIT ignored. Its trap passes the signal on.
        let forwarded = shell.catches(number) && child.ignores(libc::SIGQUIT);
        // The `tee` of a pipeline ends by itself, after it has taken the last output.
        let is_filter =
            child.pipe(0).is_some_and(|pipe| fed.contains(&pipe)) && !child.catches(number);
        if is_filter || child.ignores(number) {
            continue;
        }
        wrapped.principals.push(child.pid);
        if forwarded {
            wrapped.entrusted.push(child.pid);
            continue;
        }
        if child.is_shell() {
            through_shell(child, tree, number, wrapped);
        } else if !informs || child.catches(number) || !shell.catches(number) {
            signal::send(child.pid, number);
        }
    }
}

/// Signals each process once, or for SIGKILL the groups as well, which catches a fork in flight.
pub fn signal_all(processes: &[Process], groups: &[i32], number: i32) {
    for process in processes {
        signal::send(process.pid, number);
    }
    if number == libc::SIGKILL && !crate::os::native() {
        for group in groups {
            signal::send(-group, number);
        }
    }
}

pub fn reap_orphans() {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
}

/// For a process that adopts orphans, having no children means having no descendants.
pub fn has_children() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::All, peek).is_ok()
}
