//! Finding the first collective in which the members of a group did different things.

use std::collections::BTreeMap;

use super::{Finding, Lane, Witness, listed};
use crate::protocol::Collective;

/// The collectives in which every rank must pass as many elements, of one type. In others, such as
/// `all_to_all`, the ranks may differ.
const UNIFORM: [&str; 9] = [
    "_all_gather_base",
    "_reduce_scatter_base",
    "all_gather_into_tensor_coalesced",
    "all_reduce",
    "allreduce_coalesced",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor_coalesced",
];

/// The ranks that did the same, and what one of them recorded.
type Camp<'a> = (&'a Collective, Vec<Witness<'a>>);

/// For each number in turn, the camps among the ranks that have recorded it, the largest first.
fn camps<'a>(lane: &Lane<'a>) -> impl Iterator<Item = Vec<Camp<'a>>> {
    let mut numbers = BTreeMap::<u64, BTreeMap<_, Camp<'a>>>::new();
    for (witness, own) in &lane.members {
        for &it in own {
            let input = UNIFORM.contains(&it.kind.as_str()).then_some((it.elements, &it.dtype));
            let camps = numbers.entry(it.number).or_default();
            camps.entry((&it.kind, input)).or_insert((it, Vec::new())).1.push(*witness);
        }
    }
    numbers.into_values().map(|camps| {
        let mut camps: Vec<_> = camps.into_values().collect();
        camps.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        camps
    })
}

/// One rank against several is at fault. One against one is not, since either may be.
pub fn first(lane: &Lane<'_>) -> Option<Finding> {
    let camps = camps(lane).find(|camps| camps.len() > 1)?;
    let [(usual, many), (other, few), ..] = &camps[..] else { return None };
    let (what, theirs, own) = if usual.kind != other.kind {
        let own = format!("{} as collective {}{}", other.kind, other.number, lane.of_group());
        (own, format!("entered {}", usual.kind), String::new())
    } else if usual.elements != other.elements {
        (
            lane.name(other),
            format!("passed {}", usual.shape),
            format!(" with shape {}", other.shape),
        )
    } else {
        (lane.name(other), format!("passed {}", usual.dtype), format!(" with type {}", other.dtype))
    };
    let problem = format!("entered {what}{own}, but {} {theirs}", listed(many));
    Some(match few[..] {
        [odd] if many.len() > 1 && camps.len() == 2 => odd.blamed(odd.placed(&problem)),
        _ => Finding::Undecided(format!("{} {problem}", listed(few))),
    })
}

/// Gloo aborts the rank that receives more than it expects, and that rank leaves no record. It is
/// the odd one itself only if all its peers agree.
pub fn after_abort(lanes: &[Lane<'_>], aborted: u32) -> Option<Finding> {
    let has_aborted = |lane: &&Lane<'_>| lane.members.iter().any(|(it, _)| it.rank == aborted);
    let lanes: Vec<_> = lanes.iter().filter(has_aborted).collect();
    if let Some(finding) = lanes.iter().find_map(|lane| first(lane)) {
        return Some(finding);
    }
    let peers_agree = |lane: &&Lane<'_>| {
        let peers = (lane.group.size as usize).saturating_sub(1);
        let last = camps(lane).last().unwrap_or_default();
        peers > 1 && last.first().is_some_and(|(_, ranks)| ranks.len() == peers)
    };
    let (witness, _) = lanes.first()?.members.iter().find(|(it, _)| it.rank == aborted)?;
    // The abort has ended its peers' work, so it was in a group that one of them entered last.
    let is_latest = |(it, own): &(Witness<'_>, Vec<&Collective>)| {
        let latest = it.found.record.as_ref().and_then(|record| record.collectives.last());
        latest.is_some() && latest == own.last().copied()
    };
    let suspect: Vec<_> = lanes.iter().filter(|it| it.members.iter().any(is_latest)).collect();
    Some(match !suspect.is_empty() && suspect.into_iter().all(peers_agree) {
        true => witness.blamed("entered a collective with less data than its peers".to_owned()),
        false => Finding::Undecided(format!(
            "rank {aborted} and a peer entered a collective with different shapes or types"
        )),
    })
}
