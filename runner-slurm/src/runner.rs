use std::path::Path;

use launch_runner_core::env::Environment;
use launch_runner_core::prelude::*;
use launch_runner_core::redundant::{
    self, Redundant, is_host_count, is_rank_count, is_ranks_per_host, round_robin_keeps_order,
};
use launch_runner_core::submit::{CurrentJob, JobState, SchedulerJob, Submission, SubmissionPlan};
use launch_runner_core::task::TaskVariable;
use launch_runner_core::{Script, async_trait, options, probe, shell};

use crate::resources::Resources;
use crate::{allocation, batch, container, input, messages, pmi, queue, tasks, variables};

const PLACEMENT_OPTIONS: &[&str] = &[
    "-n",
    "--ntasks",
    "-N",
    "--nodes",
    "--ntasks-per-node",
    "--tasks-per-node",
    "-m",
    "--distribution",
    "--multi-prog",
];

const REDUNDANT: &[Redundant] = &[
    Redundant::Value(&["-n", "--ntasks"], is_rank_count),
    Redundant::Value(&["-N", "--nodes"], is_host_count),
    Redundant::Value(&["--ntasks-per-node", "--tasks-per-node"], is_ranks_per_host),
    Redundant::Value(&["-m", "--distribution"], distribution_keeps_order),
];

/// `srun` reads these as options. An allocation, or the step that the caller is in, sets them for
/// tasks other than ours.
const INHERITED_OPTIONS: &[&str] = &[
    "SLURM_NNODES",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURMD_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
];

/// These label the tasks' output, or send it to a file.
const OUTPUT_OPTIONS: &[&str] = &["SLURM_LABELIO", "SLURM_STDOUTMODE", "SRUN_OUTPUT"];

/// Starts a job with one `srun` command.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slurm;

#[async_trait]
impl Runner for Slurm {
    fn name(&self) -> &str {
        "slurm"
    }

    async fn backend_exists(&self) -> Availability {
        version().await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        job.validate(self)?;
        options::refuse_colons(job, self.name())?;
        refuse_heterogeneous_job(job)?;
        let job = &redundant::removed(job, REDUNDANT);
        let second_list = options::given_gnu(job, &["-w", "--nodelist", "-F", "--nodefile"])
            .filter(|_| !job.hosts().is_empty());
        options::refuse_placement(job, options::given_gnu(job, PLACEMENT_OPTIONS).or(second_list))?;
        options::refuse_diversion(job, options::given_gnu(job, &["-o", "--output", "--pty"]))?;
        let mut arguments = job.launcher_args.clone();
        Resources::take(job, &mut arguments)?;
        container::add_mounts(job, &mut arguments)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        let job = &redundant::removed(job, REDUNDANT);
        let mut own = job.launcher_args.clone();
        let resources = Resources::take(job, &mut own)?;
        container::add_mounts(job, &mut own)?;

        let mut invocation = Invocation::default();
        let placed = tasks::place(job, &mut invocation)?;
        let script = Script::new(job).before(&resources.exports(job)).before(&placed.prelude);
        let mut command = Command::new("srun").on(job.hosts()).args(placed.options);
        if job.feed_stdin {
            options::take(&mut own, &["-i", "--input"]);
            own.push("--input=all".to_owned());
        }

        options::share_environment(
            &mut command,
            job,
            &["SLURM", "SRUN_", "_SLURM_SPANK_", "PYXIS_"],
            &options::LOGIN_VARIABLES,
        );
        command = resources.request(job, command).args(defaults(job, &own)?).args(own);
        let redirecting = OUTPUT_OPTIONS.iter().filter(|_| job.read_stdout);
        for &name in INHERITED_OPTIONS.iter().chain(redirecting) {
            input::unset(&mut command, job, name);
        }
        invocation.commands.push(command.args([shell::SH, "-c", &script.in_task("SLURM_PROCID")?]));
        Ok(invocation)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
            .chooses_hosts(true)
            .scheduler_steps(true)
            .input(Input::Broadcast)
            .mpi(Mpi::OnRequest)
            .submits(true)
            .requeues(true)
            .with_implied()
    }

    fn classify(&self, line: &str) -> Remark {
        messages::classify(line)
    }

    fn uses_image(&self, job: &Job) -> bool {
        container::uses_image(job)
    }

    fn shares_allocation(&self, job: &Job) -> bool {
        allocation::is_shared(job)
    }

    fn claims(&self, environment: &Environment) -> bool {
        variables::show_an_allocation(environment)
    }

    fn task_variables(&self) -> Vec<TaskVariable> {
        variables::of_task()
    }

    fn plan_submission(&self, submission: &Submission) -> Result<SubmissionPlan, Error> {
        batch::plan(&self.checked(submission)?)
    }

    fn submit(&self, submission: &Submission) -> Result<SchedulerJob, Error> {
        batch::submit(&self.checked(submission)?)
    }

    fn current_job(&self, environment: &Environment) -> Option<CurrentJob> {
        queue::current(environment)
    }

    fn job_states(&self, jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
        queue::states(jobs)
    }

    fn cancel(&self, job: &SchedulerJob) -> Result<(), Error> {
        queue::cancel(job)
    }

    fn requeue(&self, job: &SchedulerJob, is_ending: bool) -> Result<(), Error> {
        queue::requeue(job, is_ending)
    }
}

impl Slurm {
    /// `submission` without the launcher arguments that only repeat its placement.
    fn checked(&self, submission: &Submission) -> Result<Submission, Error> {
        self.validate_args(&submission.job)?;
        let mut checked = submission.clone();
        checked.job = redundant::removed(&submission.job, REDUNDANT);
        Ok(checked)
    }
}

/// What follows a colon chooses CPUs within a node, which matters only if Slurm binds the tasks.
fn distribution_keeps_order(job: &Job, distribution: &str) -> bool {
    let is_bound = input::is_given(job, &["--cpu-bind", "--cpu_bind", "--hint"]);
    let over_nodes = distribution.split(':').next().filter(|_| !is_bound).unwrap_or(distribution);
    match over_nodes {
        "block" | "*" => true,
        "cyclic" => round_robin_keeps_order(job),
        _ => false,
    }
}

async fn version() -> Result<String, Error> {
    let hint = "run on a login node of the cluster, or choose another --launcher";
    let path = probe::find("srun", hint)?;
    // srun would wait a minute for the file to appear.
    if let Some(file) = std::env::var_os("SLURM_CONF").filter(|file| !Path::new(file).exists()) {
        return Err(Error::cluster(format!(
            "SLURM_CONF names {}, which does not exist",
            file.display()
        ))
        .hint("correct it or unset it"));
    }
    // It prints a line such as `slurm-wlm 24.11.5`.
    let banner = probe::banner(&path, "-V").await?;
    let version = banner.lines().next().and_then(|line| line.rsplit(' ').next());
    Ok(format!("Slurm {}", version.unwrap_or_default()))
}

/// Our default options, without those that the user's arguments, `own`, override.
fn defaults(job: &Job, own: &[String]) -> Result<Vec<String>, Error> {
    let mut words = Vec::new();
    let mut add = |word: &str, aliases: &[&str]| {
        let name = word.split('=').next().unwrap_or(word);
        if options::take(&mut own.to_vec(), &[&[name], aliases].concat()).is_none() {
            words.push(word.to_owned());
        }
    };
    add("--cpu-bind=none", &["--cpu_bind", "--hint"]);
    // `sbatch --export=NONE` would otherwise apply to the step too.
    add("--export=ALL", &[]);
    add("--input=0", &["-i", "--pty"]);
    // Otherwise the first Ctrl-C only prints the tasks' state.
    add("--disable-status", &["-X"]);
    if !job.mpi {
        add("--mpi=none", &[]);
    } else if options::text(job, "SLURM_MPI_TYPE").is_none() && !input::is_given(job, &["--mpi"]) {
        add(&format!("--mpi={}", pmi::plugin(job)?), &[]);
    }
    if job.keep_going {
        add("--kill-on-bad-exit=0", &["-K"]);
        add("--wait=0", &["-W"]);
        add("--no-kill", &["-k"]);
    }
    // Slurm would name the job `sh`. A step keeps its job's name, which libraries read.
    if !allocation::exists(job) && options::text(job, "SLURM_JOB_NAME").is_none() {
        let program = Path::new(&job.program).file_name().unwrap_or_default().to_string_lossy();
        let name = job.id.as_ref().map_or(program.into_owned(), |id| format!("launch-{id}"));
        add(&format!("--job-name={name}"), &["-J"]);
    }
    Ok(words)
}

/// One `srun` runs in one component of a heterogeneous job.
fn refuse_heterogeneous_job(job: &Job) -> Result<(), Error> {
    let size = options::text(job, "SLURM_HET_SIZE").and_then(|size| size.parse::<u32>().ok());
    match size {
        Some(size @ 2..) => Err(Error::usage(
            "one srun cannot place ranks across a heterogeneous job",
        )
        .hint(format!(
            "run `srun --het-group=0-{} launch ...`, or choose another --launcher",
            size - 1
        ))),
        _ => Ok(()),
    }
}
