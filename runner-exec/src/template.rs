//! The user's command, and how a host's name and script are put into it.

use launch_runner_core::shell::{SH, fits, for_login_shell};
use launch_runner_core::{Command, Error, Host};

const HOST: &str = "{host}";
const COMMAND: &str = "{command}";

/// What a second shell says when it is given words that one shell has already unquoted.
pub(crate) const TWO_SHELLS: &str = "quoted for one shell";

/// The variable that [`for_list_or_line`] sets. It must not reach the program.
pub(crate) const CLEAN_UP: &str = "unset _s";

/// Refuses `words` unless they are a command that says where the host goes.
pub(crate) fn validate(words: &[String]) -> Result<(), Error> {
    let example = "such as --launcher-args 'kubectl exec -i {host} --'";
    if words.first().is_none_or(|program| program.is_empty() || program.starts_with('-')) {
        return Err(Error::usage(
            "the exec launcher needs a command that runs a command on a host",
        )
        .hint(format!("start the launcher arguments with its name, {example}")));
    }
    if !words.iter().any(|word| word.contains(HOST)) {
        return Err(Error::usage(format!("the exec launcher's command has no {HOST}"))
            .hint(format!("write it where the host's name goes, {example}")));
    }
    Ok(())
}

/// The command that runs `script` on `host`. [`validate`] must have accepted `words`.
pub(crate) fn fill(words: &[String], host: &Host, script: &str) -> Result<Command, Error> {
    // The name goes in first, so that a `{host}` in the user's arguments stays as it is.
    let mut words: Vec<_> = words.iter().map(|word| word.replace(HOST, &host.name)).collect();
    if words.iter().any(|word| word.contains(COMMAND)) {
        let line = for_login_shell(script);
        for word in &mut words {
            *word = fits(word.replace(COMMAND, &line))?;
        }
    } else {
        words.extend([SH.to_owned(), "-c".to_owned(), fits(for_list_or_line(script))?]);
    }
    let mut words = words.into_iter();
    Ok(Command::new(words.next().unwrap_or_default()).args(words).on([host]))
}

/// An argument for `sh -c` that runs `script` whether it arrives whole, or is first split and
/// unquoted by a login shell. It has this form:
///
/// ```text
/// _s=';exec "$1" "$2" "$3"' exec /bin/sh -c 'SCRIPT'
/// ```
///
/// If it arrives whole, `sh` reads an assignment and then `exec`. If a login shell has split it,
/// `sh` gets `_s=;exec "$1" "$2" "$3"` as its script, and the other words as `$0` to `$3`. The login
/// shell sees one simple command, so the script also stays inside a prefix, as in
/// `ssh {host} docker exec -i NAME`. A second login shell has no `$1`, and stops at that before it
/// can take any of the user's text for syntax.
fn for_list_or_line(script: &str) -> String {
    format!(r#"_s=';exec "${{1?{TWO_SHELLS}}}" "$2" "$3"' {}"#, for_login_shell(script))
}
