//! The machine against simulated agents, in virtual time.

mod cases;
mod fencing;
mod leavers;
mod logins;
mod member;
mod progress;
mod properties;
mod queue;
mod recovery;
mod restart;
mod scheduler;
mod simulation;
