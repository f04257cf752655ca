//! A head's side of a job that outlasts its allocations: taking the record over, and leaving it.
//!
//! Each head makes a mark with the number of its allocation. That fails for a second head in one
//! allocation, and tells a head on a node that the scheduler has given up that it must write no more.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::submit::{CurrentJob, JobState};
use launch_runner_core::{Error, Runner};

use super::marks::{self, Marks};
use super::scheduled::{self, ANSWER, HANDOVER, SCHEDULER, Scheduled, read_json};
use super::{Entry, Record, Store, attempts, mailbox, socket};
use crate::head::{Allocation, Control, Scheduler};
use crate::machine::{self, Handover, Parting};
use crate::model::Signal;
use crate::os::{self, OrLog};
use crate::output::logs::{self, write_json};

/// How often a request to requeue is made before the head gives up, and the pause after a failure.
const REQUEUE_TRIES: usize = 6;
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The scheduler's job that a head runs in, and what the user has asked of it.
#[derive(Clone)]
pub struct Terms {
    /// The backend that reaches the scheduler. It need not be the one that starts the ranks.
    pub runner: Arc<dyn Runner>,
    /// The scheduler's job.
    pub current: CurrentJob,
    /// How often the job may go on in a new allocation.
    pub max_requeues: u32,
    /// The signal for the ranks, and how long before the time limit they get it.
    pub warning: Option<(Signal, Duration)>,
    /// The scheduler signals this very process before it ends the allocation.
    pub hears_scheduler: bool,
}

/// The scheduler and the job's folder, as the head's loop uses them.
struct Link {
    terms: Terms,
    folder: PathBuf,
}

impl Scheduler for Link {
    fn state(&self) -> Result<JobState, Error> {
        let states = self.terms.runner.job_states(std::slice::from_ref(&self.terms.current.job))?;
        states.into_iter().next().ok_or_else(|| Error::cluster("the backend has given no state"))
    }

    fn requeue(&self, is_ending: bool) -> Result<(), Error> {
        self.terms.runner.requeue(&self.terms.current.job, is_ending)
    }

    fn store(&self, handover: &Handover) {
        if Marks::read(&self.folder).allocation <= Some(self.terms.current.requeues) {
            write_json(&self.folder.join(HANDOVER), handover).or_log("store the handover");
        }
    }
}

/// What an [`Entry`] holds of its allocation.
#[derive(Clone)]
pub(super) struct Tenancy {
    pub allocation: Arc<Allocation>,
    terms: Terms,
}

impl std::fmt::Debug for Tenancy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.terms.current.fmt(f)
    }
}

impl Tenancy {
    /// Whether a head in a later allocation has taken the job over.
    pub fn is_replaced(&self, marks: &Marks) -> bool {
        marks.allocation > Some(self.terms.current.requeues)
    }
}

impl Store {
    /// The id that a job of a batch script has had in an earlier allocation. A script may run
    /// several jobs, so the name and the program must be the same too.
    pub fn earlier_id(&self, terms: &Terms, name: Option<&str>, program: &str) -> Option<String> {
        let CurrentJob { job, requeues, .. } = &terms.current;
        let is_same = |record: &Record| {
            record.exit_code.is_none()
                && record.scheduled.as_ref().is_some_and(|scheduled| scheduled.job == *job)
                && (record.name.as_deref(), record.program.as_str()) == (name, program)
                && Marks::read(&record.folder).allocation < Some(*requeues)
        };
        let records = if *requeues > 0 { self.read_all() } else { Vec::new() };
        records.into_iter().find(is_same).map(|record| record.id)
    }

    /// The record of the job with exactly this id. It asks no scheduler.
    pub fn get(&self, id: &str) -> Option<Record> {
        Record::read(self.folder.join(id)).map(|it| Record { backends: self.backends, ..it })
    }

    /// As [`enter`](Self::enter), for a head in an allocation. If the job has a record, it goes on
    /// with that.
    pub fn enter_allocation(
        &self,
        id: &str,
        control: Control,
        name: Option<&str>,
        program: &str,
        terms: Terms,
    ) -> Result<Entry, Error> {
        let (folder, earlier) = (self.folder.join(id), self.get(id));
        let number = terms.current.requeues;
        let is_free = earlier.as_ref().is_none_or(|record| record.exit_code.is_none())
            && Marks::read(&folder).allocation < Some(number);
        let has_claimed = is_free
            && marks::claim_allocation(&folder, number)
                .map_err(|error| self.cannot_keep_a_record(&error))?;
        if !has_claimed {
            return Err(Error::usage(format!("job {id} has ended, or has another head"))
                .hint(format!("`launch status {id}` shows which")));
        }

        let mut handover: Handover = read_json(&folder, HANDOVER).unwrap_or_default();
        let unreported = earlier.as_ref().and_then(|it| handover.recover(it.last_heartbeat_ms()));
        handover.max_requeues = terms.max_requeues;
        let handover = handover.next(machine::Allocation {
            number,
            scheduler_job: Some(terms.current.job.id.clone()),
            head: os::hostname(),
            hears_scheduler: terms.hears_scheduler,
            ..machine::Allocation::default()
        });
        let link = Link { terms: terms.clone(), folder: folder.clone() };
        link.store(&handover);
        attempts::Writer::new(&folder).end_all(&handover.attempts());
        control.resume_from(handover.attempts());
        if earlier.as_ref().is_none_or(|record| record.scheduled.is_none()) {
            let (launcher, job) = (terms.runner.name().to_owned(), terms.current.job.clone());
            // A submitter that is slow may be writing the same file.
            write_json(&folder.join(SCHEDULER), &Scheduled { launcher, job, is_remote: false })
                .or_log("name the job");
        }
        socket::remove(&folder);
        mailbox::clear(&folder);

        let mut record = Record::new(id, name, program);
        if let Some(earlier) = earlier {
            (record.started_ms, record.logs) = (earlier.started_ms, earlier.logs);
        }
        let allocation = Allocation::new(Arc::new(link), handover, terms.warning, unreported);
        let tenancy = Tenancy { allocation: Arc::new(allocation), terms };
        let entry = self.open(record, control.clone(), Some(tenancy))?;
        if Marks::read(&folder).is_stop_requested {
            control.stop(Signal::Terminate);
        }
        let served = entry.clone();
        let serve = move || mailbox::serve(&folder, &control, || served.is_current());
        std::thread::Builder::new().spawn(serve).or_log("serve requests from other hosts");
        Ok(entry)
    }
}

impl Entry {
    /// Has the job requeued if it is to go on, and otherwise records its end. The scheduler may kill
    /// this process from then on, so call it last. Says whether the job has gone to the scheduler.
    ///
    /// After an error the record stays open, and the next command asks the scheduler.
    pub fn leave_allocation(&self) -> Result<bool, Error> {
        let Some(tenancy) = self.tenancy.as_ref().filter(|_| self.is_current()) else {
            return Ok(false);
        };
        let Tenancy { allocation, terms } = tenancy;
        let (mut handover, mut error) = (allocation.handover(), None);
        let was_to_go_on = !handover.is_over();
        for _ in 0..REQUEUE_TRIES {
            if Marks::read(self.folder()).is_stop_requested {
                handover.current.stopped_by = Some(crate::model::Reason::Stop);
            }
            let Parting::Requeue { is_ending } = handover.parting() else { break };
            if error.is_some() {
                std::thread::sleep(RETRY_DELAY);
            }
            // A request has no effect if the job is cancelled or runs out of time just before it.
            error = allocation.scheduler.requeue(is_ending).err();
            match allocation.scheduler.state() {
                Ok(state) => handover.current.observe(state),
                Err(_) if error.is_none() => return Ok(self.hand_over()),
                Err(_) => {}
            }
        }
        let cancelled = match handover.parting() {
            Parting::Leave => return Ok(self.hand_over()),
            Parting::Requeue { .. } => {
                self.hand_over();
                let refused = || Error::cluster("the scheduler has ignored the request");
                return Err(error.unwrap_or_else(refused).at("cannot requeue the job"));
            }
            Parting::Cancel => Some(&terms.current.job),
            Parting::End => None,
        };
        if was_to_go_on {
            let reason = handover.current.stopped_by.unwrap_or(crate::model::Reason::Scheduler);
            handover.end_with(machine::cancelled(reason, false), os::wall_clock_ms());
        }
        let report = handover.report(&self.id);
        if was_to_go_on {
            attempts::Writer::new(self.folder()).end_all(&report.attempts);
            let written = self.logs().map(|folder| logs::write_report(&folder, &report));
            written.transpose().or_log("write the report");
        }
        // The job is cancelled first, so that it is not in the queue once its record says that it
        // has ended. If that fails, the handover makes the next head end at once.
        if let Some(job) = cancelled {
            terms.runner.cancel(job).inspect_err(|_| _ = self.hand_over())?;
        }
        self.record_the_end(report.exit_code);
        scheduled::remove_private_files(self.folder());
        Ok(false)
    }

    /// Leaves the record as that of a job with no head.
    fn hand_over(&self) -> bool {
        self.stop_the_heartbeat();
        fs::remove_file(self.folder().join(ANSWER)).or_log("remove an old answer");
        socket::remove(self.folder());
        marks::clear_alive(self.folder());
        true
    }
}
