//! Sizes, durations and counts as people write them. Flags and config files share one spelling.

use std::{fmt, marker::PhantomData, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const SIZE_UNITS: &str = "kmgt";

/// Splits "1.5 GiB" into 1.5 and "gib".
fn split_number(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text[..text.len() - unit.len()].parse().ok()?;
    Some((number, unit.trim().to_ascii_lowercase()))
}

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a size; write a number and a unit, such as 512M");
        let (number, unit) = split_number(text).ok_or_else(wrong)?;
        let power = match unit.strip_prefix(|it| SIZE_UNITS.contains(it)) {
            Some("" | "b" | "i" | "ib") => 1 + SIZE_UNITS.find(&unit[..1]).ok_or_else(wrong)?,
            None if unit == "b" => 0,
            _ => return Err(wrong()),
        };
        let bytes = number * (1u64 << (10 * power)) as f64;
        if bytes > (1u64 << 60) as f64 {
            return Err(format!(
                "{text:?} is too large; write \"none\" to lift a limit"
            ));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut number, mut unit) = (self.0, 'b');
        for larger in SIZE_UNITS.chars() {
            if number == 0 || number % 1024 != 0 {
                break;
            }
            (number, unit) = (number / 1024, larger);
        }
        write!(f, "{number}{}", unit.to_ascii_uppercase())
    }
}

/// A length of time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a duration; write 30, 500ms, 2s, 5m or 1h30m");
        let (mut seconds, mut rest, mut last) = (0.0, text.trim(), f64::INFINITY);
        loop {
            let after = rest.trim_start_matches(|it: char| !it.is_ascii_alphabetic());
            let after = after.trim_start_matches(|it: char| it.is_ascii_alphabetic());
            let (number, unit) =
                split_number(&rest[..rest.len() - after.len()]).ok_or_else(wrong)?;
            let length = match unit.as_str() {
                "ms" => 0.001,
                // In "1h30" the last part could be minutes or seconds.
                "" if last.is_infinite() => 1.0,
                "s" | "sec" => 1.0,
                "m" | "min" => 60.0,
                "h" => 3600.0,
                "d" => 86400.0,
                _ => return Err(wrong()),
            };
            if length >= last {
                return Err(wrong());
            }
            (seconds, rest, last) = (seconds + number * length, after, length);
            if rest.is_empty() {
                break;
            }
        }
        if seconds > f64::from(u32::MAX) {
            return Err(format!(
                "{text:?} is too long; write \"none\" to lift a limit"
            ));
        }
        Ok(Self(Duration::from_secs_f64(seconds)))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.subsec_nanos() {
            0 => write!(f, "{}s", self.0.as_secs()),
            _ => write!(f, "{}ms", self.0.as_micros() as f64 / 1000.0),
        }
    }
}

/// A number of processes and threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Count(pub u64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |_| format!("{text:?} is not a count; write a whole number, such as 64");
        text.trim().parse().map(Self).map_err(wrong)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A share of the processors, where 1 is one whole core.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cores(pub f64);

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match split_number(text) {
            Some((cores, unit)) if unit.is_empty() => Ok(Self(cores)),
            _ => Err(format!("{text:?} is not a number of CPUs; write 2 or 0.5")),
        }
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A limit that the caller set: a value, or `none` to lift the default.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limit<T>(pub Option<T>);

impl<T: FromStr<Err = String>> FromStr for Limit<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        text.parse().map(|value| Self(Some(value)))
    }
}

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for Limit<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Spelled(PhantomData))
    }
}

impl<T: fmt::Display> fmt::Display for Limit<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("none"),
        }
    }
}

impl<T: fmt::Display> Serialize for Limit<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// Reads a string or a number the way its flag would.
struct Spelled<T>(PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for Spelled<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_every_spelling() {
        for text in ["512M", "512mb", "512 MiB", "512Mi", " 0.5g ", "536870912B"] {
            assert_eq!(text.parse(), Ok(ByteSize(512 << 20)), "{text}");
        }
        assert_eq!(ByteSize(1536 << 20).to_string(), "1536M");
    }

    #[test]
    fn sizes_need_a_known_unit() {
        for text in [
            "512",
            "",
            "M",
            "-1G",
            "1,5G",
            "1e3M",
            "5 bits",
            "1.2.3G",
            "99999999T",
        ] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_default_to_seconds() {
        for (text, ms) in [
            ("30", 30_000),
            ("500ms", 500),
            ("1.5 s", 1500),
            ("5m", 300_000),
            ("1m30s", 90_000),
            ("1d 1h 5ms", 90_000_005),
        ] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_millis(ms))), "{text}");
        }
        for text in [
            "soon",
            "",
            "1h30",
            "1s1m",
            "1m-1s",
            "-1",
            "2 days",
            "99999999999h",
        ] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
