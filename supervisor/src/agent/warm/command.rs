//! Taking a rank's command line apart, to tell whether it can start warm.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

/// Python's options that take a value, and those with which it would not run the hook or the
/// program as usual.
const WITH_VALUE: &[u8] = b"WX";
const RULED_OUT: &[u8] = b"EISih?Vx";

/// `python OPTIONS WORDS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PythonCommand {
    pub python: OsString,
    pub options: Vec<OsString>,
    /// The script, or `-m` and the module, and then the arguments.
    pub words: Vec<OsString>,
}

impl PythonCommand {
    /// The error says why it has to start cold.
    pub fn parse(argv: &[OsString]) -> Result<Self, String> {
        let (python, mut rest) = argv.split_first().ok_or("there is no program")?;
        let mut options = Vec::new();
        while let [word, after @ ..] = rest {
            let letters = match word.as_bytes() {
                [b'-', b'm'] if !after.is_empty() => break,
                [b'-', letters @ ..] => letters,
                _ => break,
            };
            let plain = letters.iter().take_while(|letter| !WITH_VALUE.contains(letter)).count();
            let is_usable = |letter: &u8| {
                letter.is_ascii_alphabetic()
                    && !RULED_OUT.contains(letter)
                    && !b"cm".contains(letter)
            };
            if letters.is_empty() || !letters[..plain].iter().all(is_usable) {
                return Err(format!("Python is given {}", word.display()));
            }
            let length = if plain + 1 == letters.len() { 2 } else { 1 };
            let (option, after) = rest.split_at(length.min(rest.len()));
            options.extend_from_slice(option);
            rest = after;
        }
        if rest.is_empty() {
            return Err("Python is given no script and no module".to_owned());
        }
        Ok(Self { python: python.clone(), options, words: rest.to_vec() })
    }

    /// Whether the two differ at most in the values of the program's arguments.
    pub fn is_like(&self, other: &Self) -> bool {
        let program = if self.words[0] == "-m" { 2 } else { 1 };
        (&self.python, &self.options, self.words.len())
            == (&other.python, &other.options, other.words.len())
            && self.words[..program] == other.words[..program]
    }
}

/// What follows `-c` in a helper's command line.
pub fn inline_code(argv: &[OsString]) -> Option<&[OsString]> {
    argv.get(argv.iter().position(|word| word == "-c")? + 1..).filter(|words| !words.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(line: &str) -> Result<(usize, String), String> {
        let argv: Vec<_> = line.split(' ').map(OsString::from).collect();
        let command = PythonCommand::parse(&argv)?;
        Ok((command.options.len(), command.words.join(" ".as_ref()).into_string().unwrap()))
    }

    #[test]
    fn options_end_at_the_script_or_the_module() {
        assert_eq!(parse("python -u train.py -E"), Ok((1, "train.py -E".into())));
        assert_eq!(parse("python -uX dev -Wignore -m a.b -c"), Ok((3, "-m a.b -c".into())));
    }

    #[test]
    fn options_that_skip_the_hook_mean_a_cold_start() {
        for word in ["-I", "-uE", "-S", "-c", "-", "--version", "-um"] {
            assert_eq!(parse(&format!("python {word} x")), Err(format!("Python is given {word}")));
        }
        assert!(parse("python -u").is_err() && parse("python -X").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn no_word_is_lost(argv in prop::collection::vec("-?[umXWEa]{0,3}", 0..6)) {
            let argv: Vec<_> = argv.into_iter().map(OsString::from).collect();
            if let Ok(it) = PythonCommand::parse(&argv) {
                prop_assert_eq!([vec![it.python], it.options, it.words].concat(), argv);
            }
        }
    }
}
