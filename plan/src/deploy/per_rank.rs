//! The external DP form, in which a node runs one server for each of its data-parallel ranks.

use std::time::Duration;

use launch_cluster::text::quoted;
use launch_runner_core::limits::MAX_RANKS;

use super::context::{Assignment, Context};
use super::fields::{Field, Fields};
use super::groups::Groups;
use super::problem::{Problem, Result, Warnings};
use super::references::{Token, shell_form, tokens};
use super::service::{Proxy, Server, ServerRole, Service, set_network};
use crate::roles::{Part, Template, Variables};

const PROXY_PORT: u16 = 1999;
const MAX_NUMBER: u32 = MAX_RANKS as u32;

/// One entry of `config`.
struct NodeConfig {
    port_start: u16,
    dp_rank_start: u32,
    servers: u16,
    devices_per_server: u32,
    /// What `${NAME}` may name on all the node's servers.
    placeholders: Variables,
}

pub(super) fn read(root: &mut Fields<'_>, context: &mut Context) -> Result<Service> {
    let (groups, roles) = routing(&root.required("routing")?, context)?;
    let configs = root.required("config")?.per_node(context.nodes)?;
    let templates = root.required("templates")?.per_node(context.nodes)?;
    context.warn_if_unmerged(root.optional("env_common"));

    let mut nodes = Vec::new();
    for (node, ((entry, template), role)) in configs.iter().zip(&templates).zip(roles).enumerate() {
        let config = config(entry, node, context)?;
        nodes.push(servers(template, node, role, config, context)?);
    }

    let mut env = Variables::default();
    set_network(&mut env, 0, 0);
    let proxy = Proxy {
        script: Proxy::plain_script(),
        env,
        port: Some(PROXY_PORT),
        prefillers: groups.prefillers.targets(&nodes)?,
        decoders: groups.decoders.targets(&nodes)?,
        health_timeout: Duration::from_secs(300),
    };
    Ok(Service {
        nodes,
        proxy: Some(proxy),
        rank_table: None,
        health_timeout: Duration::from_secs(3600),
    })
}

fn routing<'a>(field: &Field<'a>, context: &mut Context) -> Result<(Groups<'a>, Vec<ServerRole>)> {
    let mut fields = field.map()?;
    let kind = fields.required("type")?;
    if !kind.text()?.eq_ignore_ascii_case("disaggregated_prefill") {
        return Err(kind.expected("`disaggregated_prefill`"));
    }
    let field = fields.required("groups")?;
    let mut lists = field.map()?;
    let groups =
        Groups::read(lists.required("prefiller")?, lists.required("decoder")?, context.nodes)?;
    let role = |(node, role): (usize, &Option<ServerRole>)| {
        role.ok_or_else(|| {
            field.problem(format_args!("leaves out node {node}")).hint("put each node in one group")
        })
    };
    let roles = groups.listed.iter().enumerate().map(role).collect::<Result<_>>()?;
    lists.finish(&mut context.warnings);
    fields.finish(&mut context.warnings);
    Ok((groups, roles))
}

fn config(entry: &Field<'_>, node: usize, context: &mut Context) -> Result<NodeConfig> {
    let mut fields = entry.map()?;
    check_node_index(&mut fields, node)?;
    let mut placeholders = Variables::default();
    placeholders.set("LOCAL_IP", Part::Address(node).into());
    placeholders.set("MASTER_IP", Part::Address(0).into());
    placeholders.set("LWS_WORKER_INDEX", Template::text(node));
    let address = fields.required("dp_address")?;
    let address = expand(address.text()?, &address, &placeholders, context, |_| None)?;
    placeholders.set("DP_ADDRESS", address);
    placeholders.set("MODEL", Template::text(&context.model));
    placeholders.set("NODE_INDEX", Template::text(node));
    placeholders.set("CONFIG_INDEX", Template::text(node));
    let port_start = fields.required("port_start")?.port()?;
    placeholders.set("PORT_START", Template::text(port_start));
    placeholders.set("DP_RPC_PORT", Template::text(fields.required("dp_rpc_port")?.port()?));

    let mut number = |key: &'static str, least: u32| {
        let number =
            fields.optional(key).map_or(Ok(least), |field| field.integer(least..=MAX_NUMBER))?;
        placeholders.set(&key.to_ascii_uppercase(), Template::text(number));
        Ok::<_, Problem>(number)
    };
    let dp_rank_start = number("dp_rank_start", 0)?;
    let dp_size = number("dp_size", 1)?;
    let local = number("dp_size_local", 1)?;
    let mut devices_per_server = 1_u32;
    for key in ["tp_size", "cp_size", "sp_size", "pp_size"] {
        devices_per_server = devices_per_server.saturating_mul(number(key, 1)?);
    }
    fields.finish(&mut context.warnings);

    if dp_rank_start + local > dp_size {
        let last = dp_rank_start + local - 1;
        return Err(entry
            .problem(format_args!("has DP ranks up to {last}, but `dp_size` is {dp_size}"))
            .hint("`dp_rank_start` plus `dp_size_local` must not exceed `dp_size`"));
    }
    let devices = devices_per_server.saturating_mul(local);
    let present = context.npu_per_node;
    if devices > present {
        return Err(entry
            .problem(format_args!("needs {devices} NPUs, but `npu_per_node` is {present}"))
            .hint(
                "a node needs `dp_size_local` times the product of its tp, cp, sp and pp sizes",
            ));
    }
    let servers =
        u16::try_from(local).ok().filter(|count| port_start.checked_add(count - 1).is_some());
    let servers = servers.ok_or_else(|| entry.problem("needs ports past 65535"))?;
    Ok(NodeConfig { port_start, dp_rank_start, servers, devices_per_server, placeholders })
}

fn check_node_index(fields: &mut Fields<'_>, node: usize) -> Result<()> {
    match fields.optional("node_index") {
        Some(field) if field.integer(0..=MAX_NUMBER)? as usize != node => {
            Err(field.expected(&node.to_string()).hint("list the nodes in order, from 0"))
        }
        _ => Ok(()),
    }
}

fn servers(
    template: &Field<'_>,
    node: usize,
    role: ServerRole,
    config: NodeConfig,
    context: &mut Context,
) -> Result<Vec<Server>> {
    let mut fields = template.map()?;
    check_node_index(&mut fields, node)?;
    let assignments = context.assignments(fields.optional("envs").as_ref())?;
    let command = fields.required("server_cmd_template")?;
    let arguments = arguments(&command, &mut context.warnings)?;
    fields.finish(&mut context.warnings);

    let NodeConfig { port_start, dp_rank_start, devices_per_server, mut placeholders, .. } = config;
    let mut servers = Vec::new();
    for local_rank in 0..config.servers {
        let port = port_start + local_rank;
        let first = u32::from(local_rank) * devices_per_server;
        let devices = first..first + devices_per_server;
        placeholders.set("PORT", Template::text(port));
        placeholders.set("LOCAL_RANK", Template::text(local_rank));
        placeholders.set("DP_RANK", Template::text(dp_rank_start + u32::from(local_rank)));
        placeholders.set("VISIBLE_DEVICES", Part::Devices(devices.clone()).into());
        // This is the memory that every server takes, however short its template is.
        context.budget.charge(1024 + context.model.len() + 8 * devices.len(), command.line)?;

        let env = variables(&assignments, node, &placeholders, context)?;
        let mut argv = ["vllm", "serve", &context.model].map(Template::text).to_vec();
        for (text, field) in &arguments {
            argv.push(expand(text, field, &placeholders, context, |name| env.get(name).cloned())?);
        }
        let server = Server::new(role, argv, env, port, &command, &mut context.warnings)?;
        let previous = servers.last().and_then(|previous: &Server| previous.port);
        if let Some(port) = server.port.filter(|port| previous == Some(*port)) {
            return Err(command
                .problem(format_args!("gives port {port} to several servers of one node"))
                .hint("write `${PORT}` after `--port`"));
        }
        servers.push(server);
    }
    Ok(servers)
}

fn arguments<'a>(command: &Field<'a>, warnings: &mut Warnings) -> Result<Vec<(String, Field<'a>)>> {
    command.list()?.into_iter().map(|item| Ok((item.value(warnings)?, item))).collect()
}

fn variables(
    assignments: &[Assignment<'_>],
    node: usize,
    placeholders: &Variables,
    context: &mut Context,
) -> Result<Variables> {
    let mut env = Variables::default();
    // The network variables are set first so that values can refer to them, and again last so that
    // the file cannot override them.
    set_network(&mut env, node, 0);
    for Assignment { name, value, field } in assignments {
        context.budget.charge(2 * name.len(), field.line)?;
        let earlier =
            |name: &str| env.get(name).cloned().or_else(|| Some(Template::inherited(name)));
        let value = match context.overrides.get(*name) {
            Some(chosen) => chosen.clone(),
            None => expand(value, field, placeholders, context, earlier)?,
        };
        env.set(name, value);
    }
    set_network(&mut env, node, 0);
    Ok(env)
}

/// Replaces each `${NAME}` from `placeholders` and each `$NAME` from `variable`.
fn expand(
    text: &str,
    field: &Field<'_>,
    placeholders: &Variables,
    context: &mut Context,
    variable: impl Fn(&str) -> Option<Template>,
) -> Result<Template> {
    let unknown_placeholder = |typed: &str| {
        let known: Vec<_> = placeholders.iter().map(|(name, _)| name).collect();
        field.problem(format_args!("has {}, which is not a placeholder here", quoted(typed))).hint(
            format!(
                "`${{...}}` takes NODE_n_IP, {}; write a variable as `$NAME`",
                known.join(", ")
            ),
        )
    };
    let mut expanded = Template::default();
    for token in tokens(text) {
        let value = match token {
            Token::Text(text) => match shell_form(text) {
                Some(typed) => return Err(unknown_placeholder(typed)),
                None => Template::text(text),
            },
            Token::Reference { name, typed } if typed.starts_with("${") => match node_of(name) {
                Some(node) if node < context.nodes => Part::Address(node).into(),
                Some(_) => {
                    let nodes = context.nodes;
                    return Err(
                        field.problem(format_args!("has `{typed}`, but `num_nodes` is {nodes}"))
                    );
                }
                None => {
                    placeholders.get(name).cloned().ok_or_else(|| unknown_placeholder(typed))?
                }
            },
            Token::Reference { name, typed } if name.starts_with(|c: char| c.is_ascii_digit()) => {
                Template::text(typed)
            }
            Token::Reference { name, typed } => variable(name).ok_or_else(|| {
                let hint = match placeholders.get(name) {
                    Some(_) => format!("write `${{{name}}}`"),
                    None => "arguments take the variables of their node's `envs`".to_owned(),
                };
                field.problem(format_args!("has {}, which is not set", quoted(typed))).hint(hint)
            })?,
        };
        context.budget.append(&mut expanded, &value, field.line)?;
    }
    context.budget.charge(0, field.line)?;
    Ok(expanded)
}

/// The `n` of `NODE_n_IP`.
fn node_of(name: &str) -> Option<usize> {
    name.strip_prefix("NODE_")?.strip_suffix("_IP")?.parse().ok()
}
