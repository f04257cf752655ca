//! The pods of a Kubeflow PyTorchJob.
//!
//! Every version of the operator sets `MASTER_ADDR`, `MASTER_PORT`, `RANK` (the pod's index) and
//! `WORLD_SIZE`. Newer ones add torchrun's `PET_*` variables, and their `WORLD_SIZE` counts
//! processes. An elastic job has only `PET_*`.

use std::ops::RangeInclusive;

use launch_runner_core::Error;

use super::common::{job_size, number};
use crate::torchelastic::variables::PetVariables;
use crate::torchelastic::{flags, rendezvous};
use crate::{Caller, Request, Slots, values};

const DESCRIPTION: &str = "this PyTorchJob";
const KUBERNETES_MARKER: &str = "KUBERNETES_SERVICE_HOST";

pub(super) fn join(request: &mut Request, caller: &Caller) -> Result<(), Error> {
    // A torchrun worker inherits its pod's variables. Only the worker has LOCAL_RANK.
    if caller.var_os("LOCAL_RANK").is_some() {
        return Ok(());
    }
    // A pod that names hosts or a backend starts the other hosts itself, so it joins nothing.
    let is_placed = request.launcher.is_some() || !request.hosts.is_empty();
    if is_placed && request.supervision.join.is_none() {
        return Ok(());
    }
    let pod = Pod::of(caller)?;
    if let Some(join) = &mut request.supervision.join {
        if let Some(pod) = pod.filter(|pod| pod.master == join.host) {
            join.lead.get_or_insert(join.node_rank.unwrap_or(pod.node_rank) == 0);
            request.supervision.nodes.get_or_insert(pod.count..=pod.count);
        }
        return Ok(());
    }

    let variables = PetVariables(caller);
    if caller.var_os("PET_RDZV_ENDPOINT").is_some() && caller.var_os("PET_NNODES").is_some() {
        rendezvous::apply(&variables, caller, request)?;
        if request.supervision.max_restarts == 0 {
            request.supervision.max_restarts = flags::max_restarts(&variables)?;
        }
    } else if let Some(pod) = pod {
        pod.join(request, caller)?;
    } else {
        return refuse_to_run_alone(caller);
    }
    if request.slots.is_none() {
        // The operator sets `auto` by default. On a node without accelerators that would start one
        // rank for each CPU, so it is ignored.
        let asked = flags::slots(&variables)?;
        request.slots = asked.filter(|slots| *slots != Slots::AcceleratorsElseCpus);
    }
    Ok(())
}

/// Whether the caller has the variables of a PyTorchJob's pod, even if it is the only one.
pub(super) fn is_pod(caller: &Caller) -> Result<bool, Error> {
    Ok(Pod::of(caller)?.is_some() || node_count(caller) == Some(1..=1))
}

fn node_count(caller: &Caller) -> Option<RangeInclusive<u32>> {
    values::node_count(caller.var("PET_NNODES")?).ok()
}

/// Refuses a job that has only Worker replicas and no elastic policy. The operator gives its pods
/// the job's size, but no master address.
fn refuse_to_run_alone(caller: &Caller) -> Result<(), Error> {
    let nodes = node_count(caller);
    if nodes.is_some_and(|nodes| *nodes.start() > 1) && caller.var_os(KUBERNETES_MARKER).is_some() {
        return Err(Error::usage("PET_NNODES is above 1, but no master address is set")
            .hint("give the job a Master replica, or add --join HOST:PORT and --num-nodes"));
    }
    Ok(())
}

/// One pod of a job whose size is fixed.
struct Pod {
    master: String,
    port: u16,
    node_rank: u32,
    count: u32,
}

impl Pod {
    fn of(caller: &Caller) -> Result<Option<Self>, Error> {
        let first_set =
            |names: [&'static str; 2]| names.into_iter().find(|name| caller.var_os(name).is_some());
        let (Some(master), Some(rank), Some(count)) = (
            first_set(["PET_MASTER_ADDR", "MASTER_ADDR"]),
            first_set(["PET_NODE_RANK", "RANK"]),
            first_set(["PET_NNODES", "WORLD_SIZE"]),
        ) else {
            return Ok(None);
        };
        let address = caller.var(master).unwrap_or_default();
        // RANK and WORLD_SIZE alone prove nothing, because they may be left over in a user's shell.
        let is_pod = rank == "PET_NODE_RANK"
            || caller.var_os(KUBERNETES_MARKER).is_some()
            || address.split('.').next().is_some_and(|name| name.ends_with("-master-0"));
        if !is_pod {
            return Ok(None);
        }
        let invalid = |name: &str, problem: String| {
            Error::usage(format!("{name}: {problem}"))
                .hint("launch reads it to find the other pods; `--launcher local` runs alone")
        };
        let nodes = values::node_count(caller.var(count).unwrap_or_default());
        let pod = Self {
            master: values::address(address).map_err(|problem| invalid(master, problem))?,
            port: number(
                caller,
                first_set(["PET_MASTER_PORT", "MASTER_PORT"]).unwrap_or_default(),
            )?
            .unwrap_or(29500),
            node_rank: number(caller, rank)?.unwrap_or(0),
            count: *nodes.map_err(|problem| invalid(count, problem))?.end(),
        };
        if pod.node_rank >= pod.count {
            return Err(invalid(rank, format!("expected less than {count}, {}", pod.count)));
        }
        Ok(Some(pod))
    }

    fn join(self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        let size = job_size(request, self.count, DESCRIPTION)?;
        if self.count == 1 {
            return Ok(());
        }
        let mut join = crate::join::new(caller);
        // The master's name belongs to a Service, so the master pod cannot recognise itself by
        // address.
        join.lead = Some(self.node_rank == 0);
        join.node_rank = (*size.end() == self.count).then_some(self.node_rank);
        // The job's own port may be the only one that the service lets through.
        join.port = self.port;
        join.lend_port = *request.master_port.get_or_insert(self.port) == self.port;
        join.host = request.master_addr.get_or_insert(self.master).clone();
        request.supervision.join = Some(join);
        request.supervision.nodes = Some(size);
        Ok(())
    }
}
