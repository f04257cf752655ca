//! Times, sizes, ranks and goodput in a few characters, for the report and for `launch status`.

use std::collections::BTreeSet;

use super::TimeAccount;

/// `0-4,6`.
pub fn ranges(ranks: impl IntoIterator<Item = u32>) -> String {
    let sorted = Vec::from_iter(BTreeSet::from_iter(ranks));
    let runs =
        sorted.chunk_by(|one, next| one.checked_add(1) == Some(*next)).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect(),
        });
    runs.collect::<Vec<_>>().join(",")
}

/// `0.4s`, `42s`, `5m07s`, `3h05m` or `2d04h`.
pub fn time(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if seconds < 9.95 => format!("{:.1}s", seconds.max(0.0)),
        ..60 => format!("{whole}s"),
        60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        3600..86400 => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
        _ => format!("{}d{:02}h", whole / 86400, whole / 3600 % 24),
    }
}

/// `0`, `512K`, `1.5G` or `12G`, in powers of 1024, for a table.
pub fn bytes(bytes: f64) -> String {
    scaled(bytes).map_or_else(|| "0".to_owned(), |(number, unit)| format!("{number}{unit}"))
}

/// `512 MiB` or `7.9 GiB`, for a sentence.
pub(crate) fn size(bytes: u64) -> String {
    let (number, unit) = scaled(bytes as f64).unwrap_or(("0".to_owned(), 'K'));
    format!("{number} {unit}iB")
}

/// A size in at most three characters, and the letter of its unit. `None` if it rounds to zero.
fn scaled(bytes: f64) -> Option<(String, char)> {
    let (mut size, mut unit) = (bytes / 1024.0, 'K');
    for larger in "MGTP".chars() {
        if size >= 999.5 {
            (size, unit) = (size / 1024.0, larger);
        }
    }
    let decimals = usize::from(size < 9.95);
    (size >= 0.05).then(|| (format!("{size:.decimals$}"), unit))
}

/// `goodput 91.2%; starting 6m00s, repeating 5m07s`, if any time has passed.
pub fn goodput(account: TimeAccount) -> Option<String> {
    let parts = [
        ("starting", account.starting),
        ("detecting", account.detecting),
        ("stopping", account.stopping),
        ("waiting", account.waiting),
        ("repeating", account.repeating),
    ];
    // Less than this would be shown as no time at all.
    let parts = parts.iter().filter(|(_, seconds)| *seconds >= 0.05);
    let parts = Vec::from_iter(parts.map(|(name, it)| format!("{name} {}", time(*it))));
    let rest = if parts.is_empty() { String::new() } else { format!("; {}", parts.join(", ")) };
    Some(format!("goodput {:.1}%{rest}", account.goodput()? * 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_into_the_next_unit() {
        let times = [-1.0, 0.42, 9.96, 59.6, 307.0, 11100.0, 187_200.0].map(time);
        assert_eq!(times, ["0.0s", "0.4s", "10s", "1m00s", "5m07s", "3h05m", "2d04h"]);
        let sizes = [0.0, 512e3, 1_048_000.0, 1.6e9, 13e9].map(bytes);
        assert_eq!(sizes, ["0", "500K", "1.0M", "1.5G", "12G"]);
        assert_eq!([0, 512 << 20, 3 << 30].map(size), ["0 KiB", "512 MiB", "3.0 GiB"]);
    }

    #[test]
    fn goodput_lists_only_the_parts_that_took_time() {
        let account = TimeAccount { useful: 270.0, starting: 30.0, ..TimeAccount::default() };
        assert_eq!(goodput(account).unwrap(), "goodput 90.0%; starting 30s");
        assert_eq!(goodput(TimeAccount::default()), None);
    }
}
