//! Starting a rank on Linux, tied to its agent and bound to its CPUs.
//!
//! The standard library can do such things only after a `fork`, whose copy of the agent costs more
//! than all the rest of a start. Here the child borrows the agent's memory until it has executed.

use std::ffi::{CString, OsStr, c_char, c_int, c_ulong, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{self, PTracer, Pid, WaitOptions};

use super::{OrLog, SpawnRequest, signal};

const MPOL_BIND: libc::c_long = 2;
/// The child's stack, besides the copy of its arguments that a script with no `#!` line needs.
const STACK: usize = 64 << 10;

/// All that the child reads, made beforehand since it must not allocate.
struct Prepared {
    program: CString,
    cwd: CString,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    streams: [c_int; 3],
    agent: Pid,
    cpus: Vec<c_ulong>,
    memory_nodes: Vec<c_ulong>,
    stage: Option<u32>,
    is_cancelled: Arc<AtomicBool>,
    /// Set by a child that could not execute.
    failure: Option<io::Error>,
}

pub fn spawn(request: &SpawnRequest<'_>) -> io::Result<i32> {
    let text = |parts: &[&OsStr]| CString::new(parts.join(OsStr::new("=")).as_bytes());
    let argv: Vec<_> = request.argv.iter().map(|word| text(&[word])).collect::<Result<_, _>>()?;
    let env = request.env.iter().map(|(name, value)| text(&[name, value]));
    let env: Vec<_> = env.collect::<Result<_, _>>()?;
    let pointers =
        |texts: &[CString]| texts.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
    let mut prepared = Prepared {
        program: text(&[request.program.as_os_str()])?,
        cwd: text(&[request.cwd.as_os_str()])?,
        argv: pointers(&argv),
        env: pointers(&env),
        streams: request.streams.each_ref().map(AsRawFd::as_raw_fd),
        agent: process::getpid(),
        cpus: bit_mask(request.cpus),
        memory_nodes: bit_mask(request.memory_nodes),
        stage: request.stage,
        is_cancelled: Arc::clone(request.is_cancelled),
        failure: None,
    };
    let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>() + argv.len());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // No handler of ours may run in the child.
    signal::block_all(true);
    // SAFETY: this thread sleeps until the child has executed or exited, so its stack and
    // `prepared` outlive their use and nothing else touches them.
    let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut prepared).cast()) };
    let clone_error = (pid < 0).then(io::Error::last_os_error);
    signal::block_all(false);
    if let Some(failure) = prepared.failure {
        process::waitpid(Pid::from_raw(pid), WaitOptions::empty()).or_log("reap a child");
        return Err(failure);
    }
    clone_error.map_or(Ok(pid), Err)
}

extern "C" fn child(prepared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Prepared`, and leaves it alone until this is over.
    let prepared = unsafe { &mut *prepared.cast::<Prepared>() };
    prepared.failure = execute(prepared).err();
    127
}

/// Makes only system calls, and returns only if one fails.
fn execute(it: &Prepared) -> io::Result<()> {
    let checked = |result: c_int| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
    if it.is_cancelled.load(Ordering::SeqCst) {
        return Err(io::ErrorKind::Interrupted.into());
    }
    process::setpgid(None, None)?;
    // The rank must not survive if both of the agent's processes are killed at once.
    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    // This lets the agent's py-spy attach to the rank. It fails only where attaching needs no
    // permission, so the failure is not reported.
    process::set_ptracer(PTracer::ProcessID(it.agent)).ok();
    super::restore_file_limit();
    if let Some(stage) = it.stage {
        super::mark::set_stage(None, stage);
    }
    signal::restore_defaults();
    // From here on a call can wait for a hung mount, and SIGTERM must end that.
    signal::block_all(false);
    process::chdir(&it.cwd)?;
    // SAFETY: each pointer and length describes a field of `it`, which the calls only read, and
    // the lists of pointers end in a null one.
    unsafe {
        for (number, stream) in (0..).zip(it.streams) {
            checked(libc::dup2(stream, number))?;
        }
        if !it.cpus.is_empty() {
            checked(libc::sched_setaffinity(0, size_of_val(&*it.cpus), it.cpus.as_ptr().cast()))?;
        }
        if !it.memory_nodes.is_empty() {
            // The kernel drops the last bit of the count. Containers often forbid the call, and
            // memory then follows the CPUs, so its failure is no error.
            let bits = size_of_val(&*it.memory_nodes) * 8 + 1;
            libc::syscall(libc::SYS_set_mempolicy, MPOL_BIND, it.memory_nodes.as_ptr(), bits);
        }
        checked(libc::execvpe(it.program.as_ptr(), it.argv.as_ptr(), it.env.as_ptr()))
    }
}

fn bit_mask(members: &[u32]) -> Vec<c_ulong> {
    let mut words = Vec::new();
    for member in members {
        let word = (member / c_ulong::BITS) as usize;
        words.resize(words.len().max(word + 1), 0);
        words[word] |= 1 << (member % c_ulong::BITS);
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn masks_reach_past_one_word() {
        assert_eq!(super::bit_mask(&[0, 3, 64]), [9, 1]);
    }
}
