//! The real head, with agents that are tasks and a clock that only the waiting moves.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Host, Job, Local};
use tokio::time::timeout;

use super::*;
use crate::agent::simulation::answer;
use crate::model::{Event, Exit, Outcome, RankStatus, Signal};
use crate::planner::DefaultPlanner;
use crate::protocol::{FromAgent, Hello, Measurement, ProcessExit, ToAgent};
use crate::transport::memory::{AgentEnd, Memory};

/// What an agent does after it has answered the start of an attempt.
#[derive(Clone, Copy)]
enum Behaviour {
    KeepRunning,
    Succeed,
    Fail(u8),
    FallSilent,
    SendGarbage,
}

/// Runs an agent. `behaviour` takes its host, and how many attempts it has run before.
async fn agent(mut end: AgentEnd, behaviour: fn(usize, u32) -> Behaviour) {
    end.sender.send(&Hello::now(Default::default()));
    let (mut attempts, mut ranks) = (0, Vec::new());
    loop {
        let message = match timeout(Duration::from_secs(1), end.receiver.receive()).await {
            Ok(Ok(message)) => message,
            Ok(Err(_)) => return,
            Err(_) => {
                end.sender.send(&FromAgent::Heartbeat(Duration::ZERO));
                continue;
            }
        };
        if message == ToAgent::Measure {
            let ranks = Some(ranks.clone());
            end.sender.send(&FromAgent::Measured(Measurement { ranks, ..Measurement::default() }));
            continue;
        }
        for reply in answer(&message, end.host.0) {
            end.sender.send(&reply);
        }
        let ToAgent::Start(work) = message else { continue };
        let status = |rank| RankStatus { rank, step: Some(rank.into()), ..RankStatus::default() };
        ranks = work.plan.processes.iter().filter_map(|it| it.rank.map(status)).collect();
        match behaviour(end.host.0, attempts) {
            Behaviour::KeepRunning => {}
            Behaviour::Succeed => end.sender.send(&FromAgent::Succeeded(0)),
            Behaviour::Fail(code) => end.sender.send(&FromAgent::Exited(Box::new(ProcessExit {
                exit: Exit { rank: work.plan.processes[0].rank, code, ..Exit::default() },
                is_failure: true,
                was_stopped: false,
                is_helper: false,
                traceback_age: None,
            }))),
            Behaviour::FallSilent => std::future::pending().await,
            Behaviour::SendGarbage => end.sender.send(&u32::MAX),
        }
        attempts += 1;
    }
}

struct TestJob {
    inbox: Inbox,
    config: JobConfig,
}

impl TestJob {
    /// A job with two ranks on each of `hosts` hosts.
    fn new(hosts: usize, settings: Supervision) -> Self {
        let job = Job::new("train", (0..hosts).map(|host| Host::new(format!("n{host}"), 2)));
        let config = JobConfig {
            runner: Arc::new(Local),
            planner: Arc::new(DefaultPlanner(job.clone())),
            job,
            id: "0000000a".into(),
            settings,
            agent_program: None,
            exit_code_file: None,
            allocation: None,
            log_folder: None,
            is_survey: false,
            acquisition: None,
        };
        Self { inbox: Inbox::new(), config }
    }

    async fn run(
        mut self,
        behaviour: fn(usize, u32) -> Behaviour,
        subscribers: Vec<Subscriber>,
        observer: impl FnMut(Event) + Send + 'static,
    ) -> Report {
        let (config, control) = (Arc::new(self.config), self.inbox.control());
        let subscribers = Subscribers::start(subscribers, &control);
        let console = Console::start(None, true, Box::new(observer), control);
        let mut machine = config.machine(config.pool());
        let transport = Box::new(Memory::new(move |end| agent(end, behaviour)));
        let mut agents = LaunchedAgents::new(config, machine.pool(), transport, console.clone());
        let report = run(&mut machine, &mut agents, &mut self.inbox).await;
        subscribers.finish(&report).await;
        report
    }
}

fn outcomes(report: &Report) -> Vec<Outcome> {
    report.attempts.iter().map(|attempt| attempt.outcome).collect()
}

#[tokio::test(start_paused = true)]
async fn a_thousand_hosts_restart_after_one_rank_fails() {
    let job = TestJob::new(1000, Supervision::default().max_restarts(1));
    let control = job.inbox.control();
    let behaviour = |host, attempt| match (host, attempt) {
        (700, 0) => Behaviour::Fail(7),
        (_, 0) => Behaviour::KeepRunning,
        _ => Behaviour::Succeed,
    };
    let report = job.run(behaviour, Vec::new(), drop).await;
    assert_eq!(outcomes(&report), [Outcome::Failed, Outcome::Succeeded]);
    assert_eq!(report.attempts[0].headline(), "rank 1400 on n700 exited with code 7");
    let snapshot = control.snapshot();
    assert_eq!((snapshot.hosts.as_str(), snapshot.ranks), ("n[0-999]", 2000));
    assert_eq!(snapshot.attempts, report.attempts);
}

#[tokio::test(start_paused = true)]
async fn a_spare_replaces_a_host_that_falls_silent() {
    let job = TestJob::new(3, Supervision::default().nodes(2..=2).max_restarts(1));
    let behaviour = |host, attempt| match (host, attempt) {
        (0, _) => Behaviour::FallSilent,
        (1, 0) => Behaviour::KeepRunning,
        _ => Behaviour::Succeed,
    };
    let report = job.run(behaviour, Vec::new(), drop).await;
    assert_eq!(report.attempts[0].headline(), "n0: the host has not answered for 1m");
    assert_eq!(report.attempts[1].hosts, ["n2", "n1"]);
    assert_eq!(report.exit_code, 0);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_cannot_be_decoded_is_reported_as_such() {
    let job = TestJob::new(1, Supervision::default());
    let report = job.run(|_, _| Behaviour::SendGarbage, Vec::new(), drop).await;
    assert!(report.message().starts_with("n0: cannot read the agent's messages"), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_waits_neither_for_the_observer_nor_for_another_subscriber() {
    let job = TestJob::new(2, Supervision::default());
    let control = job.inbox.control();
    let (release_observer, observer_released) = mpsc::channel::<()>();
    let (release_other, other_released) = mpsc::channel::<()>();
    let mut release_other = Some(release_other);
    let seen_by_other = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen_by_other);
    let blocked = move |event| {
        other_released.recv().unwrap_err();
        log.lock().unwrap().push(event);
    };
    let quick = move |event| match event {
        Event::Started { .. } => control.signal(Signal::Terminate),
        Event::Ended { .. } => drop(release_other.take()),
        _ => {}
    };
    let observer = move |_| observer_released.recv().unwrap_or(());
    let subscribers: Vec<Subscriber> = vec![Box::new(blocked), Box::new(quick)];
    let report = job.run(|_, _| Behaviour::KeepRunning, subscribers, observer).await;
    drop(release_observer);
    assert_eq!(outcomes(&report), [Outcome::Cancelled]);
    let seen = seen_by_other.lock().unwrap();
    assert!(matches!(seen[..], [Event::Started { .. }, .., Event::Ended { .. }]), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_panics_ends_the_job() {
    let job = TestJob::new(2, Supervision::default());
    let subscriber: Subscriber = Box::new(|_| panic!("as the test wants"));
    let report = job.run(|_, _| Behaviour::KeepRunning, vec![subscriber], drop).await;
    assert!(report.message().contains("has panicked"), "{report}");
}

#[tokio::test(start_paused = true)]
async fn the_status_of_4096_hosts_comes_although_one_is_silent_and_is_no_event() {
    let job = TestJob::new(4096, Supervision::default());
    let (control, (caller, answer)) = (job.inbox.control(), mpsc::channel());
    let behaviour =
        |host, _| if host == 9 { Behaviour::FallSilent } else { Behaviour::KeepRunning };
    let asking = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let events = control.subscribe();
        control.request(ControlRequest::Status(caller));
        tokio::time::sleep(Duration::from_millis(700)).await;
        assert_eq!(events.try_iter().collect::<Vec<_>>(), []);
        answer.try_recv().unwrap()
    };
    let status = tokio::select! {
        report = job.run(behaviour, Vec::new(), drop) => panic!("{report}"),
        status = asking => status,
    };
    let unknown = status.ranks.iter().filter(|it| it.step != Some(it.rank.into()));
    let unknown: Vec<_> = unknown.map(|it| (it.rank, it.host.as_str())).collect();
    assert_eq!((status.ranks.len(), unknown), (8192, vec![(18, "n9"), (19, "n9")]));
}
