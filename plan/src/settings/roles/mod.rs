//! The `[role.NAME]` tables of the settings file.

mod placeholders;
mod ready;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use launch_cluster::text::quoted;
use launch_frameworks::Framework;
use launch_runner_core::Error;
use launch_runner_core::role::OnFailure;
use toml::de::DeTable;

use self::placeholders::Names;
use self::values::Value;
use super::file::{KeyValue, SettingsFile, in_order, names_profiles};
use super::setting::{long, normalized, option_or_alias};
use crate::Program;
use crate::options::values::{self as parse, positive_duration};
use crate::roles::{Command, Field, Part, Role, SlotsTaken, depths};
use crate::suggest::nearest;
use crate::values::host_count;

const MAX_ROLES: usize = 64;
const MAX_NAME_LENGTH: usize = 64;
const READY_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const KEYS: [&str; 19] = [
    "after",
    "beside",
    "command",
    "cwd",
    "env",
    "framework",
    "module",
    "nproc-per-node",
    "num-nodes",
    "on-failure",
    "python",
    "ready",
    "ready-timeout",
    "replicas",
    "service",
    "setup",
    "slots-per-node",
    "store",
    "warm",
];

/// Gives the frameworks that a name stands for.
pub(crate) type FrameworkChooser<'a> = &'a dyn Fn(&str) -> Result<Vec<Arc<dyn Framework>>, Error>;

/// A role's table at the top of the file, and then in the chosen profile.
struct Definition<'a, 'i> {
    name: &'a str,
    location: String,
    tables: Vec<&'a DeTable<'i>>,
}

pub(super) fn names_roles(key: &str) -> bool {
    key.eq_ignore_ascii_case("role") || key.eq_ignore_ascii_case("roles")
}

/// The roles in the order of the file. A profile's keys replace those of the same role above it.
pub(super) fn read(
    file: &SettingsFile<'_>,
    profile: Option<&str>,
    framework: FrameworkChooser<'_>,
) -> Result<Vec<Role>, Error> {
    let top = file.parse()?;
    let definitions = definitions(file, top.get_ref(), profile)?;
    let names = Names(definitions.iter().map(|definition| definition.name).collect());
    let keys = definitions.iter().map(|it| Keys::of(it, file)).collect::<Result<Vec<_>, _>>()?;
    let roles = definitions.iter().zip(&keys).map(|(it, keys)| role(it, keys, &names, framework));
    let roles: Vec<_> = roles.collect::<Result<_, _>>()?;
    check_relations(&roles, &keys)?;
    Ok(roles)
}

fn definitions<'a, 'i>(
    file: &SettingsFile<'_>,
    top: &'a DeTable<'i>,
    profile: Option<&str>,
) -> Result<Vec<Definition<'a, 'i>>, Error> {
    let profiles = top.iter().filter(|(key, _)| names_profiles(key.get_ref()));
    let profiles = profiles.filter_map(|(_, all)| all.get_ref().as_table()).flatten();
    let chosen = profiles.filter(|(name, _)| Some(&**name.get_ref()) == profile);
    let layers = [top].into_iter().chain(chosen.filter_map(|(_, it)| it.get_ref().as_table()));
    let mut definitions: Vec<Definition> = Vec::new();
    for layer in layers {
        let mut named = Vec::new();
        for (key, all) in layer.iter().filter(|(key, _)| names_roles(key.get_ref())) {
            let table = all.get_ref().as_table().ok_or_else(|| needs_name(file, (key, all)))?;
            named.extend(in_order(table));
        }
        named.sort_by_key(|(name, _)| name.span().start);
        for (key, value) in named {
            let table = value.get_ref().as_table().ok_or_else(|| needs_name(file, (key, value)))?;
            let (name, location) = (&**key.get_ref(), file.location(key.span()));
            if let Some(known) = definitions.iter_mut().find(|known| known.name == name) {
                known.tables.push(table);
            } else {
                check_name(name, definitions.len()).map_err(|error| error.at(&location))?;
                definitions.push(Definition { name, location, tables: vec![table] });
            }
        }
    }
    Ok(definitions)
}

fn needs_name(file: &SettingsFile<'_>, (key, _): KeyValue<'_, '_>) -> Error {
    Error::usage("a role needs a name")
        .at(file.location(key.span()))
        .hint("start it with a line such as [role.trainer]")
}

/// A name becomes part of labels, of paths and of `--show`.
fn check_name(name: &str, roles_before: usize) -> Result<(), Error> {
    if roles_before >= MAX_ROLES {
        return Err(Error::usage(format!("more than the limit of {MAX_ROLES} roles"))
            .hint("run several copies of one program with `replicas`"));
    }
    if !parse::is_role_name(name) || name.len() > MAX_NAME_LENGTH {
        return Err(Error::usage(format!("{} cannot be the name of a role", quoted(name))).hint(format!(
            "use up to {MAX_NAME_LENGTH} letters, digits, - and _, with a letter first, and neither `all` nor `none`"
        )));
    }
    Ok(())
}

/// One role's values, by the usual spelling of their keys.
struct Keys<'a, 'i>(HashMap<&'static str, Vec<Value<'a, 'i>>>);

impl<'a, 'i> Keys<'a, 'i> {
    fn of(definition: &Definition<'a, 'i>, file: &'a SettingsFile<'a>) -> Result<Self, Error> {
        let mut keys: HashMap<_, Vec<_>> = HashMap::new();
        for table in &definition.tables {
            let mut seen = Vec::new();
            for (typed, value) in in_order(table) {
                let location = file.location(typed.span());
                let key = known_key(typed.get_ref()).map_err(|error| error.at(&location))?;
                if seen.contains(&key) {
                    let error = Error::usage(format!("{key} is given twice")).at(location);
                    return Err(error.hint("remove one of the two"));
                }
                seen.push(key);
                keys.entry(key).or_default().push(Value { file, key, location, value });
            }
        }
        Ok(Self(keys))
    }

    fn get(&self, key: &str) -> Option<&Value<'a, 'i>> {
        self.0.get(key)?.last()
    }

    fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a, 'i>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get(key)
            .map(|value| read(value).map_err(|error| error.at(&value.location)))
            .transpose()
    }

    /// `error` at the line of `key`.
    fn locate(&self, key: &str, error: Error) -> Error {
        self.get(key).into_iter().fold(error, |error, value| error.at(&value.location))
    }
}

fn known_key(typed: &str) -> Result<&'static str, Error> {
    let option = option_or_alias(typed).map(long);
    let name = option.map_or_else(|| normalized(typed), str::to_owned);
    if let Some(key) = KEYS.into_iter().find(|key| *key == name) {
        return Ok(key);
    }
    let hint = match (option, nearest(&name, KEYS)) {
        (Some(_), _) => format!("{name} is for the whole job: move it above the first table"),
        (None, Some(key)) => format!("did you mean `{key}`?"),
        (None, None) => format!("a role's keys are {}", KEYS.join(", ")),
    };
    Err(Error::usage(format!("unknown key {} in a role", quoted(typed))).hint(hint))
}

fn role(
    definition: &Definition<'_, '_>,
    keys: &Keys<'_, '_>,
    names: &Names<'_>,
    framework: FrameworkChooser<'_>,
) -> Result<Role, Error> {
    let (name, location) = (definition.name.to_owned(), definition.location.clone());
    let mut role = Role { name, location, ..Role::default() };
    let (program, command) = command(&role, keys, names)?;
    role.commands.push(command);
    role.is_service = keys.read("service", Value::switch)?.unwrap_or(false);
    let after =
        keys.read("after", |it| it.list()?.iter().map(|name| names.find(name)).collect())?;
    role.after = after.unwrap_or_default();
    role.after.sort_unstable();
    role.after.dedup();
    role.on_failure = keys.read("on-failure", |it| it.parse(on_failure))?.unwrap_or_default();

    let count = |it: &Value| it.parse(|text| host_count(text, "a number from 1"));
    role.size.replicas = keys.read("replicas", count)?;
    role.size.hosts = keys.read("num-nodes", count)?;
    role.size.ranks = keys.read("nproc-per-node", |it| it.parse(ranks))?.flatten();
    role.size.slots = keys.read("slots-per-node", |it| it.parse(slots))?.unwrap_or_default();
    role.size.beside = keys.read("beside", |it| names.find(&it.text()?))?;

    let options = &mut role.options;
    options.program = program;
    options.cwd = keys.read("cwd", Value::path)?;
    options.python = keys.read("python", Value::text)?.map(Into::into);
    let setup = keys.read("setup", Value::list)?.into_iter().flatten();
    options.setup = parse::all_in_turn(setup.map(Into::into));
    options.frameworks = keys.read("framework", |it| framework(&it.parse(parse::framework)?))?;
    options.warm = keys.read("warm", Value::switch)?;
    options.store = keys.read("store", Value::switch)?;
    check_readiness(&role, keys)?;
    Ok(role)
}

fn command(
    role: &Role,
    keys: &Keys<'_, '_>,
    names: &Names<'_>,
) -> Result<(Program, Command), Error> {
    let is_module = keys.read("module", Value::switch)?.unwrap_or(false);
    let read_words = |value: &Value| {
        let words = value.words()?.into_iter().map(|word| names.template(&word));
        let mut words: Vec<_> = words.collect::<Result<_, _>>()?;
        let program = words.first().and_then(|it| it.literal()).filter(|it| !it.is_empty());
        let program = program.map(Into::into).ok_or_else(|| {
            Error::usage("a command must begin with a program")
                .hint("placeholders may stand only in its arguments")
        })?;
        words.remove(0);
        Ok((if is_module { Program::Module(program) } else { Program::classify(program) }, words))
    };
    let (program, words) = keys.read("command", read_words)?.ok_or_else(|| {
        Error::usage(format!("role {} has no command", role.name))
            .at(&role.location)
            .hint("add a line such as command = [\"train.py\", \"--lr\", \"0.1\"]")
    })?;
    let mut command = Command { name: role.name.clone(), words, ..Command::default() };
    // As at the top of the file, a profile adds to the variables.
    for env in keys.0.get("env").into_iter().flatten() {
        for (name, value, location) in env.variables()? {
            command.env.set(&name, names.template(&value).map_err(|error| error.at(location))?);
        }
    }
    let timeout = keys.read("ready-timeout", |it| it.parse(positive_duration))?;
    let ready = keys.read("ready", |it| ready::parse(&it.text()?, names))?;
    command.ready = ready.map(|ready| (ready, timeout.unwrap_or(READY_TIMEOUT)));
    Ok((program, command))
}

fn check_readiness(role: &Role, keys: &Keys<'_, '_>) -> Result<(), Error> {
    let (key, problem, hint) = match keys.get("ready") {
        None if keys.get("ready-timeout").is_some() => {
            ("ready-timeout", "ready-timeout needs `ready`", "add a line such as ready = \"port\"")
        }
        Some(_) if !role.is_service => (
            "ready",
            "only a service can be ready",
            "add service = true; the roles after any other role wait until it has exited 0",
        ),
        _ => return Ok(()),
    };
    Err(keys.locate(key, Error::usage(problem).hint(hint)))
}

/// Refuses what is wrong only in view of the other roles.
fn check_relations(roles: &[Role], keys: &[Keys<'_, '_>]) -> Result<(), Error> {
    if let Err(cycle) = depths(roles) {
        let names: Vec<_> = cycle.iter().map(|&role| roles[role].name.as_str()).collect();
        let error =
            Error::usage(format!("the roles wait for each other: {}", names.join(" after ")));
        return Err(
            keys[cycle[0]].locate("after", error.hint("remove one of these from its `after`"))
        );
    }
    for (index, (role, keys)) in roles.iter().zip(keys).enumerate() {
        let is_own_port =
            |part: &Part| [Part::OwnPort, Part::OfRole(index, Field::Port)].contains(part);
        if role.commands.iter().any(ready::uses_own_port) && !role.parts().any(is_own_port) {
            let error =
                Error::usage(format!("role {} is never told the port that is checked", role.name));
            let hint = "pass ${port} in its command or env, or name its own: \"port:8000\", \"http:8000/health\"";
            return Err(keys.locate("ready", error.hint(hint)));
        }
        let Some(other) = role.size.beside.map(|other| &roles[other]) else { continue };
        if other.size.beside.is_some() {
            let error = Error::usage(format!("role {} has no slots to run beside", other.name));
            return Err(
                keys.locate("beside", error.hint("name a role that has no `beside` itself"))
            );
        }
        if role.size.slots != SlotsTaken::OneForEachRank {
            let error = Error::usage("a role that runs beside another takes no slots");
            return Err(keys.locate("slots-per-node", error.hint("remove this line, or `beside`")));
        }
    }
    Ok(())
}

fn on_failure(text: &str) -> Result<OnFailure, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "job" => Ok(OnFailure::Job),
        "replica" => Ok(OnFailure::Replica),
        "ignore" => Ok(OnFailure::Ignore),
        _ => Err("expected job, replica or ignore".into()),
    }
}

/// `auto` is one for each slot, as it is without the key.
fn ranks(text: &str) -> Result<Option<u32>, String> {
    crate::values::slots(text)
        .map(|it| if let crate::Slots::Exactly(it) = it { Some(it) } else { None })
}

fn slots(text: &str) -> Result<SlotsTaken, String> {
    match ranks(text) {
        _ if text.trim().eq_ignore_ascii_case("all") => Ok(SlotsTaken::All),
        Ok(Some(slots)) => Ok(SlotsTaken::Exactly(slots)),
        _ => Err("expected a number from 1, or all".into()),
    }
}
