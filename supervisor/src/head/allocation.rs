//! Carrying out what the machine wants from the scheduler whose job the head runs in.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::submit::JobState;
use tokio::sync::mpsc;

use super::AgentSet;
use crate::machine::{Command, Handover, Machine, MachineInput, Pool, SchedulerCommand, Warning};
use crate::model::{Attempt, Report};
use crate::os::OrLog;
use crate::os::blocking::BlockingThread;
use crate::protocol::link::Sender;

/// How often the scheduler is asked why it has signalled the job, before the head gives up.
const LAST_QUESTIONS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The scheduler's job, and the place where the handover is kept. Every method may block.
pub trait Scheduler: Send + Sync {
    fn state(&self) -> Result<JobState, Error>;
    fn requeue(&self, is_ending: bool) -> Result<(), Error>;
    fn store(&self, handover: &Handover);
}

/// A head's allocation. One thread does its work, so a handover is stored before what follows it.
pub struct Allocation {
    pub scheduler: Arc<dyn Scheduler>,
    pub may_requeue: bool,
    warning: Option<Warning>,
    unreported: Option<Attempt>,
    handover: Mutex<Handover>,
    thread: BlockingThread,
}

impl Allocation {
    pub fn new(
        scheduler: Arc<dyn Scheduler>,
        handover: Handover,
        warning: Option<Warning>,
        unreported: Option<Attempt>,
    ) -> Self {
        let may_requeue = handover.max_requeues > 0;
        let (handover, thread) = (handover.into(), BlockingThread::default());
        Self { scheduler, may_requeue, warning, unreported, handover, thread }
    }

    pub fn handover(&self) -> MutexGuard<'_, Handover> {
        self.handover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn attach(&self, machine: Machine) -> Machine {
        machine.in_allocation(self.handover().clone(), self.warning, self.unreported.clone())
    }

    /// Decides whether the job goes on, and gives the report of all its allocations.
    pub async fn settle(self: &Arc<Self>, report: Report) -> Report {
        let (this, own) = (Arc::clone(self), report.clone());
        let settled = self.thread.call(move || Ok(this.ask_and_settle(own))).await;
        settled.unwrap_or_else(|_| self.ask_and_settle(report))
    }

    fn ask_and_settle(&self, report: Report) -> Report {
        let ask = |tries: usize| {
            std::thread::sleep(if tries > 0 { RETRY_DELAY } else { Duration::ZERO });
            self.scheduler.state().or_log("ask the scheduler")
        };
        let state = (0..LAST_QUESTIONS).find_map(ask);
        let mut handover = self.handover();
        if let Some(state) = state {
            handover.current.observe(state);
        }
        let report = handover.settle(report);
        self.scheduler.store(&handover);
        report
    }
}

/// The agents of a job, and its scheduler beside them.
pub struct WithScheduler<'a, A> {
    agents: &'a mut A,
    allocation: Option<Arc<Allocation>>,
    answer: mpsc::UnboundedSender<Option<JobState>>,
    answers: mpsc::UnboundedReceiver<Option<JobState>>,
}

impl<'a, A> WithScheduler<'a, A> {
    pub fn new(agents: &'a mut A, allocation: Option<Arc<Allocation>>) -> Self {
        let (answer, answers) = mpsc::unbounded_channel();
        Self { agents, allocation, answer, answers }
    }

    fn start(&self, command: SchedulerCommand) -> Result<(), Error> {
        let Some(allocation) = &self.allocation else { return Ok(()) };
        if let SchedulerCommand::Store(handover) = &command {
            allocation.handover().clone_from(handover);
        }
        let (scheduler, answer) = (Arc::clone(&allocation.scheduler), self.answer.clone());
        allocation.thread.start(move || match command {
            SchedulerCommand::Ask => {
                let state = scheduler.state().or_log("ask the scheduler");
                answer.send(state).or_log("answer a head that has ended");
            }
            SchedulerCommand::Store(handover) => scheduler.store(&handover),
            SchedulerCommand::Requeue => drop(scheduler.requeue(true).or_log("requeue the job")),
        })
    }
}

impl<A: AgentSet> AgentSet for WithScheduler<'_, A> {
    async fn next_input(&mut self) -> MachineInput {
        tokio::select! {
            biased;
            Some(state) = self.answers.recv() => MachineInput::Scheduler(state),
            input = self.agents.next_input() => input,
        }
    }

    async fn execute(&mut self, command: Command, pool: &Pool) -> Result<(), Error> {
        match command {
            Command::Scheduler(command) => self.start(command),
            command => self.agents.execute(command, pool).await,
        }
    }

    fn links(&self) -> Vec<Sender> {
        self.agents.links()
    }
}
