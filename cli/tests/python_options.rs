//! Writes the options of `launch run` as Python types, and checks that the module has that text.
#![cfg(test)]

use std::path::Path;

use clap::{Arg, ArgAction, Args, Command};
use launch_plan::options::{ClusterOptions, EnvironmentOptions, RunOptions};

const FILE: &str = "../python/ranklaunch/_options.py";
const UPDATE: &str = "UPDATE_PYTHON_OPTIONS";

const HEADER: &str = r#""""The long options of `launch`. This file is generated from their definitions:

UPDATE_PYTHON_OPTIONS=1 cargo test -p launch-cli --test python_options
"""

from __future__ import annotations

from datetime import timedelta
from os import PathLike
from typing import Literal, Mapping, Sequence, TypedDict


class Options(TypedDict, total=False):
    """The keyword arguments of `run`, `start` and `map`. None is the same as leaving one out."""

"#;

fn options<T: Args>() -> Vec<Arg> {
    let command = T::augment_args(Command::new("launch"));
    let is_shown = |option: &&Arg| option.get_long().is_some() && !option.is_hide_set();
    let mut options: Vec<_> = command.get_arguments().filter(is_shown).cloned().collect();
    options.sort_by_key(keyword);
    options
}

fn keyword(option: &Arg) -> String {
    option.get_long().unwrap().replace('-', "_")
}

/// How the module turns a value into flags, and the value's type.
fn kind_and_type(option: &Arg) -> (&'static str, String) {
    let choices = option.get_possible_values();
    let choices = Vec::from_iter(choices.iter().map(|it| format!("{:?}", it.get_name())));
    let value = option.get_value_names().map_or("", |names| names[0].as_str());
    let (kind, annotation) = match (option.get_action(), value) {
        (ArgAction::SetTrue, _) => ("switch", "bool"),
        (ArgAction::Count, _) => ("switch", "int"),
        _ if !choices.is_empty() => return ("one", format!("Literal[{}]", choices.join(", "))),
        (_, "K=V") => ("variables", "Mapping[str, str | PathLike[str] | float]"),
        (_, "STR" | "COMMAND") => ("words", "str | Sequence[str]"),
        (_, "RANKS" | "CODES") => ("list", "int | str | Sequence[int | str]"),
        (_, "N|MIN:MAX") => ("range", "int | str | tuple[int, int]"),
        (_, "N") => ("one", "int"),
        (_, "N|auto" | "RANK" | "ADDR:PORT") => ("one", "int | str"),
        (_, "D" | "D|auto") => ("one", "float | str | timedelta"),
        (_, "FILE" | "DIR" | "PATH") => ("one", "str | PathLike[str]"),
        _ => ("one", "str"),
    };
    match (kind, option.get_action()) {
        ("one", ArgAction::Append) => ("many", format!("{annotation} | Sequence[{annotation}]")),
        _ => (kind, annotation.to_owned()),
    }
}

fn generate() -> String {
    let mut text = HEADER.to_owned();
    for option in options::<RunOptions>() {
        let help = option.get_help().unwrap().to_string().replace('\\', r"\\").replace('"', "\\\"");
        let (name, annotation) = (keyword(&option), kind_and_type(&option).1);
        text += &format!("    {name}: {annotation} | None\n    \"\"\"{help}\"\"\"\n");
    }
    text += "\n\nKINDS = {\n";
    for option in options::<RunOptions>() {
        text += &format!("    {:?}: {:?},\n", keyword(&option), kind_and_type(&option).0);
    }
    text += "}\n";
    for (name, group) in
        [("HOSTS", options::<ClusterOptions>()), ("ENVIRONMENT", options::<EnvironmentOptions>())]
    {
        let lines = Vec::from_iter(group.iter().map(|it| format!("    {:?},\n", keyword(it))));
        text += &format!("\n{name} = {{\n{}}}\n", lines.concat());
    }
    text
}

#[test]
fn the_module_has_every_option() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(FILE);
    if std::env::var_os(UPDATE).is_some() {
        std::fs::write(&path, generate()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == generate(),
        "the options have changed: run `{UPDATE}=1 cargo test -p launch-cli --test python_options`"
    );
}
