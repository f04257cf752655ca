//! `launch completions`: shell completions and the man page, from the definitions of the options.

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap_complete::Shell;
use launch_plan::Caller;
use launch_runner_core::Error;

use crate::{commands, console};

/// The arguments of `launch completions`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// A shell, or `man` for the man page
    #[arg(value_name = "SHELL", value_parser = targets())]
    target: String,
}

fn targets() -> PossibleValuesParser {
    let shells = Shell::value_variants().iter().filter_map(Shell::to_possible_value);
    PossibleValuesParser::new(shells.chain([PossibleValue::new("man")]))
}

/// Prints what `args` ask for.
pub fn run(args: Args, _caller: &Caller) -> Result<u8, Error> {
    let mut tree = commands::tree();
    console::stream(|out| match args.target.parse::<Shell>() {
        Ok(shell) => {
            // The generator panics on a closed pipe, so it writes to memory.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut tree, "launch", &mut script);
            out.write_all(&script)
        }
        Err(_) => clap_mangen::Man::new(tree).render(out),
    })?;
    Ok(0)
}
