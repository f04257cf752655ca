//! What holds for any sequence of inputs.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use launch_runner_core::acquire::HostUpdate;
use launch_runner_core::{Error, Remark};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use strum::VariantNames;

use super::allocation::any_state;
use super::handover::handover;
use super::simulation::{SECOND, Simulation, rules, unreachable};
use crate::machine::{MachineInput, Rules, Supply};
use crate::model::{AgentId, Attempt, Event, Outcome, Signal, Stream};
use crate::protocol::{Advance, FromAgent, SignalSender, StdinReport};

const SUPPLIES: [Supply; 4] = [Supply::ByHost, Supply::Together, Supply::Mpi, Supply::Joining];
const SENDERS: [SignalSender; 4] =
    [SignalSender::User, SignalSender::Scheduler, SignalSender::Unknown, SignalSender::Stop];

/// An action, the agent that it is about, and a number that chooses among its variants.
type Step = (u8, usize, usize);

fn any_job() -> impl Strategy<Value = (Rules, usize)> {
    let sizes = (1..3usize, 0..2usize, 0..2usize, 0..3u32);
    let limits = (any::<bool>(), prop::bool::weighted(0.1), any::<bool>());
    let watching = (any::<bool>(), prop::bool::weighted(0.2));
    (prop::sample::select(&SUPPLIES), sizes, limits, watching).prop_map(
        |(
            supply,
            (min, more, spares, restarts),
            (has_hang_limit, has_time_limit, leaves_kill),
            watching,
        )| {
            let rules = Rules {
                hang_timeout: has_hang_limit.then_some(6 * SECOND),
                has_progress: watching.0,
                learns_hang_timeout: watching.1,
                timeout: has_time_limit.then_some(20 * SECOND),
                leave_kill_to_scheduler: leaves_kill,
                launcher_is_scheduler: leaves_kill && supply != Supply::ByHost,
                restart_backoff: 4 * SECOND,
                ..rules(supply, min, min + more, restarts)
            };
            (rules, min + more + spares)
        },
    )
}

/// Applies `step`, and says whether it has told the head to end the job.
fn apply(it: &mut Simulation, (action, agent, choice): Step) -> bool {
    let agent = agent % it.outboxes.len();
    let sender = SENDERS[choice % SENDERS.len()];
    // Whatever ends a job is made rare, or few jobs would get far.
    let is_rare = choice < 8;
    match action {
        0 => it.exit(agent, 7, ""),
        1 => it.exit(agent, 1, "Connection reset by peer"),
        2 if choice < 32 => it.disconnect(agent),
        2 => it.kill_worker(agent),
        // The member in the head's own process cannot fall silent while the head runs.
        3 if agent == 0 && it.rules.supply == Supply::Joining => {}
        3 => drop(it.silent.insert(agent)),
        4 if choice < 16 => it.send(agent, FromAgent::AgentLost("killed".into())),
        4 => it.send(agent, FromAgent::Leaving("killed".into())),
        5 if is_rare => it.send(agent, FromAgent::Error(Error::cluster("no"))),
        6 if is_rare => it.send(agent, FromAgent::Cancelled { signal: Signal::Terminate, sender }),
        7 if choice < 2 => it.send(agent, FromAgent::Finished(3)),
        8 if is_rare => {
            it.input(match choice {
                0 => MachineInput::OutputClosed,
                1 => MachineInput::Finish(3),
                2 => MachineInput::Fatal(Error::cluster("no")),
                3..=5 => MachineInput::Signal(Signal::Terminate, sender),
                _ => MachineInput::Signal(Signal::Interrupt, SignalSender::User),
            });
            return true;
        }
        9 => it.input(harmless_input(agent, choice)),
        10 => it.send(agent, harmless_message(choice)),
        11 => launcher_acts(it, agent, choice),
        12 => it.succeed(),
        13..=15 => it.pass(SECOND * choice as u32 / 8),
        16 => {
            it.now += SECOND / 2;
            it.input(MachineInput::Tick);
        }
        17 if choice < 32 => it.input(MachineInput::Restart),
        17 => it.send(agent, FromAgent::Restart),
        18 => it.send(agent, any_progress(choice)),
        19 if choice < 32 => it.input(MachineInput::Scheduler(any_state(choice))),
        _ => drop(it.deliver(agent)),
    }
    false
}

fn harmless_input(agent: usize, choice: usize) -> MachineInput {
    match choice % 6 {
        0 => MachineInput::GetStacks,
        3 => MachineInput::Stalled(SECOND * choice as u32),
        1 => MachineInput::SyncProgress,
        2 => MachineInput::Output(AgentId(agent)),
        4 => MachineInput::GetStatus,
        _ => MachineInput::Signal(Signal::User1, SignalSender::Unknown),
    }
}

fn harmless_message(choice: usize) -> FromAgent {
    match choice % 10 {
        0 => FromAgent::Ports { free: vec![20_000], busy: Vec::new() },
        1 => FromAgent::Warning("careful".into()),
        2 => FromAgent::StdinTaken(StdinReport { read: 1, wants_more: true }),
        3 => FromAgent::Writing,
        4 => FromAgent::SyncWritten,
        5 => FromAgent::Detail("a detail".into()),
        6 => FromAgent::Sampled(Default::default()),
        7 => FromAgent::ReplicaStopped { stage: 0, result: Default::default() },
        8 => FromAgent::Call(crate::protocol::CallFromAgent::InputWritten),
        _ => {
            FromAgent::Output { process: 0, stream: Stream::Stdout, bytes: Vec::new(), last: false }
        }
    }
}

/// Its numbers are small or as large as they can be, since any may come from the network.
fn any_progress(choice: usize) -> FromAgent {
    let number = if choice < 8 { u64::MAX - choice as u64 } else { choice as u64 };
    let age = Duration::from_secs(if choice.is_multiple_of(2) { number } else { 0 });
    let (highest_step, has_gone_back) = (Some(number), choice == 9);
    super::progress::progress(Advance { age, highest_step, lines: number, has_gone_back })
}

/// Something happens to whatever supplies the job's agents.
fn launcher_acts(it: &mut Simulation, agent: usize, choice: usize) {
    let host = it.host_of(agent).0;
    let name = format!("n{host}");
    let remark = match choice % 12 {
        0 => Remark::Queued,
        1 => Remark::Granted,
        2 => Remark::Noise,
        3 => unreachable(Some(&name)),
        4 => unreachable(None),
        5 => Remark::HostFailed { host: name, hint: "try it".into() },
        6 => Remark::Cancelled,
        7..=9 => Remark::LoginDropped,
        _ => Remark::Other,
    };
    match it.rules.supply {
        Supply::Joining => {
            let mut request = it.join_request();
            match choice % 8 {
                0 => request.job_name = "another".into(),
                1 => request.size.max_hosts += 1,
                2 | 3 => request.node_rank = Some(1),
                _ => {}
            }
            it.input(MachineInput::JoinRequest(request));
        }
        Supply::ByHost if choice >= 56 => {
            let update = match choice % 3 {
                0 => HostUpdate::Queued { reason: "no room".into() },
                1 => HostUpdate::Ready { name: format!("n{host}"), address: None },
                _ => HostUpdate::Stopped { name: "an earlier host".into(), reason: "gone".into() },
            };
            it.input(MachineInput::HostUpdate(it.host_of(agent), update));
        }
        Supply::ByHost if it.connected.contains(&agent) => it.launcher_prints(Some(host), remark),
        Supply::ByHost => {}
        _ if choice >= 56 => it.launcher_exits(choice.is_multiple_of(2)),
        _ => it.launcher_prints(None, remark),
    }
}

fn check(rules: Rules, hosts: usize, steps: Vec<Step>) -> Result<Simulation, TestCaseError> {
    let is_in_allocation = steps.len().is_multiple_of(3);
    let signal = if steps.len().is_multiple_of(2) { Signal::User1 } else { Signal::Terminate };
    let mut it = Simulation::with(rules.clone(), hosts, |machine| match is_in_allocation {
        true => machine.in_allocation(handover(1), Some((signal, 8 * SECOND)), None),
        false => machine,
    });
    let mut attempts_when_told_to_end = None;
    for step in steps {
        if apply(&mut it, step) {
            attempts_when_told_to_end.get_or_insert(it.attempts.len());
        }
    }
    for _ in 0..200 {
        if it.events.contains(&Event::Queued) {
            // A job may stay in a queue for ever, so each one that was queued is let out once.
            it.events.clear();
            it.launcher_prints(None, Remark::Granted);
            for host in 0..it.machine.pool().hosts().len() {
                it.launcher_prints(Some(host), Remark::Granted);
            }
        }
        it.succeed();
        it.pass(5 * SECOND);
    }
    let attempts = it.ended.clone().unwrap_or_default();
    prop_assert!(!attempts.is_empty(), "it did not end");
    let not_told = &it.not_told_to_stop;
    prop_assert!(not_told.is_subset(&it.silent), "{not_told:?} were not told to stop");
    let failures = attempts.iter().filter(|attempt| attempt.outcome == Outcome::Failed).count();
    prop_assert!(failures <= rules.max_restarts as usize + 1);
    let has_lease = rules.lease.is_strict;
    let overlaps = |pair: &[Attempt]| !pair[0].unconfirmed.is_empty() && !pair[1].hosts.is_empty();
    prop_assert!(
        has_lease || !attempts.windows(2).any(overlaps),
        "nothing has ended the old ranks"
    );
    let size = rules.size.min_hosts..=rules.size.max_hosts;
    prop_assert!(it.attempts.iter().all(|hosts| size.contains(&hosts.len())));
    let has_started_since = attempts_when_told_to_end.is_some_and(|then| it.attempts.len() > then);
    prop_assert!(!has_started_since, "an attempt started after the job was told to end");
    Ok(it)
}

#[test]
fn it_always_ends_and_tells_every_agent_to_stop() {
    let given = RefCell::new(BTreeSet::new());
    let steps = prop::collection::vec((0..54u8, 0..64usize, 0..64usize), 0..120);
    let result =
        TestRunner::new(crate::seeded(3000)).run(&(any_job(), steps), |((rules, hosts), steps)| {
            given.borrow_mut().extend(check(rules, hosts, steps)?.input_kinds);
            Ok(())
        });
    result.unwrap();

    // A new kind of input fails here until the test generates it.
    let kinds = MachineInput::VARIANTS.iter().chain(FromAgent::VARIANTS);
    let missing: Vec<_> =
        kinds.filter(|&&it| it != "Message" && !given.borrow().contains(it)).collect();
    assert!(missing.is_empty(), "these inputs were never generated: {missing:?}");
}
