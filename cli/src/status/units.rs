//! Numbers in a few characters.

pub use launch_supervisor::jobs::units::{bytes, goodput, ranges, time};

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
        assert_eq!([-2.1e6, 3.0, 2.1e6].map(growth), ["-2.0M", "0", "+2.0M"]);
        assert_eq!(
            [0.0, 0.004, 2.5, 12.34, 99.96].map(rate),
            ["0", "0.004", "2.50", "12.3", "100"]
        );
    }
}
