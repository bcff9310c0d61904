//! Secrets on the supervisor's side: where their values come from, and what stands for them inside.

use std::{env, fmt};

use launch::{
    Error, Result,
    spec::{HostRule, Hosts, Secret},
    text_file,
};
use serde::{Deserialize, Serialize};

use crate::view::is_system;

/// Anything shorter would be found in replies by chance, and could be guessed.
const SHORTEST: usize = 8;
const LONGEST: usize = 8192;
/// The least that a placeholder has after its prefix.
const SHORTEST_BODY: usize = 21;
/// How providers start every key, which clients check. A guess could give a part of a secret away.
const PREFIXES: &str = "sk-ant-api03- sk-ant-oat01- sk-ant-admin01- sk-ant- sk-proj- sk-svcacct- \
    sk-admin- sk-or-v1- sk- sk_live_ sk_test_ rk_live_ rk_test_ github_pat_ ghp_ gho_ ghs_ ghu_ \
    glpat- xoxb- xoxp- xapp- AIza hf_ npm_ pypi- gsk_ xai- pplx- r8_ e2b_ tvly- nvapi-";

/// A secret with its value.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) name: String,
    pub(crate) hosts: Vec<HostRule>,
    pub(crate) value: String,
    pub(crate) placeholder: String,
}

/// As `--secret` takes it.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = Vec::from_iter(self.hosts.iter().map(ToString::to_string));
        write!(f, "{}@{}", self.name, hosts.join(","))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn refuse(secret: &Secret, why: impl fmt::Display) -> Error {
    Error::invalid(format!("--secret {}: {why}", secret.shown_name()))
}

/// Gives the secret its value. False if it is optional, and the caller has none.
pub(crate) fn fetch(secret: &mut Secret) -> Result<bool> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    if secret.name.is_empty() || !secret.name.bytes().all(is_word) || secret.hosts.is_empty() {
        *secret = Secret::default();
        return Err(Error::invalid(
            "--secret takes NAME@HOST, where NAME is the name of your variable and not its value",
        ));
    }
    let value = match (&secret.value, &secret.file) {
        (Some(_), Some(_)) => return Err(refuse(secret, "give a value or a file, not both")),
        (Some(_), None) => return Ok(true),
        // A pool reads it for each sandbox.
        (None, Some(file)) if file.exists() && !file.is_file() => {
            return Err(refuse(secret, "its file must be a regular one"));
        }
        (None, Some(file)) if file.canonicalize().is_ok_and(|it| is_system(&it)) => {
            return Err(refuse(
                secret,
                "every sandbox can read its file; keep that in your home",
            ));
        }
        (None, Some(file)) => text_file::read("secret's file", file)?,
        (None, None) => match env::var_os(&secret.name).filter(|it| !it.is_empty()) {
            Some(value) => value.to_string_lossy().into(),
            None if secret.optional => return Ok(false),
            None => return Err(refuse(secret, "you have no such variable; export it")),
        },
    };
    secret.value = Some(value);
    Ok(true)
}

impl Key {
    /// `secret` has been fetched.
    #[inline(never)]
    pub(crate) fn new(secret: &Secret) -> Result<Self> {
        let value = secret.value.as_deref().unwrap_or_default().trim();
        if !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(refuse(
                secret,
                "its value must be one line of plain ASCII, as an HTTP header is",
            ));
        }
        if !(SHORTEST..=LONGEST).contains(&value.len()) {
            return Err(refuse(
                secret,
                format_args!(
                    "its value must have {SHORTEST} to {LONGEST} characters; pass one that is no \
                     secret with --env"
                ),
            ));
        }
        let host = |text: &str| match text.parse::<HostRule>() {
            Ok(rule) if is_narrow(&rule) => rule.check().map(|()| rule),
            Ok(rule) => Err(refuse(
                secret,
                format_args!("{rule} would send it to anyone there; name each host"),
            )),
            Err(why) => Err(refuse(secret, why)),
        };
        Ok(Self {
            name: secret.name.clone(),
            hosts: secret.hosts.split(',').map(host).collect::<Result<_>>()?,
            placeholder: placeholder(&secret.name, value),
            value: value.into(),
        })
    }

    /// Refuses text for the sandbox that has the value. `place` names it in the error.
    pub(crate) fn keep_from(&self, place: &str, text: &[u8]) -> Result<()> {
        match launch::holds(text, &self.value) {
            false => Ok(()),
            true => Err(Error::invalid(format!(
                "{place} holds the value of the secret {0}; use the variable {0} inside, and quote \
                 '${0}' so that your own shell leaves it alone",
                self.name
            ))),
        }
    }
}

fn is_narrow(rule: &HostRule) -> bool {
    match &rule.hosts {
        Hosts::Any => false,
        Hosts::Range(range) => range.is_single(),
        Hosts::Below(parent) => parent.contains('.'),
        Hosts::Name(_) | Hosts::Loopback => true,
    }
}

/// It has only the prefix and the length of the value, so it is the same in each run: programs
/// save it in a kept home.
fn placeholder(name: &str, value: &str) -> String {
    let prefix = PREFIXES.split(' ').find(|it| value.starts_with(it));
    let (prefix, mark) = (prefix.unwrap_or(""), sha1_smol::Sha1::from(name).digest());
    let length = value.len().max(prefix.len() + SHORTEST_BODY);
    let mut text = format!("{prefix}hutch{}", mark.to_string().repeat(length / 40 + 1));
    text.truncate(length);
    text
}
