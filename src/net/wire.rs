//! What the supervisor and the relay say to each other. A [`RelaySetup`] and then [`RelayOrder`]s
//! get one answer each. Warnings for the user go the other way, as text on a second channel. With a
//! policy, a log or a trace, a third carries a [`ConnectionReport`] on each connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{allowlist::Allowlist, proxy::Proxies};
use crate::{
    events::{ConnectionEnd, HttpRequest},
    helper::{self, HelperRole},
};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("relay");
pub(crate) const RELAY: HelperRole = HelperRole {
    name: "network relay",
    arguments: &[SUBCOMMAND],
    longest_message: 32 << 20,
    lingers: false,
};
/// The limit on every other channel.
pub(crate) const SHORT: usize = 16 << 10;
/// The longest that `RelayOrder::Deliver` waits.
pub(crate) const DELIVERY_TIME: Duration = Duration::from_secs(30);

/// Carries the channel for warnings, any for reports, and the sockets inside the sandbox. The
/// answer is the text of an error, if there is one.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelaySetup {
    pub(crate) allowlist: Allowlist,
    pub(crate) proxies: Proxies,
    pub(crate) has_log: bool,
    /// Without these, the relay goes without a layer that the host lacks.
    pub(crate) needs_landlock: bool,
    pub(crate) needs_seccomp: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RelayOrder {
    /// The answer is how many connections were cut.
    Replace(Box<Allowlist>),
    /// Has the certificates by which hosts are verified. The answer is that of the sandbox's own
    /// authority, or an error. Both are PEM text.
    MakeAuthority(String),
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
    /// A request that the relay has refused by itself. Its `number` is the id of its connection.
    Refused(HttpRequest),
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
    /// Set if it is about a request on a connection that has been allowed.
    pub(crate) request: Option<RequestHead>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RequestHead {
    pub(crate) method: String,
    /// Each way to read its path, the normal one first.
    pub(crate) paths: Vec<String>,
    /// The names of the secrets that it carries.
    pub(crate) secrets: Vec<String>,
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
    reason[..reason.floor_char_boundary(SHORT / 16)].into()
}
