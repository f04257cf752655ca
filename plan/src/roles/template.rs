//! Text with placeholders for what only the hosts know.

use std::collections::HashMap;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Text(String),
    /// The address of the job's host with this index.
    Address(usize),
    /// The interface that holds the address of the process's host.
    Interface,
    /// The devices at these slots of the process's host, joined by commas.
    Devices(Range<u32>),
    /// A variable of the process's host, after `separator`. Both are left out where it is empty.
    Inherited {
        name: String,
        separator: &'static str,
    },
    /// The address of the process's host.
    OwnAddress,
    /// The port that was found for the process's replica, on its first host.
    OwnPort,
    /// Something about the role with this index.
    OfRole(usize, Field),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    /// That of its first host.
    Address,
    /// That of its first replica.
    Port,
    /// The addresses of all its hosts, joined by commas.
    Hosts,
    /// The address and the port of each replica, joined by commas.
    Endpoints,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Template(Vec<Part>);

impl Template {
    pub fn text(text: impl ToString) -> Self {
        Part::Text(text.to_string()).into()
    }

    pub fn inherited(name: &str) -> Self {
        Part::Inherited { name: name.to_owned(), separator: "" }.into()
    }

    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    pub fn push_str(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Part::Text(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(Part::Text(text.to_owned())),
        }
    }

    pub fn append(&mut self, other: &Self) {
        for part in &other.0 {
            match part {
                Part::Text(text) => self.push_str(text),
                placeholder => self.0.push(placeholder.clone()),
            }
        }
    }

    /// The text, if it has no placeholders.
    pub fn literal(&self) -> Option<&str> {
        match self.0.as_slice() {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let text = |part: &Part| match part {
            Part::Text(text) | Part::Inherited { name: text, .. } => text.len(),
            Part::Devices(slots) => 8 * slots.len(),
            _ => 0,
        };
        self.0.iter().map(|part| size_of::<Part>() + text(part)).sum()
    }
}

impl From<Part> for Template {
    fn from(part: Part) -> Self {
        Self(vec![part])
    }
}

/// Variables, in the order in which they were first set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Variables {
    values: Vec<(String, Template)>,
    indices: HashMap<String, usize>,
}

impl Variables {
    pub fn set(&mut self, name: &str, value: Template) {
        let index = *self.indices.entry(name.to_owned()).or_insert(self.values.len());
        match self.values.get_mut(index) {
            Some((_, earlier)) => *earlier = value,
            None => self.values.push((name.to_owned(), value)),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Template> {
        self.values.get(*self.indices.get(name)?).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Template)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value))
    }
}
