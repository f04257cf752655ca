//! The flags of `accelerate launch`. Only those about hosts are read, and the rest pass through, so
//! that a newer Accelerate's flags work too.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use launch_runner_core::Error;

use crate::flag_values::FlagValues;

/// The flags that take no value. Any other takes one, unless a flag follows it.
const SWITCHES: [&str; 27] = [
    "--help",
    "--quiet",
    "--debug",
    "--cpu",
    "--multi_gpu",
    "--tpu",
    "--ipex",
    "--use_xpu",
    "--enable_cpu_affinity",
    "--dynamo_use_fullgraph",
    "--dynamo_use_dynamic",
    "--dynamo_use_regional_compilation",
    "--use_deepspeed",
    "--use_fsdp",
    "--use_parallelism_config",
    "--use_megatron_lm",
    "--same_network",
    "--module",
    "--no_python",
    "--tpu_cluster",
    "--no_tpu_cluster",
    "--tpu_use_sudo",
    "--downcast_bf16",
    "--fp8_use_autocast_during_eval",
    "--dry_run",
    "--json",
    "--warm",
];

/// The arguments of `accelerate launch`. Where a flag is repeated, the last value counts.
#[derive(Debug)]
pub(super) struct Flags {
    words: Vec<OsString>,
    given: Vec<Given>,
}

#[derive(Debug)]
struct Given {
    /// With `_` between its words.
    name: String,
    value: OsString,
    /// The words that it was typed as.
    span: Range<usize>,
}

impl Flags {
    /// Reads up to the script. Accelerate allows no abbreviations.
    pub fn parse(words: &[OsString]) -> Self {
        let mut given = Vec::new();
        let mut at = 0;
        while let Some(word) = words.get(at).filter(|word| is_flag(word) && *word != "--") {
            let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=');
            let typed = String::from_utf8_lossy(parts.next().unwrap_or_default());
            let name = match typed.strip_prefix("--") {
                Some(long) => format!("--{}", long.replace('-', "_")),
                None if typed == "-h" => "--help".to_owned(),
                None => typed.into_owned(),
            };
            let attached = parts.next().map(OsStr::from_bytes);
            // Of the short flags, only `-t` has a value.
            let takes_value = if name.starts_with("--") {
                !SWITCHES.contains(&&*name)
            } else {
                name.ends_with('t')
            };
            let next = words.get(at + 1).filter(|next| !is_flag(next));
            let next = next.filter(|_| takes_value && attached.is_none());
            let end = at + 1 + usize::from(next.is_some());
            let value = attached.or(next.map(OsString::as_os_str)).unwrap_or_default().to_owned();
            given.push(Given { name, value, span: at..end });
            at = end;
        }
        Self { words: words.to_vec(), given }
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// All the arguments but the flags `names` and their values.
    pub fn without(&self, names: &[&str]) -> Vec<OsString> {
        let kept = self.given.iter().filter(|given| !names.contains(&&*given.name));
        let script = self.given.last().map_or(0, |last| last.span.end);
        let spans = kept.map(|given| given.span.clone()).chain(Some(script..self.words.len()));
        spans.flat_map(|span| &self.words[span]).cloned().collect()
    }
}

/// As in argparse, a negative number is a value.
fn is_flag(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', next, ..] if !next.is_ascii_digit())
}

impl FlagValues for Flags {
    fn raw(&self, name: &str) -> Option<&OsStr> {
        self.given.iter().rfind(|given| given.name == name).map(|given| given.value.as_os_str())
    }

    fn switch(&self, name: &str) -> Result<bool, Error> {
        Ok(self.is_set(name))
    }

    fn invalid(&self, name: &str, expected: &str) -> Error {
        let value = self.raw(name).unwrap_or_default();
        Error::usage(format!("{name} is {value:?}: expected {expected}"))
            .hint("`accelerate launch --help` lists the flags")
    }

    fn unsupported(&self, what: &str) -> Error {
        Error::usage(format!("`launch accelerate launch` does not support {what}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn flags_end_at_the_script() {
        let line =
            "--num-machines=2 --multi_gpu --new 1 -t 3 --machine_rank 1 -m x --machine_rank 7";
        let flags = Flags::parse(&words(line));
        assert_eq!(flags.raw("--num_machines").unwrap(), "2");
        assert_eq!(flags.raw("--machine_rank").unwrap(), "1");
        assert_eq!(
            flags.without(&["--num_machines", "--machine_rank"]),
            words("--multi_gpu --new 1 -t 3 -m x --machine_rank 7")
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn no_word_is_lost_or_moved(line in "((--?[a-cté=-]{0,3}|--cpu|x|-1) ){0,8}") {
            prop_assert_eq!(Flags::parse(&words(&line)).without(&[]), words(&line));
        }
    }
}
