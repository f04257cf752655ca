//! The subcommands and dialects, and which of them a command line means.

#[cfg(test)]
mod reference;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use launch_cluster::text::quoted;
use launch_plan::options::{RunOptions, in_help_order, nearest, usage_error};
use launch_plan::{Caller, Translation, dialect};
use launch_runner_core::Error;

use crate::submit::frozen;
use crate::{
    caller, check, completions, configure, console, deploy, first_word, hosts, jobs, parse, run,
    runners, status,
};

/// A subcommand whose arguments clap reads.
struct Subcommand {
    /// The words that select it.
    name: &'static str,
    about: &'static str,
    define: fn(Command) -> Command,
    run: fn(&ArgMatches, &Caller) -> Result<u8, Error>,
}

macro_rules! subcommand {
    ($name:literal, $args:ty, $run:path, $about:literal) => {
        Subcommand {
            name: $name,
            about: $about,
            define: <$args as Args>::augment_args,
            run: |matches, caller| {
                let args = <$args>::from_arg_matches(matches);
                $run(args.map_err(|error| usage_error(&error, "launch"))?, caller)
            },
        }
    };
}

const RUN: Subcommand = subcommand!("run", RunOptions, run::command, "Run a job (the default)");

const SUBCOMMANDS: &[Subcommand] = &[
    RUN,
    subcommand!("runners", runners::Args, runners::run, "List the backends, and which work here"),
    subcommand!("hosts", hosts::Args, hosts::run, "Print the hosts that a job would use"),
    subcommand!("hosts configure", configure::Args, configure::run, "Set up an MLX cluster"),
    subcommand!("check", check::Args, check::run, "Find the host that would break a job"),
    subcommand!("ps", jobs::PsArgs, jobs::ps, "List running and recent jobs"),
    subcommand!("status", status::Args, status::run, "Show a job's attempts and each rank's state"),
    subcommand!("logs", jobs::LogsArgs, jobs::logs, "Print a job's output"),
    subcommand!("stacks", jobs::JobArgs, jobs::stacks, "Print the stack traces of a job's ranks"),
    subcommand!(
        "restart",
        jobs::JobArgs,
        jobs::restart,
        "Restart a job's ranks, to pick up edited code"
    ),
    subcommand!("stop", jobs::StopArgs, jobs::stop, "Stop jobs"),
    subcommand!("deploy", deploy::Args, deploy::run, "Start the servers of a deploy file"),
    subcommand!(
        "completions",
        completions::Args,
        print_completions,
        "Print shell completions, or the man page"
    ),
];

/// Commands that are newer than the first release. A program of the same name runs instead, as it
/// did then.
const YIELDING: &[&str] = &["help", "restart", "status"];

/// Another launcher's command line.
struct Dialect {
    name: &'static str,
    /// The names of links to `launch` that select it, the original's own first.
    links: &'static [&'static str],
    translate: fn(&[OsString], &Caller) -> Result<Translation, Error>,
}

const DIALECTS: &[Dialect] = &[
    Dialect {
        name: "deepspeed",
        links: &["deepspeed", "ds"],
        translate: dialect::deepspeed::translate,
    },
    Dialect { name: "torchrun", links: &["torchrun"], translate: dialect::torchrun::translate },
    Dialect { name: "msrun", links: &["msrun"], translate: dialect::msrun::translate },
    Dialect { name: "mlx", links: &["mlx.launch"], translate: dialect::mlx::translate },
];

const ABOUT: &str = "Start one program as many ranks on many hosts";

/// The forms of the command line.
const USAGE: &str = "launch [OPTIONS] PROGRAM [ARGS...]\n       launch COMMAND ...";

/// Typical commands, each after a line break.
const EXAMPLES: &str = "
  launch --nproc-per-node 4 train.py --lr 0.1   four ranks on this machine
  launch --hosts 'node[0-3]:8' train.py         over ssh
  launch --launcher slurm train.py              on the whole allocation
  launch -H hostfile --dry-run train.py         show what would be started";

impl Subcommand {
    fn command(&self) -> Command {
        let command = Command::new(self.name).bin_name(format!("launch {}", self.name));
        in_help_order((self.define)(command)).about(self.about).long_about(None)
    }

    /// What follows this subcommand's name, if `args` start with it.
    fn rest<'a>(&self, args: &'a [OsString]) -> Option<&'a [OsString]> {
        self.name.split(' ').try_fold(args, |args, word| {
            args.split_first().filter(|(first, _)| *first == word).map(|(_, rest)| rest)
        })
    }
}

impl Dialect {
    fn about(&self) -> String {
        format!("Run a job with the arguments of {}", self.links.first().unwrap_or(&self.name))
    }
}

/// The words that select each other launcher's command line, and a line about it.
fn dialect_summaries() -> impl Iterator<Item = (&'static str, String)> {
    // This is no `Dialect`, since `launch run` recognises it as its program.
    let accelerate = ("accelerate launch", "Run Accelerate once on each host".to_owned());
    DIALECTS.iter().map(|dialect| (dialect.name, dialect.about())).chain([accelerate])
}

/// `launch` with no subcommand, whose help describes them all.
fn top() -> Command {
    let command = RUN.command();
    let heading = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();
    let own = SUBCOMMANDS.iter().map(|sub| (sub.name, sub.about.to_owned()));
    let commands: String = own
        .chain(dialect_summaries())
        .map(|(name, about)| format!("  {literal}{name:17}{literal:#}  {about}\n"))
        .collect();
    command
        .name("launch")
        .bin_name("launch")
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .override_usage(USAGE)
        .after_help(format!(
            "D is a duration: 30s, 5m, or seconds. Defaults are in brackets.\n\n\
             {heading}Commands{heading:#} (each has its own --help):\n{commands}\n\
             {heading}Examples:{heading:#}{EXAMPLES}"
        ))
}

fn print_completions(args: completions::Args, _caller: &Caller) -> Result<u8, Error> {
    completions::run(
        args,
        completions::CommandLine { tree: tree(), usage: USAGE, examples: EXAMPLES },
    )
}

/// The whole command line as one tree, for completions and the man page.
fn tree() -> Command {
    let tree = SUBCOMMANDS.iter().fold(top(), |tree, sub| match sub.name.split_once(' ') {
        None => tree.subcommand(sub.command()),
        Some((parent, name)) => {
            tree.mut_subcommand(parent, |parent| parent.subcommand(sub.command().name(name)))
        }
    });
    tree.disable_help_subcommand(true).subcommands(DIALECTS.iter().map(|dialect| {
        Command::new(dialect.name)
            .bin_name(format!("launch {}", dialect.name))
            .about(dialect.about())
    }))
}

/// Runs what the command line asks for, and gives the exit code.
pub fn dispatch(invoked_as: &OsStr, args: &[OsString]) -> Result<u8, Error> {
    let caller = caller::current();
    if let Some((dialect, args)) = find_dialect(invoked_as, args) {
        return match (dialect.translate)(args, caller)? {
            Translation::Run(request) => run::run(*request),
            Translation::Print(text) => console::print(text).map(|()| 0),
            _ => Err(Error::usage(format!("this build cannot do what {} asks", dialect.name))),
        };
    }
    let first = args.first().and_then(|word| word.to_str()).unwrap_or_default();
    let yields = YIELDING.contains(&first) && first_word::is_program(first, caller);
    if first == "help" && !yields {
        return dispatch(invoked_as, &help_arguments(args.get(1..).unwrap_or_default())?);
    }
    let named =
        SUBCOMMANDS.iter().filter(|_| !yields).filter_map(|sub| Some((sub, sub.rest(args)?)));
    let (subcommand, command, args) = match named.min_by_key(|(_, rest)| rest.len()) {
        Some((subcommand, rest)) => (subcommand, subcommand.command(), rest),
        None => (&RUN, top(), args),
    };
    let starts_with_program = command.get_name() == "launch" && !first.starts_with('-');
    let Some(parsed) = parse::matches(command, args, caller)? else { return Ok(0) };
    if starts_with_program {
        first_word::check(first, &names(), parsed.has_settings, caller)?;
    }
    frozen::note_arguments([vec![subcommand.name.into()], parsed.arguments].concat());
    (subcommand.run)(&parsed.matches, caller)
}

/// Every word that selects a command or a dialect.
fn names() -> Vec<&'static str> {
    let own = SUBCOMMANDS.iter().map(|sub| sub.name).filter(|name| !name.contains(' '));
    own.chain(DIALECTS.iter().map(|dialect| dialect.name)).chain(["help"]).collect()
}

/// The arguments that print what `launch help TOPIC` asks for.
fn help_arguments(topic: &[OsString]) -> Result<Vec<OsString>, Error> {
    let words = topic.iter().filter(|word| *word != "help");
    let words = Vec::from_iter(
        words.take_while(|word| !word.as_encoded_bytes().starts_with(b"-")).cloned(),
    );
    let name = words.join(OsStr::new(" ")).to_string_lossy().into_owned();
    if name.is_empty()
        || names().contains(&&*name)
        || SUBCOMMANDS.iter().any(|sub| sub.name == name)
    {
        return Ok([words, vec!["--help".into()]].concat());
    }
    let hint = match nearest(&name, names()) {
        Some(meant) => format!("did you mean `launch help {meant}`?"),
        None => "`launch help` lists the commands".to_owned(),
    };
    Err(Error::usage(format!("there is no command {}", quoted(&name))).hint(hint))
}

/// The dialect that the program's own name or the first word selects, and its arguments.
fn find_dialect<'a>(
    invoked_as: &OsStr,
    args: &'a [OsString],
) -> Option<(&'static Dialect, &'a [OsString])> {
    let name = Path::new(invoked_as).file_name().and_then(OsStr::to_str).unwrap_or_default();
    if let Some(dialect) = DIALECTS.iter().find(|dialect| dialect.links.contains(&name)) {
        return Some((dialect, args));
    }
    let (first, rest) = args.split_first()?;
    Some((DIALECTS.iter().find(|dialect| first == dialect.name)?, rest))
}
