//! Starting and finding a job's processes with only `ps` and process groups.

use std::collections::HashSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{OrLog, Process, SpawnRequest, signal};

/// Whether `ps` can print the signals that a process ignores and catches.
const PS_HAS_SIGNAL_MASKS: bool = cfg!(not(target_os = "macos"));

pub fn spawn(request: SpawnRequest<'_>) -> io::Result<i32> {
    if !request.cpus.is_empty() || !request.memory_nodes.is_empty() {
        let reason = "this system cannot bind a process to CPUs";
        return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
    }
    let (mut command, [stdin, stdout, stderr]) = (Command::new(request.program), request.streams);
    if let Some((name, args)) = request.argv.split_first() {
        command.arg0(name).args(args);
    }
    command.current_dir(request.cwd).env_clear().envs(request.env).process_group(0);
    let is_cancelled = Arc::clone(request.is_cancelled);
    // SAFETY: it only reads an atomic and makes system calls.
    unsafe {
        command.pre_exec(move || {
            // Executing can wait for a hung mount, and SIGTERM must end that.
            signal::restore_defaults();
            if is_cancelled.load(Ordering::SeqCst) {
                libc::_exit(127);
            }
            super::restore_file_limit();
            Ok(())
        })
    };
    Ok(command.stdin(stdin).stdout(stdout).stderr(stderr).spawn()?.id().cast_signed())
}

pub fn descendants(root: i32, groups: &[i32]) -> Vec<Process> {
    let Some(table) = process_table() else {
        let alive = groups.iter().filter(|&&group| signal::send(-group, 0));
        return alive
            .map(|&pid| Process { pid, parent: root, group: pid, ..Process::default() })
            .collect();
    };
    let known: HashSet<i32> =
        table.iter().filter(|it| groups.contains(&it.group)).map(|it| it.pid).collect();
    super::family(table, root, |p| known.contains(&p.pid) && !known.contains(&p.parent))
}

/// The letter for the state of a process, and an empty name for the function that it sleeps in.
pub fn state(pid: i32) -> Option<(char, String)> {
    let mut ps = Command::new("ps");
    let output = ps.args(["-o", "stat=", "-p", &pid.to_string()]).output().or_log("run ps")?;
    Some((String::from_utf8_lossy(&output.stdout).trim().chars().next()?, String::new()))
}

/// Every live process.
fn process_table() -> Option<Vec<Process>> {
    let mut ps = Command::new("ps");
    ps.args(["-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]);
    if PS_HAS_SIGNAL_MASKS {
        ps.args(["-o", "sigignore=", "-o", "sigcatch="]);
    }
    ps.args(["-o", "comm="]);
    let child = ps
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .or_log("run ps")?;
    let own = i32::try_from(child.id()).ok()?;
    let output =
        child.wait_with_output().or_log("read from ps").filter(|output| output.status.success())?;
    let text = String::from_utf8_lossy(&output.stdout);
    Some(text.lines().filter_map(parse_row).filter(|process| process.pid != own).collect())
}

fn parse_row(row: &str) -> Option<Process> {
    let mut words = row.split_whitespace();
    let mut number = || words.next()?.parse().ok();
    let (pid, parent, group) = (number()?, number()?, number()?);
    if words.next()?.starts_with('Z') {
        return None;
    }
    let mut mask = || u64::from_str_radix(words.next()?, 16).ok();
    let (ignored, caught) = if PS_HAS_SIGNAL_MASKS { (mask()?, mask()?) } else { (0, 0) };
    #[cfg(target_os = "macos")]
    let (ignored, caught) = super::macos::signal_masks(pid).unwrap_or((ignored, caught));
    let name = words.collect::<Vec<_>>().join(" ");
    Some(Process { pid, parent, group, name, started: 0, ignored, caught })
}
