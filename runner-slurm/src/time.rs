//! Lengths of time, as Slurm writes them.

use crate::input::count;

/// Reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. Words such as `UNLIMITED` give `None`.
pub fn seconds(text: &str) -> Option<u64> {
    let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let parts: Vec<_> = rest.split(':').map(count).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, parts.as_slice()) {
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (Some(_), &[hours]) => (hours, 0, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (None, &[minutes]) => (0, minutes, 0),
        _ => return None,
    };
    Some(((days.map_or(Some(0), count)? * 24 + hours) * 60 + minutes) * 60 + seconds)
}

/// The value of `--time`, which Slurm rounds up to minutes. Zero means no limit.
pub(crate) fn limit_in_seconds(text: &str) -> Option<u64> {
    seconds(text).filter(|seconds| *seconds > 0).map(|seconds| seconds.next_multiple_of(60))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_is_read() {
        let all = ["5", "4:59", "1:00:01", "2-1", "0-0:3", "1-00:00:07"].map(seconds);
        assert_eq!(all, [300, 299, 3601, 49 * 3600, 180, 86407].map(Some));
        assert_eq!(["UNLIMITED", "INVALID", "", "-1", "1:2:3:4"].map(seconds), [None; 5]);
        assert_eq!(["0", "0:10"].map(limit_in_seconds), [None, Some(60)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_time_is_read_back(days in any::<u32>(), hours in 0..24u64, rest in 0..3600u64) {
            let text = format!("{days}-{hours:02}:{:02}:{:02}", rest / 60, rest % 60);
            prop_assert_eq!(seconds(&text), Some((u64::from(days) * 24 + hours) * 3600 + rest));
        }
    }
}
