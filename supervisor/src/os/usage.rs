//! The CPU time and the memory that processes use.

use std::process::{Command, Stdio};
use std::time::Duration;

use super::OrLog;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub pid: i32,
    /// Of all its threads, since it started.
    pub cpu_time: Duration,
    pub resident_bytes: u64,
    /// A signal or a debugger has stopped it.
    pub is_stopped: bool,
}

/// The usage of those of `pids` that exist. It may wait for a process that is stuck in the kernel.
pub fn of(pids: &[i32]) -> Vec<Usage> {
    if super::native() {
        let read = |&pid: &i32| {
            let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
            parse_stat(pid, &String::from_utf8_lossy(&stat))
        };
        return pids.iter().filter_map(read).collect();
    }
    let mut ps = Command::new("ps");
    ps.args(["-A", "-o", "pid=", "-o", "rss=", "-o", "time=", "-o", "state="]).stdin(Stdio::null());
    let table = ps.output().or_log("run ps").map(|it| it.stdout).unwrap_or_default();
    let wanted: std::collections::HashSet<_> = pids.iter().collect();
    let table = String::from_utf8_lossy(&table);
    table.lines().filter_map(parse_row).filter(|it| wanted.contains(&it.pid)).collect()
}

/// The CPU time that the calling thread has used.
pub fn of_this_thread() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Reads the fields of proc_pid_stat(5).
fn parse_stat(pid: i32, stat: &str) -> Option<Usage> {
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    let milliseconds = number(14)?.saturating_add(number(15)?).saturating_mul(1000);
    Some(Usage {
        pid,
        cpu_time: Duration::from_millis(milliseconds.checked_div(setting(libc::_SC_CLK_TCK)?)?),
        resident_bytes: number(24)?.saturating_mul(setting(libc::_SC_PAGESIZE)?),
        is_stopped: fields.first().copied().is_some_and(is_stopped),
    })
}

fn is_stopped(state: &str) -> bool {
    state.starts_with(['T', 't'])
}

fn setting(name: libc::c_int) -> Option<u64> {
    // SAFETY: it takes no pointer, and only reads a constant of the system.
    unsafe { libc::sysconf(name) }.try_into().ok()
}

/// The time is `[DD-]HH:MM:SS` on Linux, and `MM:SS.CC` on macOS.
fn parse_row(row: &str) -> Option<Usage> {
    let mut words = row.split_whitespace();
    let (pid, kibibytes) = (words.next()?.parse().ok()?, words.next()?.parse::<u64>().ok()?);
    let parts = words.next()?.rsplit([':', '-']).zip([1.0, 60.0, 3600.0, 86400.0]);
    let seconds: Option<f64> = parts.map(|(it, unit)| Some(it.parse::<f64>().ok()? * unit)).sum();
    let cpu_time = Duration::try_from_secs_f64(seconds?).ok()?;
    let is_stopped = words.next().is_some_and(is_stopped);
    Some(Usage { pid, cpu_time, resident_bytes: kibibytes.saturating_mul(1024), is_stopped })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_ps_are_read() {
        let seconds = |row| parse_row(row).map(|it| it.cpu_time.as_secs_f64());
        assert_eq!(seconds(" 7 4 1-02:03:04"), Some(93784.0));
        assert_eq!(seconds("7 4 123:04.50"), Some(7384.5));
        assert_eq!(seconds("7 4 -"), None);
        assert_eq!(parse_row("7 4 0:00").unwrap().resident_bytes, 4096);
        let stopped = ["7 4 0:00 T+", "7 4 0:00 Ss"].map(|it| parse_row(it).unwrap().is_stopped);
        assert_eq!(stopped, [true, false]);
    }

    #[test]
    fn this_process_has_memory_and_a_missing_one_is_left_out() {
        let found = of(&[crate::os::own_pid(), i32::MAX]);
        assert!(matches!(found[..], [own] if own.resident_bytes > 1 << 20), "{found:?}");
    }
}
