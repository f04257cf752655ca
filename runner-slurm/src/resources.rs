//! The CPUs and GPUs that a job asks for.
//!
//! Users count them for each task, meaning each rank. Slurm would count them for each process that
//! it starts, and hide the rest of the node from it. So they are asked for by the node.

use launch_runner_core::options;
use launch_runner_core::prelude::*;

/// Whether `srun` will start a step, and not ask for an allocation.
pub(crate) fn in_allocation(job: &Job) -> bool {
    ["SLURM_JOB_ID", "SLURM_JOBID"].iter().any(|name| options::text(job, name).is_some())
        || options::given_gnu(job, &["--jobid"]).is_some()
}

/// What the user wants for each rank.
pub(crate) struct Resources {
    cpus: Option<u64>,
    gpus: Option<Gpus>,
}

/// `2`, or `a100:2`.
struct Gpus {
    /// The type with its colon, or nothing.
    kind: String,
    count: u64,
}

impl Gpus {
    fn parse(text: &str) -> Option<Self> {
        let (kind, count) = text.split_at(text.rfind(':').map_or(0, |colon| colon + 1));
        Some(Self { kind: kind.to_owned(), count: count.parse::<u32>().ok()?.into() })
    }

    fn option(&self, name: &str, ranks: u64) -> String {
        format!("{name}={}{}", self.kind, self.count.saturating_mul(ranks))
    }
}

impl Resources {
    /// Takes the options that count for each task out of `arguments`.
    pub fn take(job: &Job, arguments: &mut Vec<String>) -> Result<Self, Error> {
        if options::given_gnu(job, &["--tres-per-task"]).is_some() && job.start == Start::PerHost {
            return Err(Error::usage("--tres-per-task would count for each host, not each rank")
                .hint("use --cpus-per-task and --gpus-per-task"));
        }
        let bad = |name: &str, text: &str| {
            Error::usage(format!("the launcher argument {name} has {text:?} for a count"))
                .hint("give a whole number")
        };
        let cpus = options::take(arguments, &["--cpus-per-task", "-c"])
            .map(|text| text.parse::<u32>().map_err(|_| bad("--cpus-per-task", &text)));
        let gpus = options::take(arguments, &["--gpus-per-task"])
            .map(|text| Gpus::parse(&text).ok_or_else(|| bad("--gpus-per-task", &text)));
        let inherited = || number(job, "SRUN_CPUS_PER_TASK").or(number(job, "SLURM_CPUS_PER_TASK"));
        Ok(Self {
            cpus: cpus.transpose()?.map(u64::from).or_else(inherited),
            gpus: gpus.transpose()?,
        })
    }

    /// The options that ask for them.
    pub fn arguments(&self, job: &Job) -> Vec<String> {
        let ranks = Ranks::of(job);
        self.cpu_options(job, &ranks).into_iter().chain(self.gpu_option(job, &ranks)).collect()
    }

    /// Commands that give each task what `srun` sets only for the options that we left out.
    pub fn exports(&self, job: &Job) -> String {
        let ranks = Ranks::of(job);
        let tasks = Some(ranks.most).filter(|_| ranks.even && job.start == Start::PerSlot);
        let values = [("SLURM_CPUS_PER_TASK", self.cpus), ("SLURM_NTASKS_PER_NODE", tasks)];
        let exports = values.map(|(name, value)| Some(format!("export {name}={}", value?)));
        exports.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn cpu_options(&self, job: &Job, ranks: &Ranks) -> Vec<String> {
        let is_given = |names| options::given_gnu(job, names).is_some();
        let (per_rank, overcommits) = (self.cpus.unwrap_or(1), is_given(&["-O", "--overcommit"]));
        let per_node = per_rank * ranks.most;
        if !in_allocation(job) {
            let wanted = if overcommits { per_rank } else { per_node };
            let is_open = wanted > 1 && !is_given(&["--mincpus"]);
            return Vec::from_iter(is_open.then(|| format!("--mincpus={wanted}")));
        }
        if is_given(&["--exact", "--exclusive"]) {
            // The user shares the allocation out among steps.
            let per_process = if job.start == Start::PerHost { per_node } else { per_rank };
            return vec![format!("--cpus-per-task={per_process}")];
        }
        // A step that names no CPU count has all that its job has on each node. It must not wait
        // for the step of an interactive shell, nor be refused for having more ranks than CPUs.
        let overlap = (!is_given(&["--overlap"])).then_some("--overlap");
        let overcommit = (!overcommits && job.start == Start::PerSlot).then_some("--overcommit");
        overlap.into_iter().chain(overcommit).map(str::to_owned).collect()
    }

    fn gpu_option(&self, job: &Job, ranks: &Ranks) -> Option<String> {
        if options::given_gnu(job, &["--gpus-per-node", "--gpus", "-G"]).is_some() {
            return None;
        }
        let inherited = || Gpus::parse(&options::text(job, "SLURM_GPUS_PER_TASK")?);
        match &self.gpus {
            Some(gpus) if in_allocation(job) && !ranks.even => {
                Some(gpus.option("--gpus", ranks.all))
            }
            Some(gpus) => Some(gpus.option("--gpus-per-node", ranks.most)),
            None if !in_allocation(job) => Some(inherited()?.option("--gpus-per-node", ranks.most)),
            None => {
                // The allocation got these for its own tasks, however many ranks we start.
                let (gpus, nodes) = (inherited()?, number(job, "SLURM_JOB_NUM_NODES")?.max(1));
                let each = number(job, "SLURM_NTASKS_PER_NODE").unwrap_or(1);
                let tasks = number(job, "SLURM_NTASKS").unwrap_or(each * nodes);
                Some(match job.host_count() as u64 == nodes {
                    true => gpus.option("--gpus", tasks),
                    false => gpus.option("--gpus-per-node", (tasks / nodes).max(1)),
                })
            }
        }
    }
}

/// How many ranks the hosts will run.
struct Ranks {
    most: u64,
    all: u64,
    even: bool,
}

impl Ranks {
    fn of(job: &Job) -> Self {
        // A host whose slots are not known will get a rank for each GPU.
        let unknown =
            gpus_per_node(job).filter(|_| job.start == Start::PerHost).unwrap_or(1).max(1);
        let count = |slots: Option<u32>| slots.map_or(unknown, u64::from);
        let counts = match job.placement {
            Placement::Anywhere { nodes, slots } => vec![count(slots); nodes as usize],
            _ => job.hosts().iter().map(|host| count(host.slots)).collect(),
        };
        let most = counts.iter().copied().max().unwrap_or(1);
        Self { most, all: counts.iter().sum(), even: counts.iter().all(|&count| count == most) }
    }
}

/// The GPUs that the launcher arguments ask for on each node.
fn gpus_per_node(job: &Job) -> Option<u64> {
    let value = |names| options::take(&mut job.launcher_args.clone(), names);
    let count = |text: &str| Some(Gpus::parse(text)?.count);
    let generic =
        || value(&["--gres"])?.split(',').find(|it| it.starts_with("gpu:")).and_then(count);
    let shared = || Some(count(&value(&["--gpus", "-G"])?)? / job.host_count().max(1) as u64);
    value(&["--gpus-per-node"]).and_then(|text| count(&text)).or_else(generic).or_else(shared)
}

fn number(job: &Job, variable: &str) -> Option<u64> {
    options::text(job, variable)?.parse::<u32>().ok().map(u64::from)
}
