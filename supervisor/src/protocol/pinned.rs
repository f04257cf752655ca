//! Pins the encoding of the messages to the protocol's version.
//!
//! Messages hold public types, such as `Event` and `HostFacts`. A new field in one of those changes
//! the encoding, and two builds that claim the same version would then misread each other.

use std::net::{IpAddr, SocketAddr};

use blake2::{Blake2s256, Digest};
use launch_runner_core::ErrorKind;
use launch_runner_core::env::{Edit, Piece};
use launch_runner_core::facts::Vendor;
use launch_runner_core::process::{Need, Probe, Role};
use serde_reflection::{
    ContainerFormat, Error, Format, Named, Registry, Tracer, TracerConfig, VariantFormat,
};

use super::*;
use crate::model::{Event, Outcome, Reason, Signal, Stream};

/// Each revision of the protocol, and the hash of its encoding. Add a row, and never change one.
const REVISIONS: &[(&str, &str)] = &[
    ("1", "b8ca59f28799326c"),
    ("2", "ec35fabc4d6de486"),
    ("3", "8be794019cf40d2d"),
    ("4", "1f0449c244a83b7c"),
    ("5", "6d05b80ff7e55b92"),
    ("6", "ea13f10b7c8196a9"),
    ("7", "e1e7b60948b0f6c6"),
];

/// Follows every variant of every enum in the messages.
fn trace() -> Tracer {
    let mut tracer = Tracer::new(TracerConfig::default());
    macro_rules! trace {
        ($($type:ty),+) => { $(tracer.trace_simple_type::<$type>().unwrap();)+ };
    }
    trace!(
        ToAgent,
        FromAgent, JoinRequest, SyncPart, StopReason, Event, Outcome, Signal, Stream, ErrorKind
    );
    trace!(
        Edit,
        Piece, Need, Role, Vendor, IpAddr, SocketAddr, Hello, SignalSender, StdinMode, DeviceCheck
    );
    trace!(Reason, Probe, CallToAgent, CallFromAgent);
    tracer
}

/// The structure of a type without its names, since postcard does not encode those.
fn shape(format: &Format, types: &Registry) -> String {
    let list = |formats: &[Format]| formats.iter().map(|it| shape(it, types) + ",").collect();
    let fields =
        |named: &[Named<Format>]| named.iter().map(|it| shape(&it.value, types) + ",").collect();
    let variant = |variant: &Named<VariantFormat>| -> String {
        match &variant.value {
            VariantFormat::NewType(format) => list(std::slice::from_ref(format)),
            VariantFormat::Tuple(formats) => list(formats),
            VariantFormat::Struct(named) => fields(named),
            _ => String::new(),
        }
    };
    let inner: String = match format {
        Format::TypeName(name) => match &types[name] {
            ContainerFormat::UnitStruct => String::new(),
            ContainerFormat::NewTypeStruct(format) => return shape(format, types),
            ContainerFormat::TupleStruct(formats) => list(formats),
            ContainerFormat::Struct(named) => fields(named),
            ContainerFormat::Enum(all) => all.values().map(|it| variant(it) + "|").collect(),
        },
        Format::Option(format) => format!("optional {}", shape(format, types)),
        Format::Seq(format) => format!("many {}", shape(format, types)),
        Format::Map { key, value } => format!("map {} {}", shape(key, types), shape(value, types)),
        Format::Tuple(formats) => list(formats),
        Format::TupleArray { content, size } => list(&vec![Format::clone(content); *size]),
        simple => return format!("{simple:?}"),
    };
    format!("({inner})")
}

#[test]
fn every_enum_in_the_messages_is_traced() {
    // Only Windows can read the second variant of an `OsString`.
    assert_eq!(trace().registry(), Err(Error::MissingVariants(vec!["OsString".into()])));
}

#[test]
fn the_encoding_is_the_one_that_this_version_names() {
    let types = trace().registry_unchecked();
    let roots =
        ["ToAgent", "FromAgent", "JoinRequest", "Hello"].map(|name| Format::TypeName(name.into()));
    let hash = Blake2s256::digest(shape(&Format::Tuple(roots.into()), &types));
    let hash = hex::encode(&hash[..8]);
    let revision = VERSION.rsplit('/').next().unwrap();
    assert_eq!(
        REVISIONS.last(),
        Some(&(revision, hash.as_str())),
        "the messages have changed: raise the number in VERSION, and add a row to REVISIONS"
    );
}

#[test]
fn a_frame_is_a_length_and_then_postcard() {
    let mut frames = Vec::new();
    codec::frame(&ToAgent::Credit(300), &mut frames);
    assert_eq!(frames, [3, 0, 0, 0, 11, 0xac, 0x02]);
}
