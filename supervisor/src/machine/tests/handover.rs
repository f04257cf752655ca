//! Whether a job goes on after an allocation, and why.

use launch_runner_core::submit::JobPhase::{Ended, Ending, Queued, Running};
use launch_runner_core::submit::{Cause, JobPhase, JobState};
use proptest::prelude::*;

use crate::machine::{Allocation, Handover, Parting, cancelled};
use crate::model::{Attempt, Outcome, Reason, Report};

const REQUEUE: Parting = Parting::Requeue { is_ending: false };
const FORCE: Parting = Parting::Requeue { is_ending: true };

pub fn state(phase: JobPhase, cause: Option<Cause>, requeues: u32) -> JobState {
    let mut state = JobState::default();
    (state.phase, state.cause, state.requeues) = (phase, cause, requeues);
    state
}

fn allocation(number: u32) -> Allocation {
    let head = "n0".to_owned();
    Allocation {
        number,
        head,
        hears_scheduler: true,
        has_progressed: true,
        ..Allocation::default()
    }
}

pub fn handover(max_requeues: u32) -> Handover {
    Handover { max_requeues, ..Handover::default() }.next(allocation(0))
}

fn ended(outcome: Outcome) -> Attempt {
    Attempt { outcome, ranks: 2, ..Attempt::default() }
}

fn settle(handover: &mut Handover, last: Attempt, state: Option<JobState>) -> Report {
    handover.current.is_warned |= last.reason == Some(Reason::TimeLimit);
    state.into_iter().for_each(|state| handover.current.observe(state));
    handover.settle(Report::new("id", vec![last]))
}

#[test]
fn each_ending_has_its_reason_and_its_consequence() {
    use Reason::{NodeFailure, Preempted, Scheduler, Stop, TimeLimit};
    let by = |reason| Attempt { error: None, ..cancelled(reason, false) };
    let (limit, preemption) = (Some(Cause::TimeLimit), Some(Cause::Preempted));
    for (last, (phase, cause, requeues), reason, parting) in [
        (by(TimeLimit), (Running, None, 0), Some(TimeLimit), REQUEUE),
        // Lightning has requeued it.
        (by(TimeLimit), (Ending, None, 1), Some(TimeLimit), Parting::Leave),
        // scancel has come during the warning.
        (by(TimeLimit), (Ending, None, 0), Some(Scheduler), Parting::End),
        (by(Scheduler), (Ending, None, 0), Some(Scheduler), Parting::End),
        (by(Scheduler), (Running, None, 0), Some(Scheduler), Parting::End),
        (by(Scheduler), (Ending, None, 1), Some(Scheduler), Parting::Leave),
        (by(Scheduler), (Ending, limit, 0), Some(TimeLimit), FORCE),
        (by(Scheduler), (Running, preemption, 0), Some(Preempted), REQUEUE),
        (by(Scheduler), (Ending, preemption, 0), Some(Preempted), FORCE),
        (by(Scheduler), (Ending, preemption, 1), Some(Preempted), Parting::Leave),
        (by(Stop), (Ending, preemption, 1), Some(Stop), Parting::Cancel),
        (by(Stop), (Running, None, 1), Some(Stop), Parting::Leave),
        (ended(Outcome::Succeeded), (Ending, preemption, 1), None, Parting::Cancel),
        (ended(Outcome::Failed), (Running, None, 0), None, Parting::End),
        (ended(Outcome::HostLost), (Running, None, 0), Some(NodeFailure), REQUEUE),
    ] {
        let (mut it, case) = (handover(1), format!("{last:?} {phase:?} {cause:?} {requeues}"));
        let report = settle(&mut it, last, Some(state(phase, cause, requeues)));
        assert_eq!((report.attempts[0].reason, it.parting()), (reason, parting), "{case}");
    }
}

#[test]
fn a_signal_that_the_scheduler_has_not_explained_leaves_the_job_to_it() {
    let mut it = handover(1);
    settle(&mut it, cancelled(Reason::Scheduler, false), None);
    assert_eq!(it.parting(), Parting::Leave);
    it.recover(0);
    let next = it.next(allocation(1));
    assert!(!next.is_over() && next.earlier.len() == 1);
}

#[test]
fn requeues_end_with_the_budget_or_with_the_progress() {
    let run = |most, progress: &[bool]| {
        let mut it = handover(most);
        for (number, has_progressed) in (0..).zip(progress) {
            (it.current.has_progressed, it.highest_step) = (*has_progressed, Some(40));
            let running = Some(state(Running, None, number));
            let report = settle(&mut it, cancelled(Reason::TimeLimit, false), running);
            if !report.requeued {
                return (report.attempts.len(), report.not_requeued.unwrap());
            }
            it = it.next(allocation(number + 1));
        }
        panic!("it never ends")
    };
    assert_eq!(run(2, &[true; 9]), (3, "--requeue 2 is used up".into()));
    let idle = "2 allocations in a row did not pass step 40".to_owned();
    assert_eq!(run(9, &[true, false, true, false, false, true]), (5, idle));
}

#[test]
fn the_next_head_explains_an_allocation_whose_head_has_left_no_word() {
    let running = Attempt { ranks: 2, started_ms: Some(1000), ..Attempt::default() };
    for (hears_scheduler, cause, outcome, reason) in [
        (true, None, Outcome::HostLost, Reason::NodeFailure),
        (true, Some(Cause::Preempted), Outcome::Cancelled, Reason::Preempted),
        (false, None, Outcome::Cancelled, Reason::Scheduler),
    ] {
        let mut it = handover(1);
        it.current =
            Allocation { hears_scheduler, cause, running: Some(running.clone()), ..it.current };
        let cut = it.recover(9000).unwrap();
        assert_eq!((cut.outcome, cut.reason, cut.seconds), (outcome, Some(reason), 8.0));
        // The budget holds even where it is the scheduler that requeues.
        let mut second = it.next(allocation(1));
        second.recover(9000);
        assert!(second.next(allocation(2)).is_over());
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]
    #[test]
    fn whatever_happens_the_history_is_whole_and_a_stop_is_final(
        allocations in prop::collection::vec((0..6usize, 0..5usize, 0..5usize, any::<[bool; 3]>()), 1..8),
        most in 0..4u32,
    ) {
        let mut it = handover(most);
        for (number, (last, phase, cause, [is_requeued, is_killed, is_stopped])) in (0..).zip(allocations) {
            let last = match last {
                0 => ended(Outcome::Succeeded),
                1 => ended(Outcome::HostLost),
                2 => ended(Outcome::Failed),
                3 => cancelled(Reason::Scheduler, false),
                _ => cancelled(Reason::TimeLimit, false),
            };
            let causes = [Cause::TimeLimit, Cause::Preempted, Cause::NodeFailure, Cause::Cancelled];
            let answer = [Queued, Running, Ending, Ended].get(phase).map(|phase| {
                state(*phase, causes.get(cause).copied(), number + u32::from(is_requeued))
            });
            let is_final = is_stopped || !is_killed && last.outcome == Outcome::Succeeded;
            it.current.stopped_by = is_stopped.then_some(Reason::Stop);
            if !is_killed {
                settle(&mut it, last, answer.clone());
                let requeues = matches!(it.parting(), Parting::Requeue { .. });
                let is_done = is_requeued && answer.is_some_and(|it| it.phase != Ended);
                prop_assert!(!requeues || !(is_final || is_done));
            }
            it.recover(0);
            it = it.next(allocation(number + 1));
            prop_assert!(it.attempts().iter().map(|it| it.number).eq(0..=number));
            prop_assert!(it.is_over() || !is_final && number < most);
            if it.is_over() {
                break;
            }
        }
    }
}
