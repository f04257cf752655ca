//! The job that starts the agents: a few lines of `sh` that find the executable on a host.
//!
//! They try the head's own path, and then the host's cache. Failing that, the executable is sent,
//! where the backend can carry it. The last resort is a program of the same name on the `PATH`.

use std::ffi::OsString;
use std::net::IpAddr;
use std::sync::Arc;

use launch_runner_core::shell::{AGENT_SCRIPT, SH, quote};
use launch_runner_core::{Error, Host, Input, Invocation, Job, Mpi, Placement, Runner, Start};

use super::Acquisition;
use crate::model::HostId;
use crate::os::executable::Executable;
use crate::os::{self, diagnostics};
use crate::protocol::announce::{Bootstrap, MARKER};
use crate::protocol::{AGENT_FLAG, FALLBACK_VARIABLE, VERSION};

/// How long a host waits for a copy that comes by another command, in tenths of a second.
const DETOUR_TENTHS: u32 = 6000;

/// All that is needed to start agents through a backend.
#[derive(Clone)]
pub struct AgentJob {
    pub runner: Arc<dyn Runner>,
    /// Its hosts, id, start and launcher arguments are used. What the ranks run travels as data.
    pub job: Job,
    /// The hosts, if the backend creates them.
    pub acquisition: Option<Arc<Acquisition>>,
    pub executable: Arc<Executable>,
    /// A command to run the agent inside of.
    pub wrap: Vec<OsString>,
    /// The head's addresses that agents are to connect to. Empty means all.
    pub head_addresses: Vec<IpAddr>,
}

impl AgentJob {
    /// Whether each agent has a command of its own, whose stdin and stdout are its connection.
    pub fn uses_pipes(&self) -> bool {
        self.input() == Input::Pipes
    }

    /// How the executable can reach a host.
    pub fn input(&self) -> Input {
        if self.job.start == Start::PerHost {
            self.runner.capabilities().input
        } else {
            Input::None
        }
    }

    /// The job on all hosts, with placeholders for what only a running head knows.
    pub fn preview(&self) -> Job {
        let placeholders = ["key=<head:key>", "head=<head:addr>"].map(str::to_owned);
        self.agents(self.job.placement.clone(), if self.uses_pipes() { &[] } else { &placeholders })
    }

    /// The commands that start agents on `hosts`, with these arguments.
    pub fn invocation(&self, hosts: &[HostId], arguments: &[String]) -> Result<Invocation, Error> {
        self.runner.get_cmd(&self.agents(self.placement(hosts), arguments))
    }

    /// The commands that copy the executable from their stdin to the cache of `host`.
    pub fn copying_invocation(&self, host: HostId) -> Result<Invocation, Error> {
        let mut job = self.shell_job(self.placement(&[host]));
        job.start = Start::PerHost;
        job.feed_stdin = true;
        job.mpi = false;
        let script = format!("{}; {}", self.set_cache_path(), self.receive_into_cache());
        self.runner.get_cmd(&job.args(["-c", &script]))
    }

    fn placement(&self, hosts: &[HostId]) -> Placement {
        let listed = |host: &HostId| self.job.hosts().get(host.0).cloned();
        match (&self.job.placement, &self.acquisition) {
            (&Placement::Anywhere { slots, .. }, Some(acquisition)) => {
                let created = |&host: &HostId| {
                    let mut created = Host::named(acquisition.name(host)?);
                    created.slots = slots;
                    Some(created)
                };
                Placement::Hosts(hosts.iter().filter_map(created).collect())
            }
            (&Placement::Anywhere { slots, .. }, None) => {
                Placement::Anywhere { nodes: hosts.len() as u32, slots }
            }
            _ => Placement::Hosts(hosts.iter().filter_map(listed).collect()),
        }
    }

    /// A job that runs `sh` with no arguments yet.
    fn shell_job(&self, placement: Placement) -> Job {
        let mut job = self.job.clone();
        job.placement = placement;
        job.program = SH.into();
        job.args.clear();
        job.env.clear();
        job.cwd = None;
        // Agents have no use for these, and the runner would otherwise choose some.
        job.master_addr = Some("-".to_owned());
        job.master_port = Some(1);
        job
    }

    fn agents(&self, placement: Placement, arguments: &[String]) -> Job {
        let Executable { path, identity, .. } = &*self.executable;
        let mut job = self.shell_job(placement);
        job.keep_going = true;
        job.read_stdout = true;
        job.feed_stdin = matches!(self.input(), Input::Broadcast | Input::Pipes);
        if self.runner.uses_image(&job) {
            job.mounts.push(path.clone());
        }
        let log = diagnostics::filter().map(|filter| format!("log={filter}"));
        let portable = (!os::native()).then(|| "portable".to_owned());
        let is_mpi = self.runner.capabilities().mpi == Mpi::Always;
        let no_mpi = (is_mpi && job.start == Start::PerHost).then(|| "no-mpi".to_owned());
        let arguments = arguments.iter().cloned().chain(log).chain(portable).chain(no_mpi);
        if !self.wrap.is_empty() {
            return job.args(["-c", &self.search_script(), AGENT_SCRIPT]).args(arguments);
        }
        if self.runner.capabilities().local_only {
            job.program = path.into();
            return job.args([AGENT_FLAG]).args(arguments);
        }
        job.env.insert(FALLBACK_VARIABLE.to_owned(), self.search_script().into());
        // A failed `exec` would end the shell, so the type of CPU is checked first. Reading it from
        // `/proc` saves starting `uname`.
        let machine = quote(os::platform().rsplit(' ').next().unwrap_or_default());
        let path = quote(path);
        let script = format!(
            r#"read -r m 2>/dev/null </proc/sys/kernel/arch || m=$(uname -m); [ "$m" = {machine} ] && [ -x {path} ] && exec {path} {AGENT_FLAG} is={identity} "$@"; eval "${FALLBACK_VARIABLE}""#
        );
        job.args(["-c", &script, AGENT_SCRIPT]).args(arguments)
    }

    /// Looks for the executable in each of its places, and runs the first that it finds.
    fn search_script(&self) -> String {
        let say = format!(r#"say() {{ echo "{MARKER} $GROUP_RANK $LOCAL_RANK $*"; }}"#);
        let mut steps = vec![say, format!("run() {{ {}; }}", self.exec_agent())];
        if !self.wrap.is_empty() {
            let (path, identity) = (quote(&self.executable.path), &self.executable.identity);
            steps.push(format!(
                r#"b={path}; "$b" {AGENT_FLAG} check={identity} 2>/dev/null && run "$@""#
            ));
        }
        let fetch = match self.input() {
            Input::Pipes | Input::Broadcast => Some(self.receive_into_cache()),
            // Writing the blank lines fails if the head has gone, which ends the wait.
            Input::Detour => Some(format!(
                r#"i=0; until [ -x "$b" ] || [ $((i+=1)) -gt {DETOUR_TENTHS} ]; do echo; sleep 0.1; done"#
            )),
            _ => None,
        };
        let run_if_found = r#"[ -x "$b" ] && run "$@""#;
        let fetch = fetch.map_or(String::new(), |fetch| {
            format!(r#"say need; {fetch}; {run_if_found}; say unwritable "$b"; exit 125; "#)
        });
        let (platform, cache) = (quote(os::platform()), self.set_cache_path());
        steps.push(format!(
            r#"if [ "$(uname -sm)" = {platform} ]; then {cache}; {run_if_found}; {fetch}fi"#
        ));
        let name = quote(self.executable.path.file_name().unwrap_or_default());
        steps.push(format!(
            r#"b=$(command -v {name}) && run "$@"; say missing "$(uname -sm)"; exit 125"#
        ));
        steps.join("; ")
    }

    fn set_cache_path(&self) -> String {
        format!(r#"b="${{XDG_CACHE_HOME:-$HOME/.cache}}/launch/bin/{}""#, self.executable.identity)
    }

    /// Reads the executable from stdin. The file gets its name and its mode only once it is whole.
    fn receive_into_cache(&self) -> String {
        let size = self.executable.size;
        format!(
            r#"(umask 077; mkdir -p "${{b%/*}}" && t=$(mktemp "$b.XXXXXX") && {{ head -c {size} >"$t"; [ $(wc -c <"$t") = {size} ] && chmod 700 "$t" && mv -f "$t" "$b"; rm -f "$t"; }}; [ -x "$b" ])"#
        )
    }

    /// Replaces the shell with the agent that is in the file `$b`.
    fn exec_agent(&self) -> String {
        if self.wrap.is_empty() {
            return format!(r#"exec "$b" {AGENT_FLAG} "$@""#);
        }
        let wrap = self.wrap.iter().map(quote).collect::<Vec<_>>().join(" ");
        let inside = quote(self.script_inside_wrapper());
        // If the wrapper died of a scheduler's SIGTERM, the scheduler would kill the ranks at once.
        let is_signalled = self.runner.capabilities().with_implied().signals_processes;
        let shield = if is_signalled { "trap '' TERM; " } else { "" };
        // An open file gets into a container that has no path to it, and arguments get into one that
        // clears the environment. Descriptor 9 may be MPI's own.
        format!(
            r#"{shield}n=9; [ "$PMI_FD" != 9 ] || n=8; eval "exec $n<\"\$b\""; exec {wrap} {SH} -c {inside} "$n:$b" {AGENT_FLAG} "host=$GROUP_RANK" "local=$LOCAL_RANK" "$@""#
        )
    }

    /// Its `$0` is `DESCRIPTOR:PATH`, and its `$2` and `$3` say which agent it is.
    fn script_inside_wrapper(&self) -> String {
        let say = format!(r#"echo "{MARKER} ${{2#*=}} ${{3#*=}}"#);
        let mut steps = vec![
            r#"b=/proc/self/fd/${0%%:*}; [ -x "$b" ] || b=${0#*:}; [ -x "$b" ] && exec "$b" "$@""#
                .to_owned(),
        ];
        // Docker and podman pass no open files on, but they do pass stdin. The copy is run through
        // a descriptor, so that its file can be removed first.
        if self.uses_pipes() {
            let size = self.executable.size;
            steps.push(format!(
                r#"if t=$(mktemp); then {say} need"; head -c {size} >"$t"; [ $(wc -c <"$t") = {size} ] && chmod 700 "$t"; exec 7<"$t"; rm -f "$t"; [ -x /proc/self/fd/7 ] && /proc/self/fd/7 {AGENT_FLAG} check={} && exec /proc/self/fd/7 "$@"; fi"#,
                self.executable.identity
            ));
        }
        steps.push(format!(r#"{say} unmounted $b"; exit 125"#));
        steps.join("; ")
    }
}

/// Gives the error if the host that announced `status` cannot take part.
pub fn check(status: &Bootstrap) -> Result<(), Error> {
    Err(match status {
        Bootstrap::Started { version, .. } if version != VERSION => {
            Error::cluster(format!("version mismatch: its launch is {version}, the head's is {VERSION}"))
                .hint("install the same version on every host")
        }
        Bootstrap::Started { .. } | Bootstrap::NeedsExecutable => return Ok(()),
        Bootstrap::Missing(platform) if *platform != os::platform() => {
            Error::cluster(format!("launch is not installed there, and this one is not built for {platform}"))
                .hint("install launch on that host's PATH")
        }
        Bootstrap::Missing(_) => Error::cluster("launch is not installed there, and this backend cannot send it")
            .hint("put launch on a shared disk or on the host's PATH, or run once with --launcher ssh, which leaves a copy"),
        Bootstrap::CannotWrite(path) => cannot_write(path),
        Bootstrap::NotMounted(path) => {
            let mount = quote(format!("{path}:{path}:ro"));
            Error::cluster("launch cannot be run inside the container of --wrap").hint(format!(
                "mount it with `-v {mount}`, pass stdin with `-i`, and use the static binary if the image has another C library"
            ))
        }
        Bootstrap::Failed(reason) => Error::cluster(reason),
        Bootstrap::CannotConnect(reason) => Error::cluster(format!("cannot connect to the head ({reason})"))
            .hint("let the hosts connect to this one, choose its address with --interface, or use --launcher ssh"),
    })
}

pub fn cannot_write(what: &str) -> Error {
    Error::cluster(format!("cannot write {what}"))
        .hint("set XDG_CACHE_HOME on that host to a folder with room, or install launch there")
}
