use super::*;
use crate::model::ProcessName;
use crate::model::text::UNDECIDED;
use crate::protocol::{Record, Series};

const MINUTE: Duration = Duration::from_secs(60);
const OWN_CODE: &str = "File \"/env/lib/python3.11/queue.py\", line 7 in get\n\
    File \"/home/me/train.py\", line 12 in load_shard";
const IN_RECV: &str =
    "File \"/site-packages/torch/distributed/distributed_c10d.py\", line 1 in recv";
const WORLD: u32 = 0;
const PAIR: u32 = 1;

/// A rank that has finished 5 collectives in the world, and 5 with the rank beside it.
fn rank(rank: u32, size: u32) -> Inspection {
    let group = |name: &str, first, size| GroupId { name: name.into(), first, size, generation: 1 };
    let mut found = Inspection {
        process: ProcessName { rank: Some(rank), ..ProcessName::default() },
        stack: Some(OWN_CODE.to_owned()),
        groups: vec![group("0", 0, size), group("1", rank & !1, 2)],
        record: Some(Record { idle: Some(MINUTE), ..Record::default() }),
        ..Inspection::default()
    };
    for group in [WORLD, PAIR].repeat(5) {
        enter(&mut found, group).pending_for = None;
    }
    found
}

/// Has the rank wait in the next collective of `group`.
fn enter(found: &mut Inspection, group: u32) -> &mut Collective {
    let own = &mut found.record.as_mut().unwrap().collectives;
    own.push(Collective {
        series: Series { group, is_nccl: false },
        number: own.iter().filter(|it| it.series.group == group).count() as u64 + 1,
        kind: "all_reduce".to_owned(),
        shape: "[2, 3]".to_owned(),
        elements: 6,
        dtype: "Float".to_owned(),
        pending_for: Some(MINUTE),
    });
    own.last_mut().unwrap()
}

/// A job in which all ranks but `others` wait in the world.
fn waiting_but(size: u32, others: &[u32]) -> Vec<Inspection> {
    let mut job: Vec<_> = (0..size).map(|it| rank(it, size)).collect();
    for it in (0..size).filter(|it| !others.contains(it)) {
        enter(&mut job[it as usize], WORLD);
    }
    job
}

fn finding(job: &[Inspection], size: u32, occasion: Occasion) -> Option<Finding> {
    let witness = |found| Witness { found, rank: Inspection::rank(found), host: "node1" };
    judge(&job.iter().map(witness).collect::<Vec<_>>(), size, occasion)
}

impl Inspection {
    fn rank(&self) -> u32 {
        self.process.rank.unwrap()
    }
}

fn verdict(job: &[Inspection]) -> String {
    finding(job, job[0].groups[0].size, Occasion::Hang).unwrap().sentence()
}

#[test]
fn the_one_rank_that_is_missing_is_named_with_its_own_code() {
    let mut job = waiting_but(4, &[2]);
    insta::assert_snapshot!(verdict(&job),
        @"rank 2 on node1 never entered all_reduce 6; it is in `load_shard` (train.py:12)");
    job[2].kernel_wait = Some("nfs_wait".to_owned());
    assert!(verdict(&job).contains("is stuck in the kernel (nfs_wait), and never entered"));
    (job[2].stack, job[2].record, job[2].kernel_wait) = (None, None, None);
    insta::assert_snapshot!(verdict(&job),
        @"rank 2 on node1 exited with code 0, and never entered all_reduce 6");
}

#[test]
fn a_rank_that_waits_in_a_subgroup_is_not_blamed_for_missing_the_world() {
    let mut job = waiting_but(4, &[2, 3]);
    enter(&mut job[2], PAIR);
    assert!(
        verdict(&job)
            .starts_with("rank 3 on node1 never entered all_reduce 6 of the group of ranks 2-3;")
    );
}

#[test]
fn another_kind_shape_or_type_is_named_against_a_majority() {
    let odd = |size, change: fn(&mut Collective)| {
        let mut job = waiting_but(size, &[1]);
        job[1].stack = Some(String::new());
        change(enter(&mut job[1], WORLD));
        verdict(&job)
    };
    insta::assert_snapshot!(odd(4, |it| it.kind = "barrier".into()),
        @"rank 1 on node1 entered barrier as collective 6, but ranks 0,2-3 entered all_reduce");
    insta::assert_snapshot!(odd(4, |it| (it.shape, it.elements) = ("[7]".into(), 7)),
        @"rank 1 on node1 entered all_reduce 6 with shape [7], but ranks 0,2-3 passed [2, 3]");
    insta::assert_snapshot!(odd(4, |it| it.dtype = "Half".into()),
        @"rank 1 on node1 entered all_reduce 6 with type Half, but ranks 0,2-3 passed Float");
    assert!(odd(2, |it| it.kind = "barrier".into()).starts_with(UNDECIDED));
    assert!(odd(4, |it| it.shape = "[6]".into()).ends_with("lacks no rank but has not finished"));
}

#[test]
fn sizes_may_differ_in_an_all_to_all() {
    let mut job = waiting_but(4, &[0, 1, 2, 3]);
    for (found, elements) in job.iter_mut().zip([6, 6, 9]) {
        let entered = enter(found, WORLD);
        (entered.kind, entered.elements) = ("all_to_all".to_owned(), elements);
    }
    assert!(verdict(&job).starts_with("rank 3 on node1 never entered all_to_all 6"));
}

#[test]
fn a_stopped_rank_needs_no_record() {
    let mut job = waiting_but(4, &[]);
    job.iter_mut().for_each(|it| it.record = None);
    assert_eq!(finding(&job, 4, Occasion::Hang), None);
    job[3].is_stopped = true;
    assert!(verdict(&job).starts_with("rank 3 on node1 is stopped"));
    job[1].is_stopped = true;
    insta::assert_snapshot!(verdict(&job), @"the evidence does not decide: ranks 1,3 are stopped");
}

#[test]
fn no_rank_is_named_where_another_may_be_the_cause() {
    insta::assert_snapshot!(verdict(&waiting_but(4, &[1, 2])),
        @"the evidence does not decide: ranks 0,3 entered all_reduce 6, and ranks 1-2 did not");
    let mut cycle = waiting_but(4, &[2]);
    enter(&mut cycle[2], PAIR);
    let mut in_recv = waiting_but(4, &[2]);
    in_recv[2].stack = Some(IN_RECV.to_owned());
    let mut silent_peer = waiting_but(4, &[2]);
    silent_peer[3].record = None;
    let silent_host = waiting_but(4, &[1])[..2].to_vec();
    for job in [cycle, in_recv, silent_peer, silent_host, waiting_but(2, &[0, 1])] {
        assert!(verdict(&job).starts_with(UNDECIDED), "{}", verdict(&job));
    }
}

#[test]
fn a_job_that_is_only_between_collectives_gets_no_verdict_when_asked() {
    let mut job = waiting_but(2, &[0, 1]);
    enter(&mut job[0], WORLD).pending_for = Some(Duration::from_secs(1));
    job[1].kernel_wait = Some(String::new());
    assert_eq!(finding(&job, 2, Occasion::Asked), None);
}

#[test]
fn a_rank_that_aborted_is_the_odd_one_only_if_its_peers_agree() {
    let after_abort = |job: &[Inspection]| finding(job, 4, Occasion::Abort(1)).unwrap().sentence();
    let mut job = waiting_but(4, &[2]);
    (job[1].stack, job[1].record) = (None, None);
    assert!(after_abort(&job).starts_with(UNDECIDED));
    enter(&mut job[2], WORLD);
    assert!(after_abort(&job).starts_with("rank 1 on node1 entered a collective with less data"));
    job[2].record.as_mut().unwrap().collectives.last_mut().unwrap().elements = 12;
    assert!(after_abort(&job).starts_with("rank 2 on node1 entered all_reduce 6 with shape"));
}

/// Runs a random program, in which one rank gets stuck, until no rank can go on.
fn stuck_job(random: &mut fastrand::Rng, size: u32, stuck: u32) -> Vec<Inspection> {
    let mut program: Vec<_> = (0..8).map(|_| random.u32(WORLD..=PAIR)).collect();
    let stuck_at = random.usize(..program.len());
    program.push(WORLD);
    let mut job = waiting_but(size, &Vec::from_iter(0..size));
    let mut held = BTreeSet::new();
    for (at, group) in program.into_iter().enumerate() {
        held.extend((at == stuck_at).then_some(stuck));
        let absent = held.clone();
        for rank in (0..size).filter(|it| !absent.contains(it)) {
            let must_wait = absent.iter().any(|it| group == WORLD || *it == rank ^ 1);
            enter(&mut job[rank as usize], group).pending_for = must_wait.then_some(MINUTE);
            held.extend(must_wait.then_some(rank));
        }
    }
    job
}

#[test]
fn the_stuck_rank_is_named_and_with_missing_answers_no_other_is() {
    for seed in 0..500 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let size = 2 * random.u32(1..6);
        let stuck = random.u32(..size);
        let mut job = stuck_job(random, size, stuck);
        let named = |job: &[Inspection]| match finding(job, size, Occasion::Hang) {
            Some(Finding::Culprit(exit)) => exit.rank,
            _ => None,
        };
        assert_eq!(named(&job), Some(stuck), "seed {seed}");
        job.iter_mut().filter(|_| random.u8(..4) == 0).for_each(|it| it.record = None);
        job.retain(|_| random.u8(..5) > 0);
        assert_eq!(named(&job).unwrap_or(stuck), stuck, "seed {seed}");
    }
}
