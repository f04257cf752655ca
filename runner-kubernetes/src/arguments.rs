//! The launcher arguments: our three options, and kubectl's own.

use launch_runner_core::{Error, Job, options};

const DEFAULT_GPU_RESOURCE: &str = "nvidia.com/gpu";

/// Those of kubectl's global options that take no value.
const SWITCHES: [&str; 4] = [
    "--disable-compression",
    "--insecure-skip-tls-verify",
    "--match-server-version",
    "--warnings-as-errors",
];
const SECRETS: [&str; 2] = ["--token", "--password"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Arguments {
    pub image: Option<String>,
    /// The name of a resource, and how much of it each pod gets.
    pub gpus: Option<(String, u32)>,
    /// The path of a Pod manifest.
    pub template: Option<String>,
    pub kubectl: Vec<String>,
}

impl Arguments {
    pub fn of(job: &Job) -> Result<Self, Error> {
        Self::parse(&job.launcher_args)
    }

    pub fn parse(words: &[String]) -> Result<Self, Error> {
        let mut kubectl = words.to_vec();
        let mut take = |name: &str| match options::take(&mut kubectl, &[name]) {
            Some(value) if value.is_empty() || value.starts_with('-') => Err(needs_value(name)),
            value => Ok(value),
        };
        let (image, gpus, template) = (take("--image")?, take("--gpus")?, take("--template")?);
        let gpus = gpus.as_deref().map(parse_gpus).transpose()?;
        only_options(&kubectl)?;
        Ok(Self { image, gpus, template, kubectl })
    }

    /// The value that kubectl is given for the option with these spellings.
    pub fn for_kubectl(&self, names: &[&str]) -> Option<String> {
        // kubectl also takes `-n=NAME`.
        let value = options::take(&mut self.kubectl.clone(), names)?;
        Some(value.trim_start_matches('=').to_owned())
    }
}

fn parse_gpus(text: &str) -> Result<(String, u32), Error> {
    let (resource, count) = text.split_once('=').unwrap_or((DEFAULT_GPU_RESOURCE, text));
    match count.parse() {
        Ok(count) if resource.contains('/') => Ok((resource.to_owned(), count)),
        _ => Err(Error::usage(format!("the launcher argument --gpus {text:?} is not a count"))
            .hint("give the GPUs of each pod, such as `--gpus 8` or `--gpus amd.com/gpu=8`")),
    }
}

/// kubectl would take a stray word for its command, and our command for an option's value.
fn only_options(arguments: &[String]) -> Result<(), Error> {
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        let name = word.split('=').next().unwrap_or(word);
        if SECRETS.contains(&name) {
            return Err(Error::usage(format!("the launcher argument {name} would show in `ps`"))
                .hint("put the credential in a kubeconfig file, and name that with --kubeconfig"));
        }
        if !word.starts_with('-') || word.trim_start_matches('-').is_empty() {
            return Err(Error::usage(format!("the launcher argument {word:?} is not an option"))
                .hint("use --image, --gpus, --template, and those that `kubectl options` lists"));
        }
        let has_value = word.contains('=') || !word.starts_with("--") && word.len() > 2;
        let lacks_value = |value: Option<&String>| value.is_none_or(|it| it.starts_with('-'));
        if !has_value && !SWITCHES.contains(&name) && lacks_value(words.next()) {
            return Err(needs_value(name));
        }
    }
    Ok(())
}

fn needs_value(name: &str) -> Error {
    Error::usage(format!("the launcher argument {name} needs a value"))
        .hint("for example: --launcher-args '--image IMAGE --gpus 8 --namespace NAME'")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(words: &[&str]) -> Result<Arguments, Error> {
        Arguments::of(&launch_fixtures::snapshot::job_with(words))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn order_and_spelling_do_not_matter(
            image in "[a-z][a-z0-9./:=@]{0,12}",
            gpus in any::<u32>(),
            order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
            is_attached in any::<[bool; 4]>(),
        ) {
            let count = gpus.to_string();
            let pairs = [["--image", &image], ["--gpus", &count], ["-n", "ml"], ["--template", "a b"]];
            let spell = |at: usize| match is_attached[at] {
                true => vec![pairs[at].join("=")],
                false => pairs[at].map(str::to_owned).to_vec(),
            };
            let words: Vec<String> = order.into_iter().flat_map(spell).collect();
            let parsed = parse(&words.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
            prop_assert_eq!(parsed.for_kubectl(&["-n"]), Some("ml".into()));
            let expected = Arguments {
                image: Some(image.clone()),
                gpus: Some((DEFAULT_GPU_RESOURCE.into(), gpus)),
                template: Some("a b".into()),
                kubectl: spell(2),
            };
            prop_assert_eq!(parsed, expected);
        }
    }
}
