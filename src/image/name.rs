//! Images' names as Docker spells them: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.

use std::fmt;

use launch::{Error, Result};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// It shows in full, so `debian` and `docker.io/library/debian:latest` show the same. No part has
/// a character that a URL would have to escape.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Name {
    /// A host, with its port if it has one.
    pub(crate) registry: String,
    pub(crate) repository: String,
    /// A tag or a digest. Of a name with both, only the digest counts.
    pub(crate) version: String,
}

impl Name {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        Self::read(text).map_err(|why| {
            Error::invalid(format!(
                "'{text}' is not an image's name: {why}; write it like debian:12, \
                 ghcr.io/owner/tool:v1 or oci:DIR"
            ))
        })
    }

    fn read(text: &str) -> Result<Self, &'static str> {
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest)),
            None => (text, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((first, rest)) if names_a_host(first) => (first, rest),
            _ => (DOCKER_HUB, rest),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let repository = [if is_official { "library/" } else { "" }, repository].concat();
        if !is_registry(registry) {
            Err("a registry is a host, or HOST:PORT")
        } else if repository.len() > 255 || !repository.split('/').all(is_component) {
            Err("a repository has lower-case letters and digits, joined by '.', '_', '-' or '/'")
        } else if !is_tag(tag) {
            Err(
                "a tag has up to 128 letters, digits, '_', '.' and '-', and starts with no '.' or '-'",
            )
        } else if !digest.is_none_or(is_digest) {
            Err("a digest is 'sha256:' and 64 lower-case hex digits")
        } else {
            Ok(Self {
                registry: registry.into(),
                repository,
                version: digest.unwrap_or(tag).into(),
            })
        }
    }

    pub(crate) fn digest(&self) -> Option<&str> {
        self.version.contains(':').then_some(&self.version)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.digest().is_some() { '@' } else { ':' };
        let (registry, repository) = (&self.registry, &self.repository);
        write!(f, "{registry}/{repository}{mark}{}", self.version)
    }
}

pub(crate) fn is_digest(text: &str) -> bool {
    let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    (text.strip_prefix("sha256:")).is_some_and(|hex| hex.len() == 64 && hex.bytes().all(is_hex))
}

fn names_a_host(first: &str) -> bool {
    first == "localhost" || (first.bytes()).any(|it| matches!(it, b'.' | b':' | b'A'..=b'Z'))
}

fn is_registry(text: &str) -> bool {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (text, "443"),
    };
    let is_label = |label: &str| {
        is_made_of(label, |it| it.is_ascii_alphanumeric() || it == b'-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => is_made_of(address, |it| it.is_ascii_hexdigit() || it == b':'),
        None => host.len() <= 253 && host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_component(text: &str) -> bool {
    let is_plain = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9');
    let joins = |it: &[u8]| matches!(it, b"." | b"_" | b"__") || it.iter().all(|&it| it == b'-');
    let bytes = text.as_bytes();
    bytes.first().is_some_and(is_plain)
        && bytes.last().is_some_and(is_plain)
        && bytes.split(is_plain).all(joins)
}

fn is_tag(text: &str) -> bool {
    text.len() <= 128
        && !matches!(text.as_bytes(), [b'.' | b'-', ..])
        && is_made_of(text, |it| {
            it.is_ascii_alphanumeric() || b"_.-".contains(&it)
        })
}

fn is_made_of(text: &str, allowed: fn(u8) -> bool) -> bool {
    !text.is_empty() && text.bytes().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::Name;
    use crate::fuzz::dice::Dice;

    const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    const SPELLINGS: [(&str, &str); 10] = [
        ("debian", "docker.io/library/debian:latest"),
        ("docker.io/debian:12", "docker.io/library/debian:12"),
        ("index.docker.io/a/b:_V1.0-x", "docker.io/a/b:_V1.0-x"),
        ("a__b/c--d.e/f_g", "docker.io/a__b/c--d.e/f_g:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("localhost/a", "localhost/a:latest"),
        ("Host/a", "Host/a:latest"),
        ("ghcr.io/a:1", "ghcr.io/a:1"),
        ("host:5000/a/b", "host:5000/a/b:latest"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
    ];

    fn in_full(text: &str) -> Option<String> {
        Some(Name::parse(text).ok()?.to_string())
    }

    #[test]
    fn a_name_means_what_it_does_to_docker() {
        for (text, full) in SPELLINGS {
            assert_eq!(in_full(text).as_deref(), Some(full));
        }
        let pinned = format!("docker.io/library/a@{DIGEST}");
        assert_eq!(in_full(&format!("a:1@{DIGEST}")), Some(pinned));
        let bad = "|A|a/B|a/|/a|a//b|a/../b|../a|a:|a:-1|a:1:2|a:1/2/|a___b|a-|a.-b|a b|a@|a@sha256:0|\
                   https://a.io/b|a.io:/b|a.io:65536/b|a.io:+1/b|-a.io/b|[]/a|u@a.io/b|a?b|é";
        let long = ["a".repeat(256), format!("a:{}", "1".repeat(129))];
        for text in bad.split('|').chain(long.iter().map(String::as_str)) {
            assert_eq!(in_full(text), None, "{text}");
        }
    }

    #[test]
    fn a_name_reads_back_as_it_shows_and_is_safe_in_a_url() {
        let (mut dice, mut accepted) = (Dice::new(), 0);
        let pinned = format!("a.io/b:1@{DIGEST}");
        for _ in 0..20_000 {
            let mut bytes = SPELLINGS[dice.below(SPELLINGS.len())].0.as_bytes().to_vec();
            dice.mutate(&mut bytes, pinned.as_bytes());
            let Ok(name) = Name::parse(&String::from_utf8_lossy(&bytes)) else {
                continue;
            };
            let full = name.to_string();
            assert_eq!(Name::parse(&full).as_ref(), Ok(&name));
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "/:@._-[]".contains(it);
            assert!(full.chars().all(is_plain) && !full.contains("/."), "{full}");
            accepted += 1;
        }
        assert!((1000..19_000).contains(&accepted), "{accepted}");
    }
}
