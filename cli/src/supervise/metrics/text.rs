//! A job's status in Prometheus's text format.

use std::collections::BTreeMap;

use launch_supervisor::jobs::{Details, RankStatus};

const PHASES: [&str; 5] = ["starting", "queued", "running", "stopping", "ended"];
/// These are counted from zero, since Prometheus sees no increase in a counter that is new.
const FAILURES: [&str; 3] = ["failed", "host_lost", "hung"];

type Measure = fn(&RankStatus) -> Option<f64>;

const OF_EACH_RANK: [(&str, &str, Measure); 10] = [
    ("step", "The last step that the rank has printed.", |it| it.step.map(|step| step as f64)),
    ("steps_per_second", "How fast its steps come.", |it| it.steps_per_second),
    ("cpu_cores", "How many cores it keeps busy.", |it| it.cpu_percent.map(|it| it / 100.0)),
    ("memory_bytes", "Its resident memory.", |it| it.rss_bytes.map(|bytes| bytes as f64)),
    ("memory_growth_bytes_per_second", "The trend of its resident memory.", |it| {
        it.rss_bytes_per_minute.map(|bytes| bytes as f64 / 60.0)
    }),
    ("gpu_utilization_ratio", "How busy its GPU is.", |it| it.gpu_percent.map(|it| it / 100.0)),
    ("gpu_memory_bytes", "Its GPU memory.", |it| it.gpu_memory_bytes.map(|bytes| bytes as f64)),
    ("quiet_seconds", "The time since its last output.", |it| it.seconds_since_output),
    ("slow", "1 if it keeps its peers waiting at collectives.", |it| {
        Some(u8::from(it.slow).into())
    }),
    ("exit_code", "Its exit code, once it has exited.", |it| it.exit_code.map(f64::from)),
];

pub fn of(id: &str, name: Option<&str>, details: &Details) -> String {
    let mut page = Page::default();
    let job = labels(&[("job_id", id), ("job_name", name.unwrap_or_default())]);
    page.add("job_info", "The job's id and name.", [(job, 1.0)]);
    let is_in = |phase| u8::from(details.phase.as_deref() == Some(phase)).into();
    let phases = PHASES.map(|phase| (labels(&[("phase", phase)]), is_in(phase)));
    page.add("phase", "1 for what the job is doing now.", phases);

    let last = details.attempts.last();
    page.add("attempt", "The number of the latest attempt.", last.map(|it| ("", it.number.into())));
    page.add("ranks", "How many ranks it has.", last.map(|it| ("", it.ranks.into())));
    let began = last.and_then(|it| it.started_ms).map(|ms| ("", ms as f64 / 1000.0));
    page.add("attempt_start_time_seconds", "When it began, since 1970.", began);
    let mut ended = BTreeMap::from(FAILURES.map(|outcome| (outcome.to_owned(), 0.0)));
    for outcome in details.attempts.iter().map(|attempt| serde_json::json!(attempt.outcome)) {
        if let Some(outcome) = outcome.as_str() {
            *ended.entry(outcome.to_owned()).or_default() += 1.0;
        }
    }
    let ended = ended.iter().map(|(outcome, count)| (labels(&[("outcome", outcome)]), *count));
    page.add("attempts_ended_total", "How many attempts have ended in each way.", ended);

    let help = "The share of the time that went into steps that were not repeated.";
    page.add("goodput_ratio", help, details.goodput.map(|goodput| ("", goodput)));
    let parts = details.time.into_iter().flat_map(|time| {
        [
            ("useful", time.useful),
            ("starting", time.starting),
            ("detecting", time.detecting),
            ("stopping", time.stopping),
            ("waiting", time.waiting),
            ("repeating", time.repeating),
        ]
    });
    let parts = parts.map(|(activity, seconds)| (labels(&[("activity", activity)]), seconds));
    page.add("time_spent_seconds", "Where the job's time went.", parts);

    let ranks = Vec::from_iter(details.ranks.iter().map(|rank| {
        let role = rank.role.as_deref().unwrap_or_default();
        (labels(&[("rank", &rank.rank.to_string()), ("host", &rank.host), ("role", role)]), rank)
    }));
    for (name, help, measure) in OF_EACH_RANK {
        let samples = ranks.iter().filter_map(|(labels, rank)| Some((labels, measure(rank)?)));
        page.add(&format!("rank_{name}"), help, samples);
    }
    page.0
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// A metric with no sample is left out.
    fn add<L: AsRef<str>>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, f64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let samples = samples.into_iter().filter(|(_, value)| value.is_finite());
        for (index, (labels, value)) in samples.enumerate() {
            if index == 0 {
                self.0 += &format!("# HELP launch_{name} {help}\n# TYPE launch_{name} {kind}\n");
            }
            self.0 += &format!("launch_{name}{} {value}\n", labels.as_ref());
        }
    }
}

/// To Prometheus, a label with an empty value is one that is absent.
fn labels(pairs: &[(&str, &str)]) -> String {
    let label = |(name, value): &(&str, &str)| {
        let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        format!("{name}=\"{value}\"")
    };
    let labels = pairs.iter().filter(|(_, value)| !value.is_empty()).map(label);
    format!("{{{}}}", labels.collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_labels_value_cannot_end_the_label_or_the_line() {
        let (mut details, mut rank) = (Details::default(), RankStatus::default());
        (rank.host, rank.step) = ("a\\\"} 1\nb".into(), Some(7));
        rank.cpu_percent = Some(f64::INFINITY);
        details.ranks.push(rank);
        let page = of("0a1b2c3d", None, &details);
        let samples = Vec::from_iter(page.lines().filter(|it| it.starts_with("launch_rank_")));
        let labels = r#"{rank="0",host="a\\\"} 1\nb"}"#;
        assert_eq!(
            samples,
            [format!("launch_rank_step{labels} 7"), format!("launch_rank_slow{labels} 0")]
        );
    }
}
