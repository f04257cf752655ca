//! Giving a job's events to its subscribers.
//!
//! Each subscriber has a queue and a thread of its own. So none waits for another, none waits for
//! stdout, and the head waits for none of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use launch_runner_core::Error;

use super::Control;
use crate::machine::MachineInput;
use crate::model::{Attempt, Event, Report, Snapshot};
pub use crate::os::limits::cannot_start_thread;

pub type Subscriber = Box<dyn FnMut(Event) + Send>;

/// The snapshot of a job, and the queues of its subscribers.
#[derive(Clone, Debug, Default)]
pub struct EventBus(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    snapshot: Snapshot,
    queues: Vec<mpsc::Sender<Event>>,
    is_closed: bool,
}

impl EventBus {
    pub fn publish(&self, event: &Event) {
        let mut state = self.lock();
        state.snapshot.apply(event);
        state.queues.retain(|queue| queue.send(event.clone()).is_ok());
    }

    pub fn resume_from(&self, attempts: Vec<Attempt>) {
        self.lock().snapshot.attempts = attempts;
    }

    pub fn snapshot(&self) -> Snapshot {
        self.lock().snapshot.clone()
    }

    pub fn subscribe(&self) -> mpsc::Receiver<Event> {
        let (queue, events) = mpsc::channel();
        let mut state = self.lock();
        if !state.is_closed {
            state.queues.push(queue);
        }
        events
    }

    fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        state.queues.clear();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The threads of a job's subscribers. Dropping this closes their queues.
pub struct Subscribers {
    events: EventBus,
    /// Nothing is sent on it. It closes when the last thread has ended.
    running: tokio::sync::mpsc::Receiver<()>,
}

impl Subscribers {
    pub fn start(subscribers: Vec<Subscriber>, control: &Control) -> Self {
        let (alive, running) = tokio::sync::mpsc::channel(1);
        for subscriber in subscribers {
            let (events, alive) = (control.subscribe(), alive.clone());
            let subscriber = Guarded::new(subscriber, control.clone());
            let thread = std::thread::Builder::new().spawn(move || {
                subscriber.consume(events);
                drop(alive);
            });
            if let Err(error) = thread {
                control.send(MachineInput::Fatal(cannot_start_thread(&error)));
            }
        }
        Self { events: control.events.clone(), running }
    }

    /// Publishes the end of the job, and waits until each subscriber has handled it.
    pub async fn finish(mut self, report: &Report) {
        self.events.publish(&Event::Ended { report: Box::new(report.clone()), mid_line: false });
        self.events.close();
        self.running.recv().await;
    }
}

impl Drop for Subscribers {
    fn drop(&mut self) {
        self.events.close();
    }
}

/// A caller's function that takes events. If it panics, the job ends and it is not called again.
pub struct Guarded {
    function: Option<Subscriber>,
    control: Control,
}

impl Guarded {
    pub fn new(function: Subscriber, control: Control) -> Self {
        Self { function: Some(function), control }
    }

    pub fn call(&mut self, event: Event) {
        let Some(function) = &mut self.function else { return };
        // The function is dropped after a panic, so nothing can see the state that it was left in.
        if catch_unwind(AssertUnwindSafe(|| function(event))).is_err() {
            self.function = None;
            let error = Error::cluster("a function that observes the job's events has panicked")
                .hint("its own message is on stderr");
            self.control.send(MachineInput::Fatal(error));
        }
    }

    fn consume(mut self, events: mpsc::Receiver<Event>) {
        for event in events {
            self.call(event);
        }
    }
}
