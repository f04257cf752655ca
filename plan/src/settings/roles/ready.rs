//! The value of a role's `ready`.

use launch_cluster::text::quoted;
use launch_runner_core::Error;

use super::placeholders::Names;
use crate::roles::{Command, Part, Ready, Template};
use crate::watching::Progress;

const FORMS: &str = "write \"port\", \"http:/PATH\", \"log:REGEX\" or \"cmd:SHELL\"; \
                     a port of its own goes after the colon: \"port:8000\", \"http:8000/health\"";

pub(super) fn parse(text: &str, names: &Names<'_>) -> Result<Ready, Error> {
    let refusal = || Error::usage(format!("{} is no value for ready", quoted(text))).hint(FORMS);
    let (kind, rest) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
    let listens = |port: &str, path| {
        let port = match port.trim() {
            "" | "${port}" => Part::OwnPort.into(),
            number => {
                Template::text(number.parse::<std::num::NonZeroU16>().map_err(|_| refusal())?)
            }
        };
        Ok(Ready::Listens { address: Part::OwnAddress.into(), port, path })
    };
    match (kind.trim().to_ascii_lowercase().as_str(), rest.trim_start()) {
        ("port", port) => listens(port, None),
        // A whole URL names a host, which the check would not use.
        ("http", target) if !target.starts_with("//") => {
            let (port, path) = target.split_once('/').unwrap_or((target, ""));
            // It goes into a request as it is.
            if !path.chars().all(|it| it.is_ascii_graphic()) {
                return Err(refusal().hint("write spaces and other such characters as %20"));
            }
            listens(port, Some(names.template(&format!("/{path}"))?))
        }
        ("log", pattern) if !pattern.is_empty() => {
            let pattern = names.template(pattern)?;
            let text =
                |part: &Part| if let Part::Text(text) = part { text.clone() } else { "0".into() };
            Progress::parse(&pattern.parts().iter().map(text).collect::<String>()).map_err(
                |problem| refusal().hint(format!("expected a regular expression: {problem}")),
            )?;
            Ok(Ready::Log(pattern))
        }
        ("cmd", commands) if !commands.is_empty() => Ok(Ready::Command(names.template(commands)?)),
        _ => Err(refusal()),
    }
}

/// Whether the check of `command` connects to the port that is found for it.
pub(super) fn uses_own_port(command: &Command) -> bool {
    matches!(&command.ready, Some((Ready::Listens { port, .. }, _)) if port.literal().is_none())
}
