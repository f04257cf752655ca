//! The state that the readers of all three forms share.

use std::collections::HashMap;

use launch_runner_core::env::{Edit, Edits};

use super::fields::Field;
use super::problem::{Result, Warnings};
use super::references::Budget;
use crate::roles::Template;

pub(super) struct Context {
    pub model: String,
    pub nodes: usize,
    pub npu_per_node: u32,
    pub warnings: Warnings,
    pub budget: Budget,
    /// The variables that the user set with flags. These values replace the file's.
    pub overrides: HashMap<String, Template>,
}

/// One line of `env_common` or `envs`.
pub(super) struct Assignment<'a> {
    pub name: &'a str,
    pub value: String,
    pub field: Field<'a>,
}

impl Context {
    pub fn assignments<'a>(&mut self, field: Option<&Field<'a>>) -> Result<Vec<Assignment<'a>>> {
        let Some(field) = field else { return Ok(Vec::new()) };
        let mut assignments = Vec::new();
        for (name, field) in field.map()?.all() {
            if name.is_empty() || name.contains(|c: char| c == '=' || c.is_whitespace()) {
                return Err(field
                    .problem("is not the name of a variable")
                    .hint("write `NAME: value`"));
            }
            let value = field.value(&mut self.warnings)?;
            assignments.push(Assignment { name, value, field });
        }
        Ok(assignments)
    }

    /// In the forms with `envs`, `env_common` applies only to the nodes that merge it.
    pub fn warn_if_unmerged(&mut self, common: Option<Field<'_>>) {
        if let Some(common) = common.filter(|common| !common.node.anchored) {
            let message = "is ignored where nodes have `envs`: \
                          mark it `&env_common` and add `<<: *env_common` to each `envs`";
            common.warn(&mut self.warnings, message);
        }
    }
}

pub(super) fn overrides(env: &Edits) -> HashMap<String, Template> {
    let value = |name: &str, edit: &Edit| match edit {
        Edit::Set(value) => {
            value.to_str().map_or_else(|| Template::inherited(name), Template::text)
        }
        // Only the host can expand this value, so it is asked to report it.
        _ => Template::inherited(name),
    };
    let wins = env.iter().filter(|(_, edit)| !matches!(edit, Edit::Fill(_)));
    wins.map(|(name, edit)| (name.to_owned(), value(name, edit))).collect()
}
