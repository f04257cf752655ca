//! Finding and signalling a job's processes, which are known by descent and never by name.

use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use crate::os::{Process, signal};

/// Sends `number` to a rank. If the rank is a wrapper shell, that means the programs it is running
/// but not their helpers. Gives the ids of those programs.
pub fn signal_rank(rank: i32, tree: &[Process], number: i32) -> Vec<i32> {
    let mut principals = Vec::new();
    match tree.iter().find(|process| process.pid == rank) {
        Some(shell) if shell.is_shell() => through_shell(shell, tree, number, &mut principals),
        _ => drop(signal::send(rank, number)),
    }
    principals
}

fn through_shell(shell: &Process, tree: &[Process], number: i32, principals: &mut Vec<i32>) {
    let children: Vec<_> = tree.iter().filter(|child| child.parent == shell.pid).collect();
    // A signal that only informs must not kill a wrapper that has no trap for it.
    let informs = number != libc::SIGTERM;
    if !informs || shell.catches(number) {
        signal::send(shell.pid, number);
    }
    for child in children {
        // A shell starts a background job with SIGQUIT ignored. Its trap passes the signal on.
        let forwarded = shell.catches(number) && child.ignores(libc::SIGQUIT);
        // The `tee` of a pipeline ends by itself, after it has taken the last output.
        let downstream = child.input_pipe().is_some_and(|pipe| Some(pipe) != shell.input_pipe());
        if child.ignores(number) {
            continue;
        }
        principals.push(child.pid);
        if forwarded || downstream {
            continue;
        }
        if child.is_shell() {
            through_shell(child, tree, number, principals);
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
