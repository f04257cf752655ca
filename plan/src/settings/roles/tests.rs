use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::roles::Template;

fn roles(text: &str, profile: Option<&str>) -> Result<Vec<Role>, Error> {
    read(&SettingsFile::new("f.toml".as_ref(), text), profile, &|_| Ok(Vec::new()))
}

#[test]
fn a_mistake_is_refused_with_its_line_and_a_hint() {
    let cases = [
        ("after = ['sever']", "f.toml:5: there is no role `sever`"),
        ("beside = 'nobody'", "f.toml:5: there is no role `nobody`"),
        ("env.A = '${sever.port}'", "f.toml:5: there is no role `sever`"),
        ("env.A = '${server.url}'", "f.toml:5: unknown placeholder `${server.url}`"),
        ("env.A = '${HOME}'", "f.toml:5: unknown placeholder `${HOME}`"),
        ("env.A = '${port'", "f.toml:5: a `${` has no closing `}`"),
        ("env = ['A']", "f.toml:5: `A` is no variable"),
        ("after = 'b'", "f.toml:5: the roles wait for each other: b after b"),
        ("beside = 'b'", "f.toml:5: role b has no slots to run beside"),
        ("replica = 2", "f.toml:5: unknown key `replica` in a role"),
        ("max-restarts = 2", "f.toml:5: unknown key `max-restarts` in a role"),
        ("replicas = 0", "f.toml:5: `0` is no value for replicas"),
        ("num-nodes = [1]", "f.toml:5: num-nodes does not take this array"),
        ("nnodes = 1\nnum_nodes = 1", "f.toml:6: num-nodes is given twice"),
        ("on-failure = 'retry'", "f.toml:5: `retry` is no value for on-failure"),
        ("framework = 'keras'", "f.toml:5: `keras` is no value for framework"),
        ("ready = 'log:up'", "f.toml:5: only a service can be ready"),
        ("ready-timeout = 5", "f.toml:5: ready-timeout needs `ready`"),
        (
            "service = true\nready = 'port'",
            "f.toml:6: role b is never told the port that is checked",
        ),
        ("service = true\nready = 'log:('", "f.toml:6: `log:(` is no value for ready"),
        ("service = true\nready = 'http://x/y'", "f.toml:6: `http://x/y` is no value for ready"),
        ("service = true\nready = 'http:80/a b'", "f.toml:6: `http:80/a b` is no value for ready"),
        ("[role.c]", "f.toml:5: role c has no command"),
        ("[role.c]\ncommand = []", "f.toml:6: a command must begin with a program"),
        ("[role.'a.b']", "f.toml:5: `a.b` cannot be the name of a role"),
        ("[role]\ncommand = 'x'", "f.toml:6: a role needs a name"),
    ];
    for (line, message) in cases {
        let text = format!("[role.server]\ncommand = 'x'\n[role.b]\ncommand = 'y'\n{line}\n");
        let error = roles(&text, None).unwrap_err();
        assert_eq!((error.message.as_str(), error.hint.is_some()), (message, true));
    }
}

#[test]
fn a_cycle_is_named_from_its_first_role() {
    let role = |name, after| format!("[role.{name}]\ncommand = 'x'\nafter = '{after}'\n");
    let error = roles(&[role("a", "b"), role("b", "c"), role("c", "b")].concat(), None);
    assert_eq!(
        error.unwrap_err().message,
        "f.toml:6: the roles wait for each other: b after c after b"
    );
}

#[test]
fn too_many_roles_are_refused() {
    let text =
        |count| String::from_iter((0..count).map(|it| format!("role.r{it}.command = 'x'\n")));
    assert_eq!(roles(&text(MAX_ROLES), None).unwrap().len(), MAX_ROLES);
    assert_eq!(
        roles(&text(65), None).unwrap_err().message,
        "f.toml:65: more than the limit of 64 roles"
    );
}

#[test]
fn a_profile_changes_single_keys_and_adds_variables_and_roles() {
    let text = "[role.a]\ncommand = 'x'\nreplicas = 2\nenv = {A = 1, B = 1}\n\
                [profile.big.role.a]\nreplicas = 8\nenv.B = 2\n[profile.big.role.b]\ncommand = 'y'";
    let (plain, big) = (roles(text, None).unwrap(), roles(text, Some("big")).unwrap());
    assert_eq!((plain.len(), plain[0].size.replicas), (1, Some(2)));
    assert_eq!((big.len(), big[0].size.replicas), (2, Some(8)));
    let env = Vec::from_iter(big[0].commands[0].env.iter().map(|(name, it)| (name, it.literal())));
    assert_eq!(env, [("A", Some("1")), ("B", Some("2"))]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn escaped_text_stays_text_and_no_text_panics(text in "([$a{}.é]|port|\\$\\{){0,12}") {
        let names = Names(vec!["a"]);
        drop(names.template(&text));
        let escaped = names.template(&text.replace("${", "$${")).unwrap();
        prop_assert_eq!(escaped.literal(), Some(text.as_str()));
        let mut expected = Template::default();
        expected.push_str(&text);
        expected.push_str(" ");
        expected.append(&Part::OfRole(0, Field::Port).into());
        let with_port = names.template(&format!("{} ${{a.port}}", text.replace("${", "$${")));
        prop_assert_eq!(with_port.unwrap(), expected);
    }
}
