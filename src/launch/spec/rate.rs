//! A number of connections: in all, or in any stretch of a given length.

use std::{fmt, str::FromStr};

use super::{Count, Span};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    pub period: Option<Span>,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a count or a rate; write 100 or 10/1s");
        let (count, period) = match text.split_once('/').map(|(n, per)| (n, per.trim())) {
            None => (text, None),
            Some((count, unit @ ("s" | "m" | "min" | "h"))) => (count, Some(format!("1{unit}"))),
            Some((count, period)) => (count, Some(period.into())),
        };
        let Count(count) = count.parse().map_err(|_| wrong())?;
        match period.map(|period| period.parse::<Span>()).transpose() {
            Ok(period) if period.is_none_or(|span| span.0.as_millis() > 0) => {
                Ok(Self { count, period })
            }
            _ => Err(wrong()),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.count)?;
        self.period.map_or(Ok(()), |period| write!(f, "/{period}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_count_with_an_optional_period() {
        for (text, read) in [("100", "100"), ("10/s", "10/1s"), ("5 / 2m", "5/120s")] {
            assert_eq!(text.parse::<Rate>().unwrap().to_string(), read);
        }
        for text in ["", "-1", "1.5", "10/", "10/0s", "/1s", "10/day"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }
}
