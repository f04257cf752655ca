//! Agents that speak the real protocol but start nothing, for tests and the benchmark.

use std::net::Ipv4Addr;

use launch_runner_core::facts::{Address, HostFacts};

use crate::model::Stream;
use crate::protocol::{FromAgent, PreparedContext, StopResult, ToAgent};

/// Runs the agents of `hosts` hosts in this process. `args` are those that the head has given for
/// them.
#[cfg(feature = "simulation")]
pub fn simulate(hosts: usize, args: impl Iterator<Item = String>) -> std::io::Result<()> {
    crate::os::raise_file_limit();
    let mut options = super::Options::default();
    for word in args {
        if let Some((name, value)) = word.split_once('=') {
            options.set(name, value);
        }
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let agent = |host| connect_and_serve(super::Options { host, ..options.clone() });
        let agents: tokio::task::JoinSet<_> = (0..hosts).map(agent).collect();
        agents.join_all().await.into_iter().collect()
    })
}

#[cfg(feature = "simulation")]
async fn connect_and_serve(options: super::Options) -> std::io::Result<()> {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use crate::protocol::announce::Bootstrap;
    use crate::protocol::link::{Receiver, Sender};
    use crate::protocol::noise::{self, Handshake, Keys};
    use crate::protocol::{AgentIdentity, Hello, Measurement, VERSION};

    let keys = Keys::generate()?;
    let head = options.head_key.ok_or(std::io::ErrorKind::InvalidInput)?;
    let started = Bootstrap::Started { version: VERSION.to_owned(), key: Some(keys.public) };
    super::connection::announce(&options, started);
    let mut stream = tokio::net::TcpStream::connect(options.head_addresses.as_slice()).await?;
    stream.set_nodelay(true)?;
    let mut handshake = Handshake::as_agent(&keys, &head)?;
    let mut reply = [0; noise::REPLY];
    stream.write_all(&handshake.write()?).await?;
    stream.read_exact(&mut reply).await?;
    handshake.read(&reply)?;
    let cipher = handshake.finish()?;
    let (source, sink) = stream.into_split();
    let sender = Sender::spawn(sink, Some(cipher.clone()));
    let mut receiver = Receiver::new(source, Some(cipher));
    sender.send(&Hello::now(AgentIdentity::default()));
    let mut heartbeats = tokio::time::interval(Duration::from_secs(1));
    let mut ranks = Vec::new();
    loop {
        let message = tokio::select! {
            message = receiver.receive() => message?,
            _ = heartbeats.tick() => {
                sender.send(&FromAgent::Heartbeat(Duration::ZERO));
                continue;
            }
        };
        if let ToAgent::Start(work) = &message {
            let measured = |rank| crate::model::RankStatus {
                rank,
                cpu_percent: Some(f64::from(90 + rank % 10)),
                rss_bytes: Some((1 << 30) + u64::from(rank)),
                seconds_since_output: Some(0.1),
                ..Default::default()
            };
            ranks = work.plan.processes.iter().filter_map(|it| it.rank.map(measured)).collect();
        }
        match message {
            ToAgent::Exit => return Ok(()),
            ToAgent::Measure => {
                let ranks = Some(ranks.clone());
                sender.send(&FromAgent::Measured(Measurement { ranks, ..Default::default() }));
            }
            message => answer(&message, options.host).iter().for_each(|it| sender.send(it)),
        }
    }
}

/// What a healthy agent sends in reply. Each of its processes prints a line and keeps running.
pub fn answer(message: &ToAgent, host: usize) -> Vec<FromAgent> {
    match message {
        ToAgent::Prepare(preparation) => {
            let mut facts = Box::new(HostFacts::default());
            let ip = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + host as u32);
            facts.addresses.push(Address::new("net0", ip.into(), 8));
            facts.found = vec!["/bin/sh".into(); preparation.needs.len()];
            facts.free_ports = (20_000..).take(preparation.ports.into()).collect();
            vec![FromAgent::Ready { facts, prepared: PreparedContext::default() }]
        }
        ToAgent::Probe(hosts) => {
            vec![FromAgent::Probed(hosts.concat().into_iter().map(|ip| (ip, true)).collect())]
        }
        ToAgent::Start(work) => {
            let line = |process| FromAgent::Output {
                process,
                stream: Stream::Stdout,
                bytes: b"up\n".into(),
                last: false,
            };
            let lines = (0..work.plan.processes.len() as u32).map(line);
            let started = [FromAgent::Spawned, FromAgent::Healthy { stage: 0, next_stage: None }];
            started.into_iter().chain(lines).collect()
        }
        ToAgent::Stop { stage, .. } => {
            vec![FromAgent::Stopped { stage: *stage, result: StopResult::default() }]
        }
        ToAgent::Sample(round) => {
            vec![FromAgent::Sampled(crate::protocol::Sample {
                round: *round,
                ..Default::default()
            })]
        }
        ToAgent::GetStacks => vec![FromAgent::Stacks(Vec::new())],
        _ => Vec::new(),
    }
}
