//! The links between the repository's Markdown files.

use std::path::Path;

use super::{files, read, root};

/// The lines outside fenced blocks.
fn prose(text: &str) -> impl Iterator<Item = &str> {
    let mut is_code = false;
    text.lines().filter(move |line| {
        let is_fence = line.trim_start().starts_with("```");
        is_code ^= is_fence;
        !is_code && !is_fence
    })
}

/// The anchors that GitHub makes of the headings.
fn anchors(text: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for line in prose(text).filter(|line| line.starts_with('#')) {
        let mut title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.retain(|it| it.is_alphanumeric() || "-_".contains(it));
        let mut names = [title.clone()].into_iter().chain((1..).map(|it| format!("{title}-{it}")));
        anchors.extend(names.find(|name| !anchors.contains(name)));
    }
    anchors
}

/// Where the links lead, less those to other sites.
fn targets(text: &str) -> Vec<String> {
    let mut targets = Vec::new();
    for line in prose(text) {
        let line = String::from_iter(line.split('`').step_by(2));
        let inline = line.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        let defined = line.strip_prefix('[').and_then(|rest| Some(rest.split_once("]: ")?.1));
        targets.extend(inline.chain(defined).filter(|it| !it.contains(':')).map(str::to_owned));
    }
    targets
}

fn is_valid(page: &Path, target: &str) -> bool {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    let file = if path.is_empty() { page.into() } else { page.parent().unwrap().join(path) };
    file.exists() && (anchor.is_empty() || anchors(&read(file)).iter().any(|it| it == anchor))
}

#[test]
fn each_leads_to_a_file_and_a_heading() {
    let (mut count, mut broken) = (0, Vec::new());
    for page in files(root(), "md") {
        for target in targets(&read(&page)) {
            count += 1;
            if !is_valid(&page, &target) {
                broken.push(format!("{}: {target}", page.strip_prefix(root()).unwrap().display()));
            }
        }
    }
    assert!(count > 100, "only {count} links were found");
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn the_readme_has_one_to_each_page() {
    let linked = Vec::from_iter(targets(&read("README.md")).iter().map(|it| root().join(it)));
    let mut pages = files(&root().join("docs"), "md");
    pages.retain(|page| !linked.contains(page));
    assert!(pages.is_empty(), "the README does not list {pages:#?}");
}

#[test]
fn anchors_are_made_as_on_github() {
    let text = "# A rank's `--warm`\n```sh\n# A comment\n```\n## Limits\n### Limits\n";
    assert_eq!(anchors(text), ["a-ranks---warm", "limits", "limits-1"]);
}
