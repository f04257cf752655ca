//! Reads and checks a whole deploy file.

use std::collections::HashSet;
use std::net::IpAddr;

use launch_runner_core::env::Edits;
use launch_runner_core::limits::MAX_HOSTS;

use super::context::{self, Context};
use super::fields::Field;
use super::form::Form;
use super::problem::{Result, Warnings};
use super::references::Budget;
use super::service::Service;
use super::{benchmarks, per_node, per_rank, yaml};

/// A file that has been checked.
#[derive(Debug)]
pub(super) struct DeployFile {
    pub test_name: String,
    pub model: String,
    /// As JSON.
    pub benchmarks: String,
    /// The line that gives the number of nodes.
    pub count_line: usize,
    /// One address for each node, or none.
    pub cluster_hosts: Vec<IpAddr>,
    pub service: Service,
}

impl DeployFile {
    /// Reads `text`. A variable that `env` sets keeps that value, whatever the file says.
    pub fn parse(text: &str, env: &Edits) -> Result<(Self, Warnings)> {
        let mut warnings = Warnings::default();
        let tree = yaml::parse(text, &mut warnings)?;
        let mut root = Field::root(&tree).map()?;
        let form = Form::of(&mut root);

        // Only the first form has defaults for these.
        let mut basic = |key| match form {
            Form::Original => Ok(root.optional(key)),
            Form::InternalDp | Form::ExternalDp => root.required(key).map(Some),
        };
        let model = basic("model")?.map_or(Ok("default_model"), |field| field.text())?.to_owned();
        let count = basic("num_nodes")?;
        let most = MAX_HOSTS as u32;
        let nodes = count.as_ref().map_or(Ok(2), |field| field.integer(1..=most))? as usize;
        let npu_per_node =
            basic("npu_per_node")?.map_or(Ok(16), |field| field.integer(1..=most))?;
        let test_name =
            root.optional("test_name").map_or(Ok("default_test"), |field| field.text())?;

        let budget = Budget::default();
        let overrides = context::overrides(env);
        let mut context = Context { model, nodes, npu_per_node, warnings, budget, overrides };
        let service = match form {
            Form::ExternalDp => per_rank::read(&mut root, &mut context)?,
            Form::Original | Form::InternalDp => per_node::read(&mut root, form, &mut context)?,
        };
        let Context { model, mut warnings, .. } = context;

        let cluster_hosts = cluster_hosts(root.optional("cluster_hosts"), nodes)?;
        let benchmarks = benchmarks::to_json(root.optional("benchmarks"), &mut warnings)?;
        if let Some(field) = root.optional("special_dependencies")
            && field.map()?.all().next().is_some()
        {
            field.warn(
                &mut warnings,
                "is not installed by launch: put it in the image, or use --setup",
            );
        }
        if let Some(field) = root.optional("kv_pool") {
            field.warn(&mut warnings, "is ignored: its cache service is not started or configured");
        }
        root.finish(&mut warnings);

        let count_line = count.map_or(tree.line, |field| field.line);
        let test_name = test_name.to_owned();
        Ok((Self { test_name, model, benchmarks, count_line, cluster_hosts, service }, warnings))
    }
}

fn cluster_hosts(field: Option<Field<'_>>, nodes: usize) -> Result<Vec<IpAddr>> {
    let Some(field) = field.filter(|field| !field.list().is_ok_and(|items| items.is_empty()))
    else {
        return Ok(Vec::new());
    };
    let mut seen = HashSet::new();
    let address = |item: &Field<'_>| match item.text().ok().and_then(|text| text.parse().ok()) {
        Some(address) if seen.insert(address) => Ok(address),
        Some(address) => Err(item.problem(format_args!("repeats {address}"))),
        None => Err(item.expected("an IP address").hint("give host names with --hosts")),
    };
    field.per_node(nodes)?.iter().map(address).collect()
}
