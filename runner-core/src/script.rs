//! The `sh` script that turns what a launcher tells a process into the rank variables.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::path::Path;

use crate::env::Edit;
use crate::rank::{Place, VARIABLES};
use crate::shell::{AGENT_SCRIPT, SH, fits, quote};
use crate::{Error, Job, Placement, random};

/// Builds the text for `sh -c` that starts a job's processes.
///
/// The text is one line of printable ASCII, whatever the job holds, so no launcher can split or
/// mangle it. It enters the working directory, sets the job's variables and the rank variables,
/// and runs the program. Where it starts one process, that process takes the shell's place.
///
/// ```
/// use launch_runner_core::{Host, Job, Script};
///
/// let job = Job::new("printenv", [Host::new("a", 1), Host::new("b", 3)]).args(["LOCAL_RANK"]);
/// let script = Script::new(&job).in_task("TASK")?;
/// let output = std::process::Command::new("sh").args(["-c", &script]).env("TASK", "3").output()?;
/// assert_eq!(output.stdout, b"2\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Script {
    /// Each host's first rank and number of processes.
    hosts: Vec<(u64, u32)>,
    world_size: u64,
    shared: SharedValues,
    prelude: String,
    exports: String,
    exec: String,
}

/// The values that all of a job's processes have in common.
#[derive(Clone, Debug)]
pub(crate) struct SharedValues {
    pub master_addr: Option<String>,
    pub master_port: String,
    pub id: String,
}

impl SharedValues {
    pub fn of(job: &Job) -> Self {
        let port = job.master_port.filter(|&port| port != 0);
        Self {
            master_addr: (job.master_addr.clone())
                .or_else(|| job.hosts().first().map(|host| host.name.clone())),
            // Below the ports that the kernel hands to outgoing connections.
            master_port: port
                .map_or_else(|| 20_000 + random::number() % 12_000, u64::from)
                .to_string(),
            id: job.id.clone().unwrap_or_else(random::job_id),
        }
    }
}

impl Script {
    /// Prepares the script of a job that [`Job::validate`] has accepted. A port or id that the job
    /// leaves open is chosen here, once.
    pub fn new(job: &Job) -> Self {
        let slots = match &job.placement {
            Placement::Hosts(hosts) => hosts.iter().map(|host| host.slots).collect(),
            Placement::Anywhere { nodes, slots } => vec![*slots; *nodes as usize],
        };
        let mut world_size = 0;
        let hosts = slots.into_iter().map(|slots| {
            let (first, processes) = (world_size, job.processes_for(slots));
            world_size += u64::from(processes);
            (first, processes)
        });
        let hosts = hosts.collect();
        let variables = job.env.iter().filter(|(name, _)| !VARIABLES.contains(&name.as_str()));
        Self {
            hosts,
            world_size,
            shared: SharedValues::of(job),
            prelude: job.cwd.as_deref().map(enter).unwrap_or_default(),
            exports: variables.map(|(name, value)| format!(" {name}={}", quote(value))).collect(),
            exec: exec_commands(job),
        }
    }

    /// Runs `commands`, one line of `sh`, before anything else. Where the backend chooses
    /// the hosts and the job has no master address, they must set `MASTER_ADDR`.
    #[must_use]
    pub fn before(mut self, commands: &str) -> Self {
        if !commands.is_empty() {
            self.prelude = format!("{commands}; {}", self.prelude);
        }
        self
    }

    /// For a launcher that runs one command on each host: starts the processes of host `index`.
    pub fn on_host(&self, index: usize) -> Result<String, Error> {
        let Some(&(first, processes)) = self.hosts.get(index) else {
            return Err(Error::usage(format!("the job has no host number {index}")));
        };
        let (first, size, host) = (first.to_string(), processes.to_string(), index.to_string());
        self.finish(match processes {
            1 => self.start_one(&first, "0", "1", &host),
            _ => self.start_many(&first, &size, &host),
        })
    }

    /// For a launcher that runs the same command on each host: starts the processes of the host
    /// whose number, from 0, is in `variable`. That may be `1`, the script's first argument.
    pub fn on_numbered_host(&self, variable: &str) -> Result<String, Error> {
        let host = format!("${{{variable}:?}}");
        self.finish(match self.runs().as_slice() {
            [(_, 1)] => format!("_h={host}; {}", self.start_one("$_h", "0", "1", "$_h")),
            [(_, size)] => {
                let start = self.start_many(&format!("_h*{size}"), &size.to_string(), "$_h");
                format!("_h={host}; {start}")
            }
            runs => format!(
                "_h={host}; _j=$_h _f=0; {} [ $_j -lt $_k ] && break; \
                 _j=$((_j-_k)) _f=$((_f+_k*_n)); done; {}",
                for_each_run(runs),
                self.start_many("_f+_j*_n", "$_n", "$_h")
            ),
        })
    }

    /// For a launcher that starts every process itself: becomes the process whose rank is in
    /// `variable`. The launcher must number them contiguously, in the order of the hosts.
    pub fn in_task(&self, variable: &str) -> Result<String, Error> {
        let start = match self.runs().as_slice() {
            [(_, 1)] => self.start_one("$_r", "0", "1", "$_r"),
            [(_, size)] => {
                let (local, host) = (format!("$((_r%{size}))"), format!("$((_r/{size}))"));
                self.start_one("$_r", &local, &size.to_string(), &host)
            }
            runs => format!(
                "_j=$_r _h=0; {} [ $_j -lt $((_k*_n)) ] && break; \
                 _j=$((_j-_k*_n)) _h=$((_h+_k)); done; {}",
                for_each_run(runs),
                self.start_one("$_r", "$((_j%_n))", "$_n", "$((_h+_j/_n))")
            ),
        };
        self.finish(format!("_r=${{{variable}:?}}; {start}"))
    }

    /// Each run of neighbouring hosts of one size: how many hosts, and the size.
    fn runs(&self) -> Vec<(usize, u32)> {
        let runs = self.hosts.chunk_by(|a, b| a.1 == b.1);
        runs.filter_map(|run| Some((run.len(), run.first()?.1))).collect()
    }

    /// The arguments are shell words.
    fn start_one(&self, rank: &str, local_rank: &str, local_size: &str, host: &str) -> String {
        let master_addr = self.shared.master_addr.as_ref();
        let words = [
            rank,
            local_rank,
            &self.world_size.to_string(),
            local_size,
            host,
            &self.hosts.len().to_string(),
            &master_addr.map_or_else(|| "\"$MASTER_ADDR\"".to_owned(), quote),
            &self.shared.master_port,
            &quote(&self.shared.id),
            "0",
        ];
        // `Place` knows which variable holds what. Here each field holds its position in `words`.
        let positions = Place {
            rank: 0,
            local_rank: 1,
            world_size: 2,
            local_size: 3,
            host: 4,
            hosts: 5,
            master_addr: "6",
            master_port: "7",
            job_id: "8",
            attempt: 9,
        };
        let word_at = |position: &OsStr| words.get(position.to_str()?.parse::<usize>().ok()?);
        let mut script = format!("export{}", self.exports);
        for (name, edit) in positions.variables().iter() {
            if let Edit::Set(position) = edit
                && let Some(word) = word_at(position)
            {
                let _ = write!(script, " {name}={word}");
            }
        }
        format!("{script}; {}", self.exec)
    }

    /// Local rank 0 runs in the foreground, where it keeps stdin. The exit code is that of the
    /// lowest rank that failed. `first` is an arithmetic expression.
    fn start_many(&self, first: &str, size: &str, host: &str) -> String {
        format!(
            "start() {{ {}; }}; _l=1 _p=; while [ $_l -lt {size} ]; do \
             start & _p=\"$_p $!\" _l=$((_l+1)); done; _l=0; (start); _c=$?; \
             for _q in $_p; do wait $_q; _c=$((_c?_c:$?)); done; exit $_c",
            self.start_one(&format!("$(({first}+_l))"), "$_l", size, host)
        )
    }

    fn finish(&self, body: String) -> Result<String, Error> {
        fits(format!("{}{body}", self.prelude))
    }
}

/// The commands that replace the shell with the job's program.
fn exec_commands(job: &Job) -> String {
    let words = |words: &[OsString]| {
        words.iter().map(|word| format!(" {}", quote(word))).collect::<String>()
    };
    match job.args.as_slice() {
        // Run the script in this shell. Starting a second one costs a millisecond for each process.
        [option, script, name, rest @ ..]
            if job.program == SH && option == "-c" && name == AGENT_SCRIPT =>
        {
            format!("set --{}; eval {}; exit", words(rest), quote(script))
        }
        args => format!("exec {}{}", quote(&job.program), words(args)),
    }
}

/// Opens a loop that sets `_k` to a run's number of hosts and `_n` to their size. A lone host is
/// written as its size alone, which keeps the script of a very uneven job small.
fn for_each_run(runs: &[(usize, u32)]) -> String {
    let words = runs.iter().map(|&(hosts, size)| match hosts {
        1 => format!(" {size}"),
        _ => format!(" {hosts}x{size}"),
    });
    let words: String = words.collect();
    format!("for _n in{words}; do _k=1; case $_n in *x*) _k=${{_n%x*}} _n=${{_n#*x}};; esac;")
}

/// Commands that enter `folder`, or exit as for a program that is not there.
pub(crate) fn enter(folder: &Path) -> String {
    // With `./` in front, a relative path is neither an option nor looked up in `CDPATH`.
    format!("cd {} || exit 127; ", quote(Path::new(".").join(folder)))
}
