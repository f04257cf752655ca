//! Reading what the user has asked of a launcher, so that a runner's defaults can give way.

use std::ffi::OsString;

use crate::{Command, Error, Job};

/// What a launcher needs of the caller's login to find its programs and to log in to hosts.
pub const LOGIN_VARIABLES: [&str; 9] = [
    "HOME",
    "KRB5CCNAME",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "PATH",
    "SHELL",
    "SSH_AUTH_SOCK",
    "TMPDIR",
    "USER",
];

/// Whether `name` can be the name of a shell variable.
pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|next| next.is_ascii_alphanumeric() || next == '_')
}

/// The first of `names` among the job's launcher arguments, with one dash or two, alone or before
/// an `=`.
pub fn given<'a>(job: &Job, names: &[&'a str]) -> Option<&'a str> {
    job.launcher_args.iter().find_map(|argument| {
        let option = argument.strip_prefix('-')?.trim_start_matches('-').split('=').next()?;
        names.iter().copied().find(|name| name.trim_start_matches('-') == option)
    })
}

/// Refuses launcher arguments that would move or renumber the job's ranks.
pub fn refuse_placement(job: &Job, names: &[&str]) -> Result<(), Error> {
    given(job, names).map_or(Ok(()), |name| Err(placement_conflict(name)))
}

/// The error for a launcher argument that would move or renumber the job's ranks.
pub fn placement_conflict(option: &str) -> Error {
    Error::usage(format!("the launcher argument {option} would change where the ranks run"))
        .hint("place them with --hosts, --num-nodes and --nproc-per-node")
}

/// The user's value of a variable: the job's, or else the caller's.
pub fn variable(job: &Job, name: &str) -> Option<OsString> {
    job.env.get(name).cloned().or_else(|| std::env::var_os(name))
}

/// Sets a variable for the launcher, unless the user has.
pub fn fill(command: &mut Command, job: &Job, name: &str, value: &str) {
    if variable(job, name).is_none() {
        command.env.insert(name.to_owned(), Some(value.into()));
    }
}

/// Puts `words` at the end of a variable in which the launcher takes arguments, after the user's.
pub fn append(command: &mut Command, job: &Job, name: &str, words: &[String]) {
    let mut value = variable(job, name).unwrap_or_default();
    for word in words {
        value.push(if value.is_empty() { "" } else { " " });
        value.push(word);
    }
    command.env.insert(name.to_owned(), Some(value));
}

/// Gives the launcher the job's variables that configure it, those that start with one of `own`,
/// and hides the withheld variables from it, but for its own and those in `needed`.
pub fn share_environment(command: &mut Command, job: &Job, own: &[&str], needed: &[&str]) {
    let is_own = |name: &str| own.iter().any(|prefix| name.starts_with(prefix));
    for name in &job.withheld {
        if !is_own(name) && !needed.contains(&name.as_str()) {
            command.env.insert(name.clone(), None);
        }
    }
    for (name, value) in job.env.iter().filter(|(name, _)| is_own(name)) {
        command.env.insert(name.clone(), Some(value.clone()));
    }
}
