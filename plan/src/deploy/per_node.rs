//! The two forms with one `server_cmd` for each node: the original one, and internal DP, which has
//! `envs`.

use std::time::Duration;

use launch_cluster::text::quoted;

use super::context::{Assignment, Context};
use super::fields::{Field, Fields};
use super::form::Form;
use super::groups::Groups;
use super::problem::Result;
use super::references::{Token, tokens};
use super::service::{Proxy, RankTable, Server, ServerRole, Service, parse_port, set_network};
use super::words;
use crate::roles::{Part, Template, Variables};

const DEFAULT_PORT: u16 = 8080;
const TOOLKIT_LIBRARIES: &str = "/usr/local/Ascend/ascend-toolkit/latest/python/site-packages";

/// `disaggregated_prefill`, when it is on.
struct Disaggregation<'a> {
    groups: Groups<'a>,
    first_decoder: usize,
    table_path: Option<&'a str>,
    writes_table: bool,
}

pub(super) fn read(root: &mut Fields<'_>, form: Form, context: &mut Context) -> Result<Service> {
    let deployment = root.required("deployment")?;
    let entries = deployment.per_node(context.nodes)?;
    let split = match root.optional("disaggregated_prefill") {
        Some(field) => disaggregation(&field, form, context)?,
        None => None,
    };
    let port_field = root.optional("server_port");
    let server_port = port_field.as_ref().map(Field::port).transpose()?;
    let mut common = root.optional("env_common");
    if form != Form::Original {
        context.warn_if_unmerged(common.take());
    }

    let mut nodes = Vec::new();
    for (node, entry) in entries.iter().enumerate() {
        let mut fields = entry.map()?;
        if form != Form::Original && !fields.has("envs") {
            return Err(entry
                .problem("has no `envs`, but another node has")
                .hint("give every node `envs`, with `<<: *env_common` for the shared variables"));
        }
        let envs = fields.optional("envs");
        let assignments = context.assignments(envs.as_ref().or(common.as_ref()))?;
        let (role, master) = match &split {
            None => (ServerRole::Combined, 0),
            Some(split) if node < split.first_decoder => (ServerRole::Prefill, 0),
            Some(split) => (ServerRole::Decode, split.first_decoder),
        };
        let mut env = variables(&assignments, context)?;
        set_network(&mut env, node, master);
        if form == Form::Original {
            add_original_variables(&mut env, split.as_ref().and_then(|split| split.table_path));
        }

        let command = fields.required("server_cmd")?;
        let argv = words::split(&command, &env, &mut context.budget, &mut context.warnings)?;
        let port = server_port.or(variable_port(&env, &assignments)?).unwrap_or(DEFAULT_PORT);
        let server = Server::new(role, argv, env, port, &command, &mut context.warnings)?;
        if let (Some(field), Some(used)) = (&port_field, server.port.filter(|used| *used != port)) {
            field.warn(
                &mut context.warnings,
                format_args!("is overridden by `--port {used}` in a command"),
            );
        }
        nodes.push(vec![server]);
        fields.finish(&mut context.warnings);
    }
    if nodes.iter().flatten().all(|server| server.port.is_none()) {
        return Err(deployment
            .problem("has only headless nodes, so nothing would take requests")
            .hint("remove `--headless` from the first node's command"));
    }

    let health_timeout = Duration::from_secs(match (form, &split) {
        (Form::Original, None) => 2000,
        (Form::Original, Some(_)) => 7200,
        _ => 2800,
    });
    let Some(split) = split else {
        return Ok(Service { nodes, proxy: None, rank_table: None, health_timeout });
    };
    let proxy = Some(proxy(&split.groups, &nodes, form, health_timeout)?);
    let rank_table = split.table_path.filter(|_| split.writes_table).map(|path| RankTable {
        path: path.to_owned(),
        npu_per_node: context.npu_per_node as usize,
        first_decoder: split.first_decoder,
    });
    Ok(Service { nodes, proxy, rank_table, health_timeout })
}

fn disaggregation<'a>(
    field: &Field<'a>,
    form: Form,
    context: &mut Context,
) -> Result<Option<Disaggregation<'a>>> {
    if field.boolean().is_ok_and(|on| !on) {
        return Ok(None);
    }
    let mut fields = field.map()?;
    let enabled = fields.optional("enabled").map(|enabled| enabled.boolean()).transpose()?;
    if enabled == Some(false) || fields.all().next().is_none() {
        return Ok(None);
    }
    let prefillers = fields.required("prefiller_host_index")?;
    let groups = Groups::read(prefillers, fields.required("decoder_host_index")?, context.nodes)?;
    let first_decoder = groups.first_decoder()?;

    let mut generator = fields.optional("ranktable_gen_path");
    let mut path = fields.optional("ranktable_path");
    if form != Form::Original {
        for field in [generator.take(), path.take()].into_iter().flatten() {
            field.warn(&mut context.warnings, "is ignored: a file with `envs` has no rank table");
        }
    }
    if let (Some(generator), None) = (&generator, &path) {
        return Err(generator
            .problem("needs `ranktable_path`")
            .hint("add the path at which each node gets the rank table"));
    }
    let writes_table = generator.as_ref().map(Field::text).transpose()?.is_some();
    let table_path = path.as_ref().map(Field::text).transpose()?;
    fields.finish(&mut context.warnings);
    Ok(Some(Disaggregation { groups, first_decoder, table_path, writes_table }))
}

fn variables(assignments: &[Assignment<'_>], context: &mut Context) -> Result<Variables> {
    let mut env = Variables::default();
    for Assignment { name, value, field } in assignments {
        context.budget.charge(name.len() + value.len() + size_of::<Part>(), field.line)?;
        if let Some(chosen) = context.overrides.get(*name) {
            env.set(name, chosen.clone());
            continue;
        }
        for token in tokens(value) {
            if let Token::Reference { typed, .. } = token {
                let typed = quoted(typed);
                let name = quoted(name);
                let message = format!("{typed} in {name} stays as typed: values are not expanded");
                context.warnings.add(field.line, message);
            }
        }
        env.set(name, Template::text(value));
    }
    Ok(env)
}

fn add_original_variables(env: &mut Variables, table_path: Option<&str>) {
    const LIBRARIES: &str = "LD_LIBRARY_PATH";
    let mut libraries = Template::text(TOOLKIT_LIBRARIES);
    match env.get(LIBRARIES).map(Template::literal) {
        Some(Some("")) => {}
        Some(Some(own)) => libraries.push_str(&format!(":{own}")),
        _ => libraries.append(&Part::Inherited { name: LIBRARIES.into(), separator: ":" }.into()),
    }
    env.set(LIBRARIES, libraries);

    if let Some(path) = table_path {
        // The host writes a path under `~/` to its home folder, so the server must look there.
        let in_home = path.strip_prefix('~').filter(|rest| rest.starts_with('/'));
        let mut value = in_home.map(|_| Template::inherited("HOME")).unwrap_or_default();
        value.push_str(in_home.unwrap_or(path));
        env.set("DISAGGREGATED_PREFILL_RANK_TABLE_PATH", value);
    }
}

fn variable_port(env: &Variables, assignments: &[Assignment<'_>]) -> Result<Option<u16>> {
    const NAME: &str = "SERVER_PORT";
    let text = env.get(NAME).and_then(Template::literal);
    let assignment = assignments.iter().find(|assignment| assignment.name == NAME);
    let Some((text, Assignment { field, .. })) = text.zip(assignment) else { return Ok(None) };
    parse_port(text).map(Some).ok_or_else(|| {
        field.problem(format_args!("must be a port from 1 to 65535, but is {}", quoted(text)))
    })
}

fn proxy(
    groups: &Groups<'_>,
    nodes: &[Vec<Server>],
    form: Form,
    health_timeout: Duration,
) -> Result<Proxy> {
    let env = nodes.iter().flatten().next().map(|server| server.env.clone()).unwrap_or_default();
    let own_script = env.get("DISAGGREGATED_PREFILL_PROXY_SCRIPT").and_then(Template::literal);
    let script = match own_script {
        Some(script) if !script.is_empty() => script.to_owned(),
        _ if form == Form::Original => Proxy::layerwise_script(),
        _ => Proxy::plain_script(),
    };
    let prefillers = groups.prefillers.targets(nodes)?;
    let decoders = groups.decoders.targets(nodes)?;
    Ok(Proxy { script, env, port: None, prefillers, decoders, health_timeout })
}
