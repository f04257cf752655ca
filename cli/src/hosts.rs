//! `launch hosts`.

use clap::ValueEnum;
use launch_cluster::discover::Source;
use launch_cluster::filter::Selection;
use launch_cluster::hostfile::{self, Form};
use launch_cluster::hostlist::fold;
use launch_cluster::{listing, text, tpu};
use launch_plan::options::ClusterOptions;
use launch_plan::{Caller, Request, Resolved};
use launch_runner_core::Error;

use crate::{console, python, run};

/// The arguments of `launch hosts`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// How to print them
    #[arg(long, value_enum, value_name = "FORM", default_value = "table", ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum Format {
    Table,
    Json,
    #[value(aliases = ["deepspeed", "openmpi"])]
    Slots,
    #[value(alias = "mpich")]
    Hydra,
    Counts,
    Names,
    #[value(alias = "pbs")]
    Repeated,
    List,
    Mlx,
}

/// Runs `launch hosts`.
pub fn run(args: Args, caller: &Caller) -> Result<u8, Error> {
    let mut request = Request::default();
    args.cluster.apply(&mut request, caller)?;
    request.warnings.iter().for_each(console::warn);
    let resolved = run::prepare(request)?;
    python::check_sweep(&resolved, caller)?;
    let mut selection = selection(&resolved);
    if selection.hosts.is_empty() {
        let backend = resolved.runner.name();
        return Err(Error::usage(format!("{backend} will choose the hosts when the job starts"))
            .hint("run this inside an allocation, or name the hosts with --hosts or -H"));
    }
    let most = resolved.request.supervision.nodes.map_or(usize::MAX, |nodes| *nodes.end() as usize);
    if selection.hosts.len() > most {
        let spares = fold(selection.hosts.drain(most..).map(|host| host.name));
        console::warn(format_args!("spare hosts are not shown: {}", text::shortened(&spares)));
    }
    let text = match if args.json { Format::Json } else { args.format } {
        Format::Table if args.cluster.source()? == Some(Source::Tpu) => {
            format!("{}\n\n{}", tpu::describe(&caller.env)?, listing::table(&selection))
        }
        Format::Table => listing::table(&selection),
        Format::Json => format!("{:#}\n", listing::json(&selection)),
        Format::Slots => write(&selection, Form::Slots)?,
        Format::Hydra => write(&selection, Form::Hydra)?,
        Format::Counts => write(&selection, Form::Counts)?,
        Format::Names => hostfile::write(&selection.hosts, Form::Names)?,
        Format::Repeated => write(&selection, Form::Repeated)?,
        Format::List => write(&selection, Form::List)?,
        Format::Mlx => write(&selection, Form::Mlx)?,
    };
    console::print(text).map(|()| 0)
}

/// The job's hosts, with the slots that its filters leave them.
pub fn selection(resolved: &Resolved) -> Selection {
    let mut selection = Selection::default();
    selection.hosts = resolved.job.hosts().to_vec();
    selection.chosen_slots.clone_from(&resolved.request.chosen_slots);
    selection.excluded_slots.clone_from(&resolved.request.excluded_slots);
    selection
}

fn write(selection: &Selection, form: Form) -> Result<String, Error> {
    let partial = fold(selection.chosen_slots.keys().chain(selection.excluded_slots.keys()));
    let partial = text::shortened(&partial);
    if !partial.is_empty() {
        console::warn(format_args!("a hostfile cannot say which devices of {partial} to use"));
    }
    hostfile::write(&selection.hosts, form)
}
