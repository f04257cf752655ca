//! Tuning of the allocator, which is the program's business and not a library's.

/// Keeps glibc from giving each piece of output's memory back to the kernel, only to fault it in
/// again for the next.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in [(libc::M_TRIM_THRESHOLD, 16 << 20), (libc::M_MMAP_THRESHOLD, 2 << 20)]
    {
        // SAFETY: it only sets a number, under the allocator's own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
