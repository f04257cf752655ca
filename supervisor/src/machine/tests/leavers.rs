//! Ranks that exit 0 before their peers fail.

use super::simulation::{SECOND, Simulation, rules};
use crate::machine::{Rules, Supply};
use crate::model::Attempt;

const MISSED: &str = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer";
const DOWNLOAD: &str = "ConnectionResetError: [Errno 104] Connection reset by peer";

/// The attempt in which each rank exits after so many more seconds, with an error or else with 0.
fn attempt(exits: &[(u32, usize, &str)]) -> Attempt {
    let rules = Rules { grace: 30 * SECOND, ..rules(Supply::ByHost, 4, 4, 0) };
    let mut it = Simulation::running(rules, 4);
    for &(seconds, rank, error) in exits {
        it.pass(seconds * SECOND);
        it.exit(rank, u8::from(!error.is_empty()), error);
    }
    it.outcomes();
    it.ended.unwrap().remove(0)
}

#[test]
fn a_rank_is_named_however_long_its_peers_take_to_miss_it() {
    for seconds in [0, 600] {
        let attempt = attempt(&[(0, 2, ""), (seconds, 0, MISSED), (0, 1, MISSED)]);
        insta::allow_duplicates! {
            insta::assert_snapshot!(attempt, @r"
            rank 2 on n2 exited with code 0 while its peers still needed it
            as a result, rank 0 on n0 exited with code 1
                RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer
            the others only followed: ranks 0-1 failed after it
            ");
        }
    }
}

#[test]
fn a_peers_own_broken_connection_is_not_due_to_a_rank_that_has_finished() {
    for [first, second] in [[(1, DOWNLOAD), (0, MISSED)], [(0, MISSED), (1, DOWNLOAD)]] {
        let attempt = attempt(&[(0, 2, ""), (1, first.0, first.1), (2, second.0, second.1)]);
        let culprit = attempt.culprit.unwrap();
        assert_eq!((culprit.rank, culprit.last_words.as_str()), (Some(1), DOWNLOAD));
        assert_eq!((attempt.verdict, attempt.failed_peer), (None, None));
    }
}

#[test]
fn of_ranks_that_leave_together_the_first_is_named() {
    insta::assert_snapshot!(attempt(&[(0, 3, ""), (1, 2, ""), (60, 0, MISSED)]).headline(),
        @"rank 3 on n3 exited with code 0 while its peers still needed it; rank 2 exited 0 after it");
}

#[test]
fn of_ranks_that_leave_at_different_times_none_is_named() {
    let exits_before_the_failure = [(0, 3, ""), (600, 2, ""), (0, 0, MISSED)];
    let is_slow_to_exit = [(0, 3, ""), (592, 0, MISSED), (8, 2, "")];
    for exits in [exits_before_the_failure, is_slow_to_exit] {
        insta::allow_duplicates! {
            insta::assert_snapshot!(attempt(&exits), @r"
            rank 0 on n0 exited with code 1
            the evidence does not decide: ranks 2-3 exited with code 0, and any of them may have left too early; rank 2 was the last, 10m after rank 3
                RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer
            ");
        }
    }
}
