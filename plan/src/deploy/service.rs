//! A service as plain data: what every form of the file is read into.

use std::net::IpAddr;
use std::time::Duration;

use launch_cluster::text::quoted;

use super::fields::Field;
use super::problem::{Result, Warnings};
use crate::roles::{Part, Template, Variables};

/// Where vllm-ascend keeps its proxies, from the root of its checkout.
const EXAMPLES: &str = "examples/disaggregated_prefill_v1";

#[derive(Clone, Debug)]
pub(super) struct Service {
    /// Each node's servers.
    pub nodes: Vec<Vec<Server>>,
    pub proxy: Option<Proxy>,
    pub rank_table: Option<RankTable>,
    /// How long a server has to become healthy.
    pub health_timeout: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Server {
    pub role: ServerRole,
    pub argv: Vec<Template>,
    pub env: Variables,
    /// Where it serves HTTP. A headless server does not.
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServerRole {
    Combined,
    Prefill,
    Decode,
}

#[derive(Clone, Debug)]
pub(super) struct Proxy {
    pub script: String,
    pub env: Variables,
    /// The port to take if it is free.
    pub port: Option<u16>,
    /// A node and a port for each server that it sends requests to.
    pub prefillers: Vec<(usize, u16)>,
    pub decoders: Vec<(usize, u16)>,
    pub health_timeout: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct RankTable {
    pub path: String,
    pub npu_per_node: usize,
    pub first_decoder: usize,
}

impl ServerRole {
    /// The name of such a server in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Combined => "server",
            Self::Prefill => "prefiller",
            Self::Decode => "decoder",
        }
    }
}

impl Server {
    /// A server that listens on the `--port` of its command, else on `port`.
    pub fn new(
        role: ServerRole,
        argv: Vec<Template>,
        env: Variables,
        port: u16,
        command: &Field<'_>,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let mut server = Self { role, argv, env, port: None };
        if server.argv.iter().any(|word| word.literal() == Some("--headless")) {
            return Ok(server);
        }
        server.port = Some(match server.option("--port") {
            // A warning about the unexpanded variable has been given already.
            Some(text) if !text.contains('$') => parse_port(text).ok_or_else(|| {
                command.problem(format_args!(
                    "has {} after `--port`, which is not a port",
                    quoted(text)
                ))
            })?,
            Some(_) => port,
            None => {
                let is_vllm = server.argv.first().and_then(Template::literal) == Some("vllm");
                if is_vllm && port != 8000 {
                    let message =
                        format!("has no `--port`, but its health is checked on port {port}");
                    command.warn(warnings, message);
                }
                port
            }
        });
        Ok(server)
    }

    /// The address and the port that it serves HTTP on, if it runs on `node`.
    pub fn listens(&self, node: usize) -> Option<(Template, Template)> {
        let address = self.bound_to().map_or(Part::Address(node).into(), Template::text);
        Some((address, Template::text(self.port?)))
    }

    /// The one address that it listens on, where its command names one.
    fn bound_to(&self) -> Option<IpAddr> {
        match self.option("--host")? {
            "localhost" => Some(IpAddr::from([127, 0, 0, 1])),
            host => host.parse().ok().filter(|address: &IpAddr| !address.is_unspecified()),
        }
    }

    /// The value of the last `name VALUE` or `name=VALUE`.
    fn option(&self, name: &str) -> Option<&str> {
        self.argv.iter().enumerate().rev().find_map(|(index, word)| {
            match word.literal()?.strip_prefix(name)? {
                "" => self.argv.get(index + 1)?.literal(),
                rest => rest.strip_prefix('='),
            }
        })
    }
}

impl Proxy {
    pub fn layerwise_script() -> String {
        format!("{EXAMPLES}/load_balance_proxy_layerwise_server_example.py")
    }

    pub fn plain_script() -> String {
        format!("{EXAMPLES}/load_balance_proxy_server_example.py")
    }
}

pub(super) fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0)
}

/// Sets the variables that tell `node` its address, its interface and its group's `master`.
pub(super) fn set_network(env: &mut Variables, node: usize, master: usize) {
    for name in ["HCCL_IF_IP", "LOCAL_IP"] {
        env.set(name, Part::Address(node).into());
    }
    for name in ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "NIC_NAME"] {
        env.set(name, Part::Interface.into());
    }
    env.set("MASTER_IP", Part::Address(master).into());
}
