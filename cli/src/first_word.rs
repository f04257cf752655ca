//! Tells a program from a mistyped command.

use launch_cluster::discover::Source;
use launch_plan::Caller;
use launch_plan::options::nearest;
use launch_runner_core::{Error, ErrorKind};

use crate::console;

/// What other tools call our commands.
const SYNONYMS: [(&str, &str); 5] = [
    ("cancel", "stop"),
    ("configure", "hosts configure"),
    ("jobs", "ps"),
    ("list", "ps"),
    ("version", "--version"),
];

/// Whether `name` is a program on the caller's `PATH` or in the working directory.
pub fn is_program(name: &str, caller: &Caller) -> bool {
    caller.which(name).or_else(|| caller.which(caller.cwd.join(name))).is_some()
}

/// Points out a PROGRAM that is not on this machine, and is close to one of `commands`. That is an
/// error only where no setting and no scheduler could make the job find it elsewhere.
pub fn check(
    program: &str,
    commands: &[&str],
    has_settings: bool,
    caller: &Caller,
) -> Result<(), Error> {
    let synonym = SYNONYMS.iter().find(|(word, _)| *word == program).map(|(_, ours)| *ours);
    let meant = synonym.or_else(|| nearest(program, commands.iter().copied()));
    let is_absent = || !is_program(program, caller) && !caller.cwd.join(program).is_file();
    let Some(meant) = meant.filter(|_| !program.contains(['/', '.']) && is_absent()) else {
        return Ok(());
    };
    let fact = format!("{program} is not a command of launch, and is not on this machine's PATH");
    let question = format!("did you mean `launch {meant}`?");
    if has_settings || Source::detect(&caller.env).is_some() {
        console::warn(format_args!("{fact}; {question}"));
        return Ok(());
    }
    Err(Error::new(ErrorKind::NotFound, fact).hint(question))
}
