//! What a job tells its caller: events, the report and their text. Also the ids that the layers
//! above share.

mod account;
mod event;
mod ids;
pub mod replicas;
mod report;
mod snapshot;
pub mod stacks;
mod status;
pub mod text;
pub mod traceback;
pub mod units;

pub use self::account::TimeAccount;
pub use self::event::{Event, Stream};
pub use self::ids::{AgentId, HostId, ProcessName};
pub use self::replicas::{ReplicaFailure, ReplicaRanks};
pub use self::report::{Attempt, Exit, Outcome, Reason, Report};
pub use self::snapshot::{Phase, Snapshot};
pub use self::stacks::StackGroup;
pub use self::status::{LiveStatus, RankStatus};
pub use crate::os::signal::Signal;
