//! Sizes, counts and times, as people type and read them.

use std::time::Duration;

pub use latchwork_bench::units::{grouped, parse_seconds};

/// [`parse_seconds`], for a time that may be 0.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { parse_seconds(text) }
}

/// Reads `4096`, `512K`, `128MB` or `1.5GiB`. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1.0,
        "k" | "kb" | "kib" => 1024.0,
        "m" | "mb" | "mib" => 1024f64.powi(2),
        "g" | "gb" | "gib" => 1024f64.powi(3),
        "t" | "tb" | "tib" => 1024f64.powi(4),
        _ => f64::NAN,
    };
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(size) if (1.0..1e18).contains(&size) => Ok(size as usize),
        _ => Err("expected a size such as 512K, 128M or 2G".into()),
    }
}

pub fn size(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} B");
    }
    let (mut scaled, mut unit) = (bytes as f64 / 1024.0, "KiB");
    for larger in ["MiB", "GiB", "TiB"] {
        if scaled >= 1023.95 {
            (scaled, unit) = (scaled / 1024.0, larger);
        }
    }
    format!("{scaled:.1} {unit}")
}

/// `1 row`, `2 rows`. The digits are plain, for the sake of scripts.
pub fn counted(count: u64, noun: &str) -> String {
    match (count, noun) {
        (1, _) => format!("1 {noun}"),
        (_, "entry") => format!("{count} entries"),
        (_, "process") => format!("{count} processes"),
        _ => format!("{count} {noun}s"),
    }
}

/// A rate in at most six characters.
pub fn compact(rate: f64) -> String {
    match rate {
        0.0 => "0".into(),
        ..99.95 => format!("{rate:.1}"),
        ..9999.5 => format!("{rate:.0}"),
        ..999_950.0 => format!("{:.1}k", rate / 1e3),
        ..999_950_000.0 => format!("{:.1}M", rate / 1e6),
        _ => format!("{:.1}G", rate / 1e9),
    }
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..0.001 => format!("{:.0} us", seconds * 1e6),
        seconds @ ..1.0 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{seconds:.1} s"),
    }
}

/// `part / whole`, if there is a whole.
pub fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// The share of reads that hit, if there were any.
pub fn hit_rate(hits: u64, misses: u64) -> Option<f64> {
    ratio(hits, hits + misses)
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_any_usual_spelling() {
        for text in ["134217728", "128M", "128mb", "128 MiB", "0.125G"] {
            assert_eq!(parse_size(text), Ok(128 << 20), "{text}");
        }
        for text in ["", "M", "-1M", "0", "12 parsecs", "1e99", "nan", "9999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        assert_eq!(size((1 << 20) - 1), "1.0 MiB");
        assert_eq!(compact(999_999.0), "1.0M");
        assert_eq!(grouped(1_002_003), "1,002,003");
    }
}
