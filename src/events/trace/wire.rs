//! What the supervisor tells the exporter: one JSON packet for each message, a `TraceSetup` and
//! then `Message`s. Nothing is sent back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::OtlpSettings;
use crate::{
    events::Context,
    helper::{self, HelperRole},
};

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("export-traces");
pub(crate) const EXPORTER: HelperRole = HelperRole {
    name: "trace exporter",
    arguments: &[SUBCOMMAND],
    longest_message: helper::PACKET,
    // It may still be talking to the collector.
    lingers: true,
};

pub(crate) type Attributes = BTreeMap<String, Value>;

#[derive(Serialize, Deserialize)]
pub(crate) struct TraceSetup {
    pub(crate) settings: OtlpSettings,
    pub(crate) at_ns: u64,
    pub(crate) sandbox: Context,
    pub(crate) parent: Option<Context>,
    pub(crate) trace_state: String,
    /// For every span.
    pub(crate) identity: Attributes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Message {
    pub(crate) at_ns: u64,
    /// How many messages have been lost so far.
    pub(crate) dropped: u64,
    pub(crate) step: TraceStep,
    pub(crate) attributes: Attributes,
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TraceStep {
    /// Adds attributes to the sandbox's span.
    Describe,
    /// A command or a cell starts. `caller` is the span that asked for it.
    Begin {
        number: u64,
        name: String,
        caller: Option<Context>,
    },
    End {
        number: u64,
    },
    /// A whole span, which ends now.
    Span {
        name: String,
        lasted_ns: u64,
        is_client: bool,
    },
    /// An event on the sandbox's span.
    Moment {
        name: String,
    },
    /// Ends the sandbox's span.
    Exit,
}
