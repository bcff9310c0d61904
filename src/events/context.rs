//! W3C trace contexts.

use serde::{Deserialize, Serialize};

/// Names one span.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Context {
    pub(crate) trace: [u8; 16],
    pub(crate) span: [u8; 8],
    pub(crate) is_sampled: bool,
}

impl Context {
    /// The standard has a malformed `traceparent` ignored.
    pub(crate) fn parse(traceparent: &str) -> Option<Self> {
        let mut parts = traceparent.trim().split('-');
        let [version] = bytes(parts.next()?)?;
        let (trace, span) = (bytes(parts.next()?)?, bytes(parts.next()?)?);
        let [flags] = bytes(parts.next()?)?;
        // Later versions may add parts.
        let is_whole = version != 0xff && (version != 0 || parts.next().is_none());
        (is_whole && trace != [0; 16] && span != [0; 8]).then_some(Self {
            trace,
            span,
            is_sampled: flags & 1 != 0,
        })
    }
}

fn bytes<const N: usize>(hex: &str) -> Option<[u8; N]> {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    if hex.len() != 2 * N || !hex.bytes().all(is_digit) {
        return None;
    }
    let number = u128::from_str_radix(hex, 16).ok()?;
    number.to_be_bytes()[16 - N..].try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_joined() {
        let (trace, span) = ("0123456789abcdef0123456789abcdef", "00000000000000ff");
        let parsed = Context::parse(&format!("00-{trace}-{span}-03")).unwrap();
        assert_eq!(
            (parsed.trace[1], parsed.span[7], parsed.is_sampled),
            (0x23, 0xff, true)
        );
        assert!(Context::parse(&format!("01-{trace}-{span}-01-more")).is_some());
        for malformed in [
            String::new(),
            format!("00-{trace}-{span}"),
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{trace}-{span}-+1"),
            format!("00-{}-{span}-01", trace.to_uppercase()),
            format!("00-{}-{span}-01", "0".repeat(32)),
            format!("00-{trace}-{}-01", "0".repeat(16)),
        ] {
            assert_eq!(Context::parse(&malformed), None, "{malformed}");
        }
    }
}
