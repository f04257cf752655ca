//! Lining up the ranks' collectives, stacks and process states, to say which rank a hang is due to.
//!
//! A rank is named only where no other could be the cause. In every other case the verdict gives
//! the facts, and says that they do not decide.

mod mismatch;
mod place;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use launch_runner_core::escape;

use crate::model::{Exit, text};
use crate::protocol::{Collective, GroupId, Inspection};

/// A sentence lists ranks in at most this many characters.
const MAX_LIST: usize = 80;

/// Why the ranks were inspected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The user has asked, and the job may well be healthy.
    Asked,
    Hang,
    /// This rank has aborted on data of a size that it did not expect.
    Abort(u32),
}

impl Occasion {
    /// A shorter wait in a collective is part of an ordinary step.
    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Asked { 2000 } else { 500 })
    }
}

/// One rank, and the name of its host.
#[derive(Clone, Copy)]
pub struct Witness<'a> {
    pub rank: u32,
    pub host: &'a str,
    pub found: &'a Inspection,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// Its `problem` is the rest of the sentence, and it has no exit code yet.
    Culprit(Exit),
    /// The facts that there are.
    Undecided(String),
}

impl Finding {
    pub fn sentence(&self) -> String {
        match self {
            Self::Culprit(exit) => exit.to_string(),
            Self::Undecided(facts) => format!("{}: {facts}", text::UNDECIDED),
        }
    }
}

/// What the members of one group have recorded in one library.
struct Lane<'a> {
    group: &'a GroupId,
    /// It has every rank of the job, so a sentence need not name it.
    is_world: bool,
    /// Each member, and its collectives in order. Those of one with no record are empty.
    members: Vec<(Witness<'a>, Vec<&'a Collective>)>,
}

/// A collective that some ranks have been waiting in for long.
struct Wait<'a> {
    /// Such as `all_reduce 18`.
    name: String,
    waiting: Vec<u32>,
    absent: Vec<Witness<'a>>,
    /// How many members may or may not have entered it.
    unknown: usize,
}

/// `None` if there is nothing to add to the stacks. `world_size` counts silent hosts' ranks too.
pub fn judge(ranks: &[Witness<'_>], world_size: u32, occasion: Occasion) -> Option<Finding> {
    let lanes = lanes(ranks, world_size);
    if let Occasion::Abort(aborted) = occasion {
        return mismatch::after_abort(&lanes, aborted);
    }
    let patience = occasion.patience();
    let stuck: Vec<_> = lanes.iter().filter_map(|it| Some((it, it.wait(patience)?))).collect();
    let mut waits: Vec<_> = stuck.iter().map(|(_, wait)| wait).collect();
    // The wait that lacks the fewest ranks is the nearest to the cause.
    waits.sort_by_key(|wait| (wait.absent.is_empty(), wait.absent.len()));

    let having = |is_so: fn(&Inspection) -> bool| -> Vec<_> {
        ranks.iter().copied().filter(|it| is_so(it.found)).collect()
    };
    match &having(|it| it.is_stopped)[..] {
        [] => {}
        [only] => return Some(only.blamed(only.placed("is stopped by a signal or a debugger"))),
        several => return Some(Finding::Undecided(format!("{} are stopped", listed(several)))),
    }
    if let Some(finding) = stuck.iter().find_map(|(lane, _)| mismatch::first(lane)) {
        return Some(finding);
    }
    let absent: BTreeMap<_, _> =
        waits.iter().flat_map(|wait| &wait.absent).map(|it| (it.rank, *it)).collect();
    let causes: Vec<_> = absent.into_values().filter(|it| !it.may_be_waiting()).collect();
    let is_all_known = waits.iter().all(|wait| wait.unknown == 0);
    if let [cause] = causes[..]
        && is_all_known
        && cause.has_been_idle_for(patience)
        && let Some(wait) = waits.iter().find(|it| it.absent.iter().any(|it| it.rank == cause.rank))
    {
        return Some(cause.blamed(cause.absence_from(&wait.name)));
    }
    if occasion == Occasion::Asked && waits.is_empty() {
        return None;
    }
    match &having(|it| it.kernel_wait.is_some())[..] {
        [only] if causes.iter().all(|it| it.rank == only.rank) => {
            return Some(only.blamed(only.placed(&format!("is {}", only.in_kernel()?))));
        }
        [] | [_] => {}
        several => {
            return Some(Finding::Undecided(format!(
                "{} are stuck in the kernel",
                listed(several)
            )));
        }
    }
    if waits.is_empty() {
        let facts = "no rank that answered is waiting in a recorded collective".to_owned();
        return ranks
            .iter()
            .any(|it| it.found.record.is_some())
            .then_some(Finding::Undecided(facts));
    }
    let facts: Vec<_> = waits.iter().take(2).map(|wait| wait.describe()).collect();
    Some(Finding::Undecided(facts.join("; ")))
}

fn lanes<'a>(ranks: &[Witness<'a>], world_size: u32) -> Vec<Lane<'a>> {
    let mut members = BTreeMap::<&GroupId, Vec<Witness<'a>>>::new();
    let mut recorded = BTreeMap::<(&GroupId, bool), BTreeMap<u32, Vec<&Collective>>>::new();
    for &witness in ranks {
        let Inspection { groups, record, .. } = witness.found;
        for group in BTreeSet::from_iter(groups) {
            members.entry(group).or_default().push(witness);
        }
        for collective in record.iter().flat_map(|record| &record.collectives) {
            if let Some(group) = groups.get(collective.series.group as usize) {
                let lane = recorded.entry((group, collective.series.is_nccl)).or_default();
                lane.entry(witness.rank).or_default().push(collective);
            }
        }
    }
    let lanes = recorded.into_iter().filter_map(|((group, _), mut recorded)| {
        // More members than the group has places for are of groups that only share a name.
        let members = members.get(group).filter(|it| it.len() <= group.size as usize)?;
        let members = members.iter().map(|it| (*it, recorded.remove(&it.rank).unwrap_or_default()));
        Some(Lane { group, is_world: group.size == world_size, members: members.collect() })
    });
    lanes.collect()
}

impl<'a> Lane<'a> {
    fn wait(&self, patience: Duration) -> Option<Wait<'a>> {
        let last = |own: &[&Collective]| own.last().map(|it| it.number);
        // A rank that has exited will enter nothing more, whatever it has recorded.
        let is_known = |it: &Witness<'_>| it.found.record.is_some() || it.has_exited();
        let known: Vec<_> = self.members.iter().filter(|(it, _)| is_known(it)).collect();
        let entered_by_all = known.iter().map(|(_, own)| last(own)).min()?;
        let running = || known.iter().filter(|(it, _)| !it.has_exited());
        let awaited = running()
            .flat_map(|(_, own)| own)
            .filter(|it| it.pending_for.is_some_and(|time| time >= patience))
            .min_by_key(|it| (Some(it.number) <= entered_by_all, it.number))?;
        let has_entered = |own: &[&Collective]| last(own) >= Some(awaited.number);
        let absent = known.iter().filter(|(_, own)| !has_entered(own));
        Some(Wait {
            name: self.name(awaited),
            waiting: running().filter(|(_, own)| has_entered(own)).map(|(it, _)| it.rank).collect(),
            absent: absent.map(|(it, _)| *it).collect(),
            unknown: (self.group.size as usize).saturating_sub(known.len()),
        })
    }

    fn name(&self, collective: &Collective) -> String {
        format!("{} {}{}", collective.kind, collective.number, self.of_group())
    }

    fn of_group(&self) -> String {
        let members: Vec<_> = self.members.iter().map(|(it, _)| *it).collect();
        match (self.is_world, members.len() == self.group.size as usize) {
            (true, _) => String::new(),
            (false, true) => format!(" of the group of {}", listed(&members)),
            (false, false) => format!(" of a group of {} ranks", self.group.size),
        }
    }
}

impl Wait<'_> {
    fn describe(&self) -> String {
        let mut facts = format!("{} entered {}", list(&self.waiting), self.name);
        if !self.absent.is_empty() {
            facts += &format!(", and {} did not", listed(&self.absent));
        }
        match self.unknown {
            0 if self.absent.is_empty() => facts + ", which lacks no rank but has not finished",
            0 => facts,
            unknown => facts + &format!(", and {unknown} more gave no record"),
        }
    }
}

impl Witness<'_> {
    fn has_exited(&self) -> bool {
        self.found.stack.is_none()
    }

    /// Whether it may be held up by another rank itself.
    fn may_be_waiting(&self) -> bool {
        let (Some(stack), Some(record)) = (&self.found.stack, &self.found.record) else {
            return false;
        };
        record.has_other_wait
            || record.collectives.iter().any(|it| it.pending_for.is_some())
            || place::may_wait_for_a_peer(stack)
    }

    fn has_been_idle_for(&self, time: Duration) -> bool {
        let idle = self.found.record.as_ref().and_then(|record| record.idle);
        self.has_exited() || idle.is_none_or(|idle| idle >= time)
    }

    fn absence_from(&self, collective: &str) -> String {
        self.placed(&match self.in_kernel() {
            _ if self.has_exited() => format!("exited with code 0, and never entered {collective}"),
            Some(stuck) => format!("is {stuck}, and never entered {collective}"),
            None => format!("never entered {collective}"),
        })
    }

    fn in_kernel(&self) -> Option<String> {
        Some(match self.found.kernel_wait.as_deref()? {
            "" => "stuck in the kernel".to_owned(),
            function => format!("stuck in the kernel ({})", escape::line(function)),
        })
    }

    /// `problem`, and where the rank is if its stack shows that.
    fn placed(&self, problem: &str) -> String {
        match self.found.stack.as_deref().and_then(place::describe) {
            Some(place) => format!("{problem}; it is in {place}"),
            None => problem.to_owned(),
        }
    }

    fn blamed(&self, problem: String) -> Finding {
        Finding::Culprit(Exit {
            host: self.host.to_owned(),
            problem: Some(problem),
            ..Exit::of(&self.found.process)
        })
    }
}

fn listed(ranks: &[Witness<'_>]) -> String {
    list(&ranks.iter().map(|it| it.rank).collect::<Vec<_>>())
}

fn list(ranks: &[u32]) -> String {
    text::cut(&text::ranks(ranks), MAX_LIST)
}
