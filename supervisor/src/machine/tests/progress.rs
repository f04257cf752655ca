//! Progress: hangs, the learned limit, restarts that do not help, the account and the status.

use std::time::Duration;

use launch_runner_core::Remark;
use proptest::prelude::*;

use super::simulation::{SECOND, Simulation, rules};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{AgentId, Event, LiveStatus, Outcome, RankStatus, TimeAccount};
use crate::protocol::{Advance, FromAgent, Measurement, ToAgent};

fn watched(restarts: u32) -> Rules {
    Rules { has_progress: true, ..rules(Supply::ByHost, 2, 2, restarts) }
}

fn started(rules: Rules) -> Simulation {
    let mut it = Simulation::new(rules, 2);
    it.deliver_all();
    it
}

pub fn progress(advance: Advance) -> FromAgent {
    FromAgent::Measured(Measurement { progress: Some(advance), ..Measurement::default() })
}

/// Makes each of `steps` in `seconds`.
fn train(it: &mut Simulation, steps: impl IntoIterator<Item = u64>, seconds: u32) {
    for (lines, step) in (1..).zip(steps) {
        it.pass(seconds * SECOND);
        it.send(1, progress(Advance { highest_step: Some(step), lines, ..Advance::default() }));
        it.deliver_all();
    }
}

fn crash(it: &mut Simulation) {
    it.exit(0, 7, "");
    it.deliver_all();
}

/// How many seconds pass until the attempt is stopped as hung, with or without output meanwhile.
fn seconds_to_hang(it: &mut Simulation, has_output: bool) -> u64 {
    let began = it.now;
    it.events.clear();
    while !it.events.iter().any(|it| matches!(it, Event::Stopping { outcome: Outcome::Hung, .. })) {
        assert!(it.now < began + 9000 * SECOND, "it never hangs");
        if has_output {
            it.input(MachineInput::Output(AgentId(0)));
            it.send(1, FromAgent::Writing);
        }
        it.pass(SECOND);
    }
    (it.now - began).as_secs()
}

#[test]
fn only_progress_or_a_slow_reader_resets_the_time_out() {
    let mut it = started(Rules { hang_timeout: Some(10 * SECOND), ..watched(0) });
    train(&mut it, 1..9, 9);
    it.pass(9 * SECOND);
    it.send(0, FromAgent::Measured(Measurement { is_blocked: true, ..Measurement::default() }));
    assert_eq!(seconds_to_hang(&mut it, true), 10);
}

#[test]
fn the_learned_limit_allows_for_starts_and_for_pauses_seen_and_unseen() {
    let limit_after = |work: &dyn Fn(&mut Simulation)| {
        let mut it = started(Rules { learns_hang_timeout: true, ..watched(1) });
        work(&mut it);
        seconds_to_hang(&mut it, true)
    };
    assert_eq!(limit_after(&|it| train(it, 0..2, 1)), 1800, "the first steps may compile");
    assert_eq!(limit_after(&|it| train(it, 0..9, 1)), 60);
    assert_eq!(limit_after(&|it| train(it, 0..3, 50)), 150, "as long as the start");
    assert_eq!(limit_after(&|it| train(it, 0..103, 1)), 100, "as long as it has run");
    assert_eq!(limit_after(&|it| train(it, 0..999, 1)), 300);
    let with_checkpoint = |it: &mut Simulation| {
        train(it, 0..400, 1);
        train(it, [400], 250);
    };
    assert_eq!(limit_after(&with_checkpoint), 750);
    let restarted = |it: &mut Simulation| {
        with_checkpoint(it);
        crash(it);
        train(it, 400..409, 1);
    };
    assert_eq!(limit_after(&restarted), 750);
    let restarting = |it: &mut Simulation| {
        train(it, 0..3, 50);
        crash(it);
    };
    assert_eq!(limit_after(&restarting), 450);
}

#[test]
fn a_wait_for_a_slow_reader_is_not_learned_as_a_start_or_a_gap() {
    for steps_before in [1, 9] {
        let mut it = started(Rules { learns_hang_timeout: true, ..watched(0) });
        train(&mut it, 0..steps_before, 1);
        let blocked = FromAgent::Measured(Measurement { is_blocked: true, ..Default::default() });
        let until = it.now + 900 * SECOND;
        while it.now < until {
            it.pass(it.rules.lease.heartbeat_interval);
            (0..2).for_each(|agent| it.send(agent, blocked.clone()));
        }
        train(&mut it, 10..19, 1);
        assert_eq!(seconds_to_hang(&mut it, true), 60);
    }
}

fn warnings_of_no_match(it: &Simulation) -> Vec<&str> {
    it.said().into_iter().filter(|it| it.contains("--progress")).collect()
}

#[test]
fn a_pattern_that_never_matches_gets_one_early_warning_and_is_named_in_the_hang() {
    for (limit, warned_after, shown) in [(600, 60, "1m"), (20, 10, "10s")] {
        let mut it = started(Rules { hang_timeout: Some(limit * SECOND), ..watched(1) });
        it.pass((warned_after - 1) * SECOND);
        assert_eq!(warnings_of_no_match(&it), [""; 0]);
        it.pass(SECOND);
        let expected = format!("no line has matched --progress after {shown}\nhint: unless");
        assert!(warnings_of_no_match(&it)[0].starts_with(&expected), "{:?}", it.said());
        it.pass(2 * limit * SECOND);
        assert_eq!((it.attempts.len(), warnings_of_no_match(&it).len()), (2, 1));
        assert!(it.error().message.ends_with(", and no line has matched --progress so far"));
    }
}

#[test]
fn a_short_job_is_told_at_its_end_that_no_line_has_matched() {
    let mut it = started(watched(0));
    it.succeed();
    it.outcomes();
    assert_eq!(warnings_of_no_match(&it).len(), 1);
}

#[test]
fn a_pattern_that_has_matched_in_an_earlier_attempt_is_not_doubted() {
    let mut it = started(Rules { hang_timeout: Some(80 * SECOND), ..watched(1) });
    train(&mut it, [1], 1);
    crash(&mut it);
    it.outcomes();
    assert_eq!(warnings_of_no_match(&it), [""; 0]);
    assert_eq!(it.error().message, "no progress for 1m 20s");
}

#[test]
fn a_job_that_keeps_hanging_at_one_step_gets_longer_each_time_and_then_ends() {
    let mut it = started(Rules { learns_hang_timeout: true, ..watched(9) });
    let limits = [(); 4].map(|()| {
        train(&mut it, 0..5, 1);
        seconds_to_hang(&mut it, true)
    });
    assert_eq!(limits, [60, 60, 120, 240]);
    assert_eq!(it.not_restarted.unwrap(), "3 attempts in a row failed without passing step 4");
}

#[test]
fn without_a_pattern_the_limit_is_learned_from_output() {
    for (lines, limit) in [(5, 1800), (20, 60), (200, 190)] {
        let mut it = started(Rules { learns_hang_timeout: true, ..rules(Supply::ByHost, 2, 2, 0) });
        for _ in 0..lines {
            it.pass(SECOND);
            it.input(MachineInput::Output(AgentId(0)));
        }
        assert_eq!(seconds_to_hang(&mut it, false), limit);
    }
}

#[test]
fn lost_hosts_and_requested_restarts_are_not_futile_and_a_new_step_starts_the_count_again() {
    let mut it = started(watched(20));
    for ending in "+cc+cclrlr".chars() {
        let highest = if it.attempts.len() < 4 { 5 } else { 6 };
        train(&mut it, 0..=highest, 1);
        match ending {
            'l' => it.kill_worker(1),
            'r' => it.input(MachineInput::Restart),
            _ => crash(&mut it),
        }
        it.pass(3 * SECOND);
    }
    assert_eq!((it.attempts.len(), &it.ended), (11, &None));
    crash(&mut it);
    assert_eq!(it.not_restarted.unwrap(), "3 attempts in a row failed without passing step 6");
}

#[test]
fn steps_that_cannot_be_compared_count_as_new() {
    let wrapped = Advance { highest_step: Some(9), has_gone_back: true, ..Advance::default() };
    let cases = [(true, Some(wrapped), 7), (true, Some(Advance::default()), 7), (true, None, 3)];
    for (has_progress, advance, attempts) in cases.into_iter().chain([(false, None, 7)]) {
        let mut it = started(Rules { has_progress, ..watched(6) });
        while it.ended.is_none() {
            advance.into_iter().for_each(|advance| it.send(0, progress(advance)));
            crash(&mut it);
        }
        assert_eq!(it.attempts.len(), attempts);
        assert_eq!(it.not_restarted.is_some(), attempts == 3);
    }
}

#[test]
fn a_step_that_has_gone_back_once_is_not_compared_in_later_attempts() {
    let mut it = started(watched(6));
    let wrapped = Advance { highest_step: Some(99), has_gone_back: true, ..Advance::default() };
    it.send(0, progress(wrapped));
    crash(&mut it);
    for first in (0..60).step_by(10) {
        train(&mut it, first..first + 10, 1);
        crash(&mut it);
    }
    assert_eq!((it.attempts.len(), it.not_restarted), (7, None));
    assert_eq!(TimeAccount::of(&it.ended.unwrap()).unwrap().repeating, 0.0);
}

/// Waiting, starting, repeating, useful, detecting and stopping.
fn parts(it: TimeAccount) -> [f64; 6] {
    [it.waiting, it.starting, it.repeating, it.useful, it.detecting, it.stopping]
}

#[test]
fn each_second_goes_to_its_part_and_a_queue_to_none() {
    let rules = Rules { hang_timeout: Some(9 * SECOND), supply: Supply::Together, ..watched(1) };
    let mut it = Simulation::new(rules, 2);
    it.launcher_prints(None, Remark::Queued);
    it.now += 500 * SECOND;
    it.launcher_prints(None, Remark::Granted);
    it.now += 2 * SECOND;
    it.pass(3 * SECOND);
    train(&mut it, 1..=25, 1);
    seconds_to_hang(&mut it, true);
    // Only every sixth step is printed, so step 25 is reached between two lines.
    train(&mut it, [21, 27, 33], 6);
    it.pass(2 * SECOND);
    it.succeed();
    it.outcomes();
    let times: Vec<_> = it.ended.unwrap().iter().map(|it| parts(it.time.unwrap())).collect();
    assert_eq!(times, [[2.0, 4.0, 0.0, 24.0, 9.0, 0.0], [0.0, 6.0, 4.0, 8.0, 0.0, 2.0]]);
}

fn status(it: &mut Simulation) -> LiveStatus {
    it.input(MachineInput::GetStatus);
    it.pass(SECOND * 6 / 10);
    it.machine.take_status().unwrap()
}

#[test]
fn the_status_lists_every_rank_and_waits_only_briefly_for_a_host() {
    let mut it = started(rules(Supply::ByHost, 2, 2, 0));
    it.pass(100 * SECOND);
    assert!(!it.sent.contains(&ToAgent::Measure), "nobody has asked");
    let rank = RankStatus { rank: 3, step: Some(8), rss_bytes: Some(9), ..RankStatus::default() };
    it.exit(1, 0, "");
    it.input(MachineInput::GetStatus);
    it.send(1, FromAgent::Measured(Measurement { ranks: Some(vec![rank]), ..Default::default() }));
    it.deliver_all();
    assert_eq!(it.machine.take_status(), None, "the first host has not answered");
    let rows = |status: LiveStatus| -> Vec<_> {
        status.ranks.into_iter().map(|it| (it.host, it.exit_code, it.step, it.rss_bytes)).collect()
    };
    let [n0, n1] = ["n0", "n1"].map(String::from);
    let first = status(&mut it);
    assert_eq!((first.current.as_ref().unwrap().ranks, first.time), (4, None));
    let expected = [
        (n0.clone(), None, None, None),
        (n0, Some(0), None, None),
        (n1.clone(), None, None, None),
        (n1.clone(), None, Some(8), Some(9)),
    ];
    assert_eq!(rows(first), expected);
    assert_eq!(rows(status(&mut it))[3], (n1, None, Some(8), None), "an old size is not shown");
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn the_parts_add_up_to_the_whole(
        actions in prop::collection::vec((0..16u8, 0..2usize, 0..3000u64, any::<Option<u8>>()), 0..60),
    ) {
        let backoff = 4 * SECOND;
        let mut it = started(Rules { hang_timeout: Some(5 * SECOND), restart_backoff: backoff, ..watched(99) });
        let adds_up = |time: TimeAccount, whole: Duration| {
            parts(time).iter().all(|part| *part >= 0.0) && (time.total() - whole.as_secs_f64()).abs() < 1e-6
        };
        for (action, agent, milliseconds, step) in actions {
            let length = Duration::from_millis(milliseconds);
            match action {
                0 => it.exit(agent, 7, ""),
                1 => it.kill_worker(agent),
                2 => it.input(MachineInput::Restart),
                3 | 4 => it.now += length,
                5..=7 => it.pass(length),
                8 => {
                    let status = status_unless_ended(&mut it);
                    prop_assert!(status.is_none_or(|status| adds_up(status.time.unwrap(), it.now)));
                }
                _ => {
                    let (highest_step, has_gone_back) = (step.map(u64::from), milliseconds < 99);
                    it.send(agent, progress(Advance { age: length, highest_step, lines: 9, has_gone_back }));
                    it.deliver(agent);
                }
            }
            if it.ended.is_some() {
                break;
            }
            it.input(MachineInput::Tick);
        }
        it.input(MachineInput::Finish(0));
        it.pass(100 * SECOND);
        let attempts = it.ended.unwrap();
        for (time, seconds) in attempts.iter().map(|it| (it.time.unwrap(), it.seconds)) {
            prop_assert!((time.total() - time.waiting - seconds).abs() < 1e-6);
        }
        prop_assert!(adds_up(TimeAccount::of(&attempts).unwrap(), it.now));
    }
}

fn status_unless_ended(it: &mut Simulation) -> Option<LiveStatus> {
    it.input(MachineInput::GetStatus);
    it.pass(SECOND);
    it.machine.take_status().filter(|_| it.ended.is_none())
}
