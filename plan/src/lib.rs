//! Decides what a `launch` job runs on each host: its ranks, and their arguments, variables and
//! devices.
//!
//! Describe the job in a [`Request`], and pass it to [`resolve()`]. That finds the hosts, chooses the
//! backend and returns a planner. The planner is made of pure functions from what the hosts report
//! to their processes. This crate starts no rank: give the planner to `launch-supervisor` to run
//! the job as `launch` would, or print the plan with [`DryRun`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use launch_plan::{Caller, DryRun, Program, Request, Slots, resolve};
//! use launch_runner_core::{Invocation, Local};
//!
//! let mut request = Request::default();
//! request.program = Program::classify("train.py");
//! request.slots = Some(Slots::Exactly(2));
//! request.json = true;
//!
//! // `Caller::current()` describes this process instead.
//! let caller = Caller::new("login", "/data");
//! // The last argument looks up a backend by its name.
//! let resolved = resolve(request, &caller, |_name| Ok(Arc::new(Local)))?;
//!
//! let mut json = Vec::new();
//! DryRun::new(&resolved, &Invocation::default()).write(&mut json)?;
//! let plan: serde_json::Value = serde_json::from_slice(&json)?;
//! assert_eq!(plan["ranks"][1]["argv"], serde_json::json!(["python", "-u", "train.py"]));
//! assert_eq!(plan["ranks"][1]["env"]["RANK"], "1");
//! assert_eq!(plan["ranks"][1]["env"]["OMP_NUM_THREADS"], "<localhost:threads>");
//! assert_eq!(plan["ranks"][1]["env"]["TORCHELASTIC_USE_AGENT_STORE"], "False");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Features
//!
//! Each feature adds a way to build a [`Request`]. All are on by default, and planning needs none.
//!
//! | Feature | Modules | Reads |
//! |-|-|-|
//! | `options` | `options`, `settings` | The flags of `launch`, `launch.toml` and `LAUNCH_*` variables |
//! | `dialects` | `dialect` | The command lines of `deepspeed`, `torchrun`, `accelerate`, `msrun` and `mlx.launch` |
//! | `deploy` | `deploy` | The multi-node YAML files of vllm-ascend |

// The planner's core. It imports nothing from the modules below it.
mod backends;
mod caller;
mod direct;
mod dry_run;
mod flag_values;
mod forward;
mod join;
mod masks;
mod nested;
mod peers;
mod placement;
mod planner;
mod program;
mod request;
mod resolve;
mod role_specs;
// Each front end uses only some kinds of placeholder.
#[cfg_attr(not(all(feature = "options", feature = "deploy")), allow(dead_code, unused_imports))]
mod roles;
mod scheduler;
mod setting_names;
mod site;
mod slots;
mod spec;
mod submission;
#[cfg(test)]
mod testing;
mod torchelastic;
mod values;
mod warm;

// Helpers that the front ends share.
#[cfg(any(feature = "options", feature = "dialects"))]
mod env_file;
#[cfg(any(feature = "options", feature = "dialects"))]
mod mlx;
#[cfg(any(feature = "options", feature = "dialects", feature = "deploy"))]
mod suggest;
#[cfg(any(feature = "options", feature = "dialects"))]
mod watching;

// The front ends, each of which fills in a `Request`.
#[cfg(feature = "deploy")]
pub mod deploy;
#[cfg(feature = "dialects")]
pub mod dialect;
#[cfg(feature = "options")]
pub mod options;
#[cfg(feature = "options")]
pub mod settings;

pub use caller::Caller;
pub use dry_run::DryRun;
pub use peers::reason_to_skip;
pub use request::{
    Bind, CheckpointSignal, Diagnosis, Program, Request, Slots, Translation, WhenReady,
};
pub use resolve::{Resolved, resolve, resolve_among};
