//! Writes the manual's page about the command line, and checks that the manual has that text.

use std::path::Path;

use clap::{Arg, Command};

use super::{EXAMPLES, RUN, SUBCOMMANDS, USAGE, dialect_summaries};

const PAGE: &str = "../docs/reference/cli.md";
const REGENERATE: &str = "UPDATE_CLI_REFERENCE=1 cargo test -p launch-cli --bin launch reference";

const INTRODUCTION: &str = "\
Options go before the program. Everything after the program's name is passed to the program.
`launch -h` shows the common options, and `launch --help` shows them all. `launch --version` prints the version.

In the tables, `D` is a duration such as `30s` or `5m`, or a number of seconds. Defaults are in brackets.
A job's options can also come from [a settings file or a variable](settings.md).
";

/// Escapes what Markdown would misread in a table's cell. Code spans stay as they are.
fn cell(text: &str) -> String {
    let parts = text.split('`').enumerate().map(|(index, part)| match index % 2 {
        0 => part.replace('\\', r"\\").replace('<', r"\<").replace('*', r"\*").replace('$', r"\$"),
        _ => part.to_owned(),
    });
    parts.collect::<Vec<_>>().join("`").replace('|', r"\|")
}

/// The name and the description of an argument. Its command must have been built.
fn row(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let mut help = argument.get_help().unwrap().to_string();
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        let choices = Vec::from_iter(choices.iter().map(|it| format!("`{}`", it.get_name())));
        if !choices.is_empty() && !argument.is_hide_possible_values_set() {
            help += &format!(". One of {}", choices.join(", "));
        }
        for default in argument.get_default_values() {
            help += &format!(" [{}]", default.display());
        }
    }
    format!("| {} | {} |\n", cell(&format!("`{short}{argument}`")), cell(&help))
}

fn table<'a>(arguments: impl IntoIterator<Item = &'a Arg>) -> String {
    let rows: String = arguments.into_iter().map(row).collect();
    format!("| Argument | Meaning |\n|-|-|\n{rows}")
}

/// The arguments that the help shows, but for `--help` itself.
fn arguments(mut command: Command) -> Vec<Arg> {
    command.build();
    let is_listed = |argument: &&Arg| !argument.is_hide_set() && argument.get_id() != "help";
    command.get_arguments().filter(is_listed).cloned().collect()
}

fn commands_table() -> String {
    let mut text = "| Command | What it does |\n|-|-|\n".to_owned();
    for sub in SUBCOMMANDS {
        let anchor = sub.name.replace(' ', "-");
        text += &format!("| [`launch {}`](#launch-{anchor}) | {} |\n", sub.name, cell(sub.about));
    }
    for (name, about) in dialect_summaries() {
        text += &format!("| `launch {name}` | {} |\n", cell(&about));
    }
    text + "\nThe commands with no link take [another launcher's arguments](../guides/migrating.md).\n"
}

fn page() -> String {
    let unindented = |text: &str| Vec::from_iter(text.trim().lines().map(str::trim)).join("\n");
    let mut text = format!(
        "<!-- This page is generated. To update it, run: {REGENERATE} -->\n\n\
         # The command line\n\n```text\n{}\n\n{}\n```\n\n{INTRODUCTION}\n\
         ## Commands\n\n{}\n## `launch run`\n\n{}.\n",
        unindented(USAGE),
        unindented(EXAMPLES),
        commands_table(),
        RUN.about,
    );
    let of_run = arguments(RUN.command());
    for group in of_run.chunk_by(|a, b| a.get_help_heading() == b.get_help_heading()) {
        if let Some(heading) = group[0].get_help_heading() {
            text += &format!("\n### {heading}\n");
        }
        text += &format!("\n{}", table(group));
    }

    for sub in SUBCOMMANDS.iter().filter(|sub| sub.name != RUN.name) {
        let usage = sub.command().render_usage().to_string().replace("Usage: ", "");
        text += &format!("\n## `launch {}`\n\n{}.\n\n```text\n{usage}\n```\n", sub.name, sub.about);
        let is_of_run = |argument: &Arg| of_run.iter().any(|it| row(it) == row(argument));
        let (shared, own): (Vec<_>, Vec<_>) = arguments(sub.command())
            .into_iter()
            .partition(|it| it.get_help_heading().is_some() && is_of_run(it));
        text += &format!("\n{}", table(&own));
        if !shared.is_empty() {
            let names = shared.iter().map(|it| format!("`--{}`", it.get_long().unwrap()));
            let names = Vec::from_iter(names).join(", ");
            text += &format!(
                "\nIt also takes these options of [`launch run`](#launch-run): {names}.\n"
            );
        }
    }
    text
}

#[test]
fn the_manual_has_the_current_command_line() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(PAGE);
    if std::env::var_os("UPDATE_CLI_REFERENCE").is_some() {
        std::fs::write(&path, page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).is_ok_and(|stored| stored == page()),
        "docs/reference/cli.md is out of date: run `{REGENERATE}`"
    );
}
