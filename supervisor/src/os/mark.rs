//! A mark that a process passes on to all its descendants, so that they can be found when every
//! ancestor that knew of them has died.
//!
//! The mark is the soft limit on file locks, which Linux keeps and has not enforced since 2.4.
//! Unlike a variable or a session, it survives `env -i`, `setsid` and a new process title. The
//! hard limit says which replica of a job of roles the process belongs to.

use super::Process;

/// Every mark has these top bits, so that no request can select processes that were never marked.
const TAG: u64 = 0x4c << 56;
const TAG_MASK: u64 = 0xff << 56;
/// The hard limit of stage 0. It is above every mark, as a hard limit must be.
#[cfg(target_os = "linux")]
const FIRST_STAGE: u64 = 0x4d << 56;

pub fn random() -> u64 {
    TAG | super::random() & !TAG_MASK
}

/// Marks this process. If that works, gives a number that identifies the table of processes that it
/// sees: this boot of this machine, and this namespace.
pub fn set(_mark: u64) -> Option<u64> {
    #[cfg(target_os = "linux")]
    if super::native() {
        return super::linux::set_mark(_mark);
    }
    None
}

/// The live processes that have one of `marks`.
pub fn find(marks: &[u64]) -> Vec<Process> {
    let _marks: Vec<_> = marks.iter().copied().filter(|mark| mark & TAG_MASK == TAG).collect();
    #[cfg(target_os = "linux")]
    if super::native() {
        return super::linux::marked(&_marks);
    }
    Vec::new()
}

/// Marks process `pid`, or this one, as a process of `stage`. It is safe to call after `fork`.
pub fn set_stage(_pid: Option<i32>, _stage: u32) {
    #[cfg(target_os = "linux")]
    if can_mark_stages() {
        super::linux::set_hard_lock_limit(_pid, FIRST_STAGE + u64::from(_stage));
    }
}

/// The stage that process `pid` has been marked with, or has inherited.
pub fn stage_of(_pid: i32) -> Option<u32> {
    #[cfg(target_os = "linux")]
    if can_mark_stages() {
        return super::linux::hard_lock_limit(_pid)?.checked_sub(FIRST_STAGE)?.try_into().ok();
    }
    None
}

/// An agent that runs inside another job's replica has that one's limit, and must keep it.
#[cfg(target_os = "linux")]
fn can_mark_stages() -> bool {
    super::native() && super::linux::can_set_hard_lock_limit()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_ordinary_limit_is_no_mark() {
        assert_eq!(super::find(&[u64::MAX, 0, 1024]), []);
    }
}
