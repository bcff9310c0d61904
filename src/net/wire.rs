//! What the supervisor and the relay say to each other. A [`RelaySetup`] and then [`RelayOrder`]s
//! get one answer each. Warnings for the user go the other way, as text on a second channel. With a
//! policy, a log or a trace, a third carries a [`ConnectionReport`] on each connection.

use std::time::Duration;

use launch::spec::HostRule;
use serde::{Deserialize, Serialize};

use super::{plan::Allowlist, proxy::Proxies};
use crate::{
    events::ConnectionEnd,
    helper::{self, HelperRole},
};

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
    pub(crate) allowlist: Allowlist,
    pub(crate) proxies: Proxies,
    pub(crate) has_log: bool,
}

/// The answer is how many connections were cut.
#[derive(Serialize, Deserialize)]
pub(crate) enum RelayOrder {
    Allow(HostRule),
    Revoke(HostRule),
    /// Is answered once every refusal so far has been sent as a warning.
    Flush,
    /// The sandbox's processes have gone. It has no answer but on the channel that it carries: what
    /// was lost, if anything, once all that they sent has gone out. Closing that channel hurries
    /// it.
    Deliver,
    /// Is answered once every connection has been cut and reported. It comes last.
    Finish,
}

/// What the relay tells a supervisor that has given it a channel for them.
#[derive(Serialize, Deserialize)]
pub(crate) enum ConnectionReport {
    /// Carries the channel for its verdicts, which the relay closes if it no longer cares.
    Question(Question),
    /// Its `number` is the id of its question, if it came so far.
    Ended(ConnectionEnd),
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

/// So short that it fits in a packet, however JSON spells it.
pub(crate) fn shorten(reason: &str) -> String {
    reason[..reason.floor_char_boundary(SHORT / 8)].into()
}
