//! Numbers in a few characters.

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

/// `0`, `512K`, `1.5G` or `12G`, in powers of 1024.
pub fn bytes(bytes: f64) -> String {
    let (mut size, mut units) = (bytes / 1024.0, "KMGTP".chars());
    let mut unit = units.next();
    while size >= 999.5
        && let Some(larger) = units.next()
    {
        (size, unit) = (size / 1024.0, Some(larger));
    }
    match unit {
        Some(unit) if size >= 9.95 => format!("{size:.0}{unit}"),
        Some(unit) if size >= 0.05 => format!("{size:.1}{unit}"),
        _ => "0".to_owned(),
    }
}

/// A change in bytes, with its sign.
pub fn growth(change: f64) -> String {
    match bytes(change.abs()) {
        size if size == "0" => size,
        size => format!("{}{size}", if change < 0.0 { '-' } else { '+' }),
    }
}

pub fn rate(rate: f64) -> String {
    let decimals = [99.95, 9.995, 0.09995].iter().take_while(|limit| rate < **limit).count();
    format!("{rate:.*}", if rate == 0.0 { 0 } else { decimals })
}

pub fn percent(percent: f64) -> String {
    format!("{percent:.0}%")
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
        assert_eq!([-2.1e6, 3.0, 2.1e6].map(growth), ["-2.0M", "0", "+2.0M"]);
        assert_eq!(
            [0.0, 0.004, 2.5, 12.34, 99.96].map(rate),
            ["0", "0.004", "2.50", "12.3", "100"]
        );
    }
}
