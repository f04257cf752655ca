//! The names of roles, and the `${...}` placeholders in their values.

use launch_cluster::text::quoted;
use launch_runner_core::Error;

use crate::roles::{Field, Part, Template};
use crate::suggest::nearest;

const FIELDS: [(&str, Field); 4] = [
    ("addr", Field::Address),
    ("port", Field::Port),
    ("hosts", Field::Hosts),
    ("endpoints", Field::Endpoints),
];

/// The names of all roles, in the order of the file.
pub(super) struct Names<'a>(pub Vec<&'a str>);

impl Names<'_> {
    pub fn find(&self, name: &str) -> Result<usize, Error> {
        self.0.iter().position(|known| *known == name.trim()).ok_or_else(|| {
            let guess =
                nearest(name, self.0.iter().copied()).map(|it| format!("did you mean `{it}`?"));
            Error::usage(format!("there is no role {}", quoted(name)))
                .hint(guess.unwrap_or_else(|| format!("the roles are {}", self.0.join(", "))))
        })
    }

    pub fn template(&self, mut text: &str) -> Result<Template, Error> {
        let mut template = Template::default();
        while let Some((before, after)) = text.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                template.push_str(before);
                template.push_str("${");
                text = after;
                continue;
            }
            let (inside, rest) = after.split_once('}').ok_or_else(|| {
                Error::usage("a `${` has no closing `}`").hint("write `$${` for a literal `${`")
            })?;
            template.push_str(before);
            template.append(&self.placeholder(inside.trim())?.into());
            text = rest;
        }
        template.push_str(text);
        Ok(template)
    }

    fn placeholder(&self, inside: &str) -> Result<Part, Error> {
        let field = |name: &str| FIELDS.iter().find(|(known, _)| *known == name).map(|it| it.1);
        match inside.rsplit_once('.').and_then(|(role, name)| Some((role, field(name)?))) {
            Some((role, field)) => Ok(Part::OfRole(self.find(role)?, field)),
            None if inside == "port" => Ok(Part::OwnPort),
            None if inside == "addr" => Ok(Part::OwnAddress),
            None => Err(Error::usage(format!(
                "unknown placeholder {}",
                quoted(&format!("${{{inside}}}"))
            ))
            .hint(
                "there are ${port}, ${addr}, and ${ROLE.addr}, .port, .hosts and .endpoints; \
                 write `$${` for a literal `${`",
            )),
        }
    }
}
