//! Planning an attempt, and sharing each host's processes among its agents.

use std::sync::Arc;

use launch_runner_core::Error;
use launch_runner_core::process::{HostPlan, ProcessSpec};
use launch_runner_core::roster::Roster;
use launch_runner_core::supervision::Stdin;

use super::JobConfig;
use crate::machine::Pool;
use crate::model::{AgentId, HostId};
use crate::os;
use crate::output::OutputSource;
use crate::protocol::{DeviceCheck, StdinMode, StdinPlan, ToAgent, Work, codec};

#[derive(Default)]
pub struct PlannedAttempt {
    pub shares: Vec<AgentShare>,
    pub endpoint: Option<String>,
    pub warnings: Vec<String>,
    pub notices: Vec<String>,
}

pub struct AgentShare {
    pub agent: AgentId,
    /// Its `Start` message. It is encoded at once, since a large job's plans take far more memory.
    pub frames: Vec<u8>,
    pub sources: Vec<Arc<OutputSource>>,
    pub reads_stdin: bool,
}

/// Plans `hosts`, each of which comes with its position in `roster`.
pub fn plan(
    config: &JobConfig,
    roster: &Roster,
    hosts: &[(usize, HostId)],
    pool: &Pool,
) -> Result<PlannedAttempt, Error> {
    let plans = config.planner.plan(roster)?;
    let ranks: u64 = roster.members.iter().map(|member| u64::from(member.slots)).sum();
    let first_agent = hosts.first().and_then(|&(_, host)| pool[host].agents.first().copied());
    let is_revision = !roster.replica_restarts.is_empty();
    let reads_stdin = |agent, process: &ProcessSpec| match config.settings.stdin {
        // The end of the input may have passed already, and a new reader would wait for it for ever.
        _ if is_revision => false,
        Stdin::Auto => ranks == 1 && process.rank == Some(0),
        Stdin::Rank(rank) => process.rank == Some(rank),
        Stdin::All => process.rank.is_some(),
        Stdin::Shared => process.rank.is_some() && Some(agent) == first_agent,
        _ => false,
    };
    let mode = match config.settings.stdin {
        Stdin::All if ranks > 1 => StdinMode::Copied,
        // A rank is outside the terminal's session, so it would take what is typed to the shell.
        _ if os::stdin::is_in_background() => StdinMode::Counted,
        _ => StdinMode::Inherited,
    };
    let devices = match (roster.attempt, config.settings.max_restarts) {
        // The other replicas still hold their devices.
        _ if is_revision => DeviceCheck::None,
        (0, 0) => DeviceCheck::None,
        (0, _) => DeviceCheck::RecordBaseline,
        _ => DeviceCheck::AwaitRelease,
    };
    let mut planned = PlannedAttempt::default();
    for &(position, host) in hosts {
        let mut plan = plans(position)?;
        planned.endpoint = planned.endpoint.or(plan.endpoint.take());
        planned.warnings.append(&mut plan.warnings);
        planned.notices.append(&mut plan.notices);
        let name = &roster.members[position].name;
        // A helper that shows no output, such as the store, is no reason to label a lone rank's.
        let counts = |process: &&ProcessSpec| process.rank.is_some() || !process.stdout.hidden;
        let is_alone = ranks == 1
            && plan.processes.iter().filter(counts).count() == 1
            && plan.processes.iter().all(|process| process.replica.is_none());
        let source = |process: &mut ProcessSpec| {
            Arc::new(OutputSource::of(process, name, roster.attempt, is_alone, &config.settings))
        };
        for (&agent, mut work) in pool[host].agents.iter().zip(share(config, host, pool, plan)) {
            let sources = work.plan.processes.iter_mut().map(source).collect();
            let readers =
                (0..).zip(&work.plan.processes).filter(|(_, process)| reads_stdin(agent, process));
            work.stdin = StdinPlan { readers: readers.map(|(index, _)| index).collect(), mode };
            work.devices = devices;
            work.is_revision = is_revision;
            let reads_stdin = !work.stdin.readers.is_empty();
            let mut frames = Vec::new();
            codec::frame(&ToAgent::Start(Box::new(work)), &mut frames);
            planned.shares.push(AgentShare { agent, frames, sources, reads_stdin });
        }
    }
    Ok(planned)
}

/// The work of each of a host's agents. A process that is not a rank goes to the first.
fn share(config: &JobConfig, host: HostId, pool: &Pool, mut plan: HostPlan) -> Vec<Work> {
    let processes = std::mem::take(&mut plan.processes);
    let mut shares = vec![Work { plan, ..Work::default() }];
    if pool[host].agents.len() > 1 {
        let preparation = config.planner.prepare(host.0);
        let mut env = preparation.forwarded;
        env.extend(&pool[host].prepared.setup);
        env.extend(&preparation.env);
        env.extend(&pool[host].prepared.call);
        let inherit = Some((pool[host].prepared.cwd.clone(), env));
        // Every agent writes the plan's files, since any may start first. They are written
        // atomically, so that does no harm.
        shares.resize(pool[host].agents.len(), Work { inherit, ..shares[0].clone() });
    }
    for process in processes {
        let agent = process.rank.map_or(0, |_| process.local_rank as usize % shares.len());
        shares[agent].plan.processes.push(process);
    }
    shares
}
