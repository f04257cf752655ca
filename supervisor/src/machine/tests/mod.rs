//! The machine against simulated agents, in virtual time.

mod allocation;
mod cases;
mod fencing;
mod handover;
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
