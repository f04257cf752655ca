//! `launch deploy`: serves a model from a vllm-ascend YAML file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use launch_cluster::network::Interfaces;
use launch_cluster::text;
use launch_plan::Caller;
use launch_plan::deploy::Deployment;
use launch_plan::options::{JobOptions, positive_duration};
use launch_runner_core::Error;

use crate::{run, runners};

/// The arguments of `launch deploy`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// A vllm-ascend multi-node YAML file [$CONFIG_YAML_PATH]
    #[arg(value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Run this once the service is ready, then stop the service
    #[arg(last = true)]
    command: Vec<OsString>,
    /// Time for each server to get healthy [--start-timeout, else 33m to 2h by the form]
    #[arg(long, value_name = "D", value_parser = positive_duration)]
    health_timeout: Option<Duration>,

    #[command(flatten)]
    job: JobOptions,
}

/// Runs `launch deploy`.
pub fn run(args: Args, caller: &Caller) -> Result<u8, Error> {
    let path = args.file.or_else(|| caller.var_os("CONFIG_YAML_PATH").map(PathBuf::from));
    let path = path.ok_or_else(|| {
        Error::usage("no deploy file was given")
            .hint("launch deploy FILE [OPTIONS] [-- COMMAND], or set CONFIG_YAML_PATH")
    })?;
    let mut deployment = Deployment::new(path.display().to_string(), text::read(&path)?);
    deployment.command = args.command;
    deployment.health_timeout = args.health_timeout;
    deployment.own_addresses = Interfaces::parse(&["0.0.0.0/0,::/0".into()])?.own_addresses()?;

    let mut request = args.job.request(caller)?;
    let named = request.launcher.as_deref().map(runners::find).transpose()?;
    deployment.backend = named.map(|runner| runner.capabilities());
    deployment.apply(&mut request, caller)?;
    run::run(request)
}
