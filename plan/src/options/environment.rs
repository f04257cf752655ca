//! A rank's Python, working directory and variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use launch_runner_core::{Error, rank};

use super::headings::PROGRAM;
use super::values::{self, assignment};
use crate::{Caller, Request, env_file};

/// The options that decide what a process finds on its host.
#[derive(Args, Clone, Debug, Default)]
pub struct EnvironmentOptions {
    /// The Python to use [the one on PATH]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::CommandName, help_heading = PROGRAM)]
    python: Option<OsString>,
    /// The ranks' working directory [this one]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = PROGRAM)]
    #[arg(aliases = ["chdir", "wdir", "wd"])]
    cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(long, value_name = "K=V", help_heading = PROGRAM)]
    #[arg(value_parser = OsStringValueParser::new().try_map(assignment))]
    env: Vec<(String, OsString)>,
    /// Set the variables of a dotenv file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = PROGRAM)]
    env_file: Vec<PathBuf>,
    /// Set a variable before the last N env files are read. Settings use this, so that the env file
    /// of a higher layer wins over a lower layer's variables.
    #[arg(long, value_name = "N:K=V", hide = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(numbered_assignment))]
    env_under_files: Vec<(usize, (String, OsString))>,
    /// Forward only the variables that match
    #[arg(long, value_name = "GLOB", value_delimiter = ',', help_heading = PROGRAM)]
    forward: Vec<String>,
    /// Do not forward the variables that match
    #[arg(long, value_name = "GLOB", value_delimiter = ',', help_heading = PROGRAM)]
    no_forward: Vec<String>,
    /// Shell commands to run first on each host
    #[arg(long, value_name = "SHELL", help_heading = PROGRAM)]
    setup: Vec<OsString>,
    /// Run inside this: 'apptainer exec /shared/image.sif'
    #[arg(long, value_name = "COMMAND", value_parser = values::words, help_heading = PROGRAM)]
    wrap: Option<std::vec::Vec<String>>,
    /// Copy the working directory to each host
    #[arg(long, help_heading = PROGRAM)]
    sync: bool,
}

impl EnvironmentOptions {
    /// Puts these options into `request`, reading any env files.
    pub fn apply(&self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        request.python.clone_from(&self.python);
        request.cwd.clone_from(&self.cwd);
        let mut under = self.env_under_files.iter().peekable();
        for (index, path) in self.env_file.iter().enumerate() {
            let left = self.env_file.len() - index;
            while let Some((_, (name, value))) = under.next_if(|(files, _)| *files >= left) {
                request.env.set(name.clone(), value);
            }
            let (variables, warnings) = env_file::read(&caller.path(path))?;
            request.env.extend(&variables);
            request.warnings.extend(warnings);
        }
        for (name, value) in under.map(|(_, assignment)| assignment).chain(&self.env) {
            request.env.set(name.clone(), value);
        }
        for name in rank::VARIABLES {
            if request.env.iter().any(|(set, _)| set == name) {
                let instead = match name {
                    "MASTER_ADDR" => "; use --master-addr",
                    "MASTER_PORT" => "; use --master-port",
                    _ => "",
                };
                request
                    .warnings
                    .push(format!("launch sets {name}, so your value is not used{instead}"));
            }
        }
        request.forward.clone_from(&self.forward);
        request.no_forward.clone_from(&self.no_forward);
        request.setup = values::all_in_turn(self.setup.iter().cloned());
        request.supervision.wrap = self.wrap.iter().flatten().map(Into::into).collect();
        if self.sync {
            let folder = request.cwd.take().map(|folder| caller.path(&folder));
            request.supervision.sync = Some(folder.unwrap_or_else(|| caller.cwd.clone()));
        }
        Ok(())
    }
}

fn numbered_assignment(text: OsString) -> Result<(usize, (String, OsString)), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':');
    let number = parts.next().and_then(|number| str::from_utf8(number).ok()?.parse().ok());
    let (number, rest) = number.zip(parts.next()).ok_or("expected N:NAME=VALUE")?;
    Ok((number, assignment(OsStr::from_bytes(rest).to_owned())?))
}
