//! Translates a service into roles: its servers, and the proxy that starts after them.

use std::time::Duration;

use super::service::{Proxy, Server};
use crate::roles::{Command, Part, Ready, Role, Size, Template};

pub(super) const SERVERS: usize = 0;

/// One role, with a rank for each server. On hosts with a slot for each, every node gets its own.
pub(super) fn servers(nodes: Vec<Vec<Server>>, timeout: Duration) -> Role {
    let mut commands = Vec::new();
    for (node, servers) in nodes.into_iter().enumerate() {
        commands.extend(servers.into_iter().map(|server| {
            let ready =
                server.listens(node).map(|(address, port)| answers(address, port, "/health"));
            let (name, ready) = (server.role.name().into(), ready.map(|ready| (ready, timeout)));
            Command { name, words: server.argv, env: server.env, ready }
        }));
    }
    Role { commands, is_service: true, ..Role::default() }
}

pub(super) fn proxy(proxy: &Proxy) -> Role {
    let mut words =
        vec![Template::text(&proxy.script), Template::text("--host"), Part::OwnAddress.into()];
    words.extend([Template::text("--port"), Part::OwnPort.into()]);
    for (group, targets) in [("prefiller", &proxy.prefillers), ("decoder", &proxy.decoders)] {
        words.push(Template::text(format!("--{group}-hosts")));
        words.extend(targets.iter().map(|(node, _)| Part::Address(*node).into()));
        words.push(Template::text(format!("--{group}-ports")));
        words.extend(targets.iter().map(|(_, port)| Template::text(port)));
    }
    let ready = answers(Part::OwnAddress.into(), Part::OwnPort.into(), "/healthcheck");
    let ready = Some((ready, proxy.health_timeout));
    Role {
        commands: vec![Command { name: "proxy".into(), words, env: proxy.env.clone(), ready }],
        size: Size { beside: Some(SERVERS), hosts: Some(1), ..Size::default() },
        is_service: true,
        after: vec![SERVERS],
        ..Role::default()
    }
}

fn answers(address: Template, port: Template, path: &str) -> Ready {
    Ready::Listens { address, port, path: Some(Template::text(path)) }
}
