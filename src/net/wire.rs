//! What the supervisor and the relay say to each other. An [`RelaySetup`] and then [`RelayOrder`]s get one
//! answer each. Warnings for the user go the other way, as text on a second channel. With a policy,
//! a log or a trace, a third carries a [`ConnectionReport`] on each connection.

use std::{fmt::Display, str::FromStr, time::Duration};

use launch::spec::{AddressRange, ByteSize, HostRule, Rate};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::proxy::Proxies;
use crate::helper::{self, HelperRole};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("relay");
pub(crate) const RELAY: HelperRole = HelperRole {
    name: "network relay",
    arguments: &[SUBCOMMAND],
    longest_message: 4 << 20,
    lingers: false,
};
/// The limit on every other channel.
pub(crate) const SHORT: usize = 8192;
/// The longest that `RelayOrder::Deliver` waits.
pub(crate) const DELIVERY_TIME: Duration = Duration::from_secs(30);

/// Carries the channel for warnings, any for reports, and the sockets inside the sandbox. The
/// answer is the text of an error, if there is one.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelaySetup {
    pub(crate) rules: Vec<AsText<HostRule>>,
    /// Whether connections that no rule allows are to be asked about too.
    pub(crate) holds_unlisted: bool,
    pub(crate) private: Vec<AsText<AddressRange>>,
    pub(crate) max_connections: Option<AsText<Rate>>,
    pub(crate) max_bytes: Option<AsText<ByteSize>>,
    pub(crate) proxies: Proxies,
    pub(crate) has_log: bool,
}

/// The answer is how many connections were cut.
#[derive(Serialize, Deserialize)]
pub(crate) enum RelayOrder {
    Allow(AsText<HostRule>),
    Revoke(AsText<HostRule>),
    /// Is answered once every refusal so far has been sent as a warning.
    Flush,
    /// The sandbox's processes have gone. It has no answer but on the channel that it carries: what
    /// was lost, if anything, once all that they sent has gone out. Closing that channel hurries it.
    Deliver,
    /// Is answered once every connection has been cut and reported. It comes last.
    Finish,
}

/// A value that travels as people write it.
pub(crate) struct AsText<T>(pub(crate) T);

impl<T: Display> Serialize for AsText<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for AsText<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = String::deserialize(from)?;
        text.parse().map(Self).map_err(de::Error::custom)
    }
}

/// What the relay tells a supervisor that has given it a channel for them.
#[derive(Serialize, Deserialize)]
pub(crate) enum ConnectionReport {
    /// Carries the channel for its verdicts, which the relay closes if it no longer cares.
    Question(Question),
    Ended(Passage),
    /// So many refusals came too fast to be told.
    Dropped(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Question {
    pub(crate) id: u64,
    pub(crate) host: String,
    pub(crate) port: u16,
    /// Whether a rule allows it.
    pub(crate) is_listed: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Clearance {
    Allowed,
    Refused(String),
    /// A person is being asked, and another verdict follows.
    Held,
}

/// A connection that is over, or a refused look-up.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Passage {
    /// That of its question, if it came so far.
    pub(crate) id: Option<u64>,
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    pub(crate) refused: Option<String>,
    pub(crate) sent_bytes: u64,
    pub(crate) received_bytes: u64,
    pub(crate) wall_ms: f64,
}

/// So short that it fits in a packet, however JSON spells it.
pub(crate) fn shorten(reason: &str) -> String {
    reason[..reason.floor_char_boundary(SHORT / 8)].into()
}
