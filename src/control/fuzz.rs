//! What must hold for any line that a client sends.

use std::time::Duration;

use serde_json::{Value, json};

use super::Request;
use crate::live::{NewGrant, Resource, duration};

/// Says whether the bytes are a request.
pub fn control(bytes: &[u8]) -> bool {
    let Ok(request) = Request::parse(bytes) else {
        return false;
    };
    let line = serde_json::to_string(&request.versioned()).unwrap();
    assert!(!line.contains('\n'));
    let again = Request::parse(line.as_bytes()).unwrap_or_else(|why| panic!("{line}: {why}"));
    assert_eq!(without_times(&request), without_times(&again));
    match request {
        Request::Exec(exec) => {
            if let Ok(timeout) = duration(exec.timeout, "it") {
                assert_ne!(timeout, Some(Duration::ZERO));
            }
        }
        Request::Grant(grant) => {
            if let Ok(new) = NewGrant::try_from(grant) {
                assert!(!matches!(new.resource, Resource::Path(path) if path.is_relative()));
                assert_ne!(new.lasts, Some(Duration::ZERO));
            }
        }
        _ => {}
    }
    true
}

/// Reading a fraction may change its last digit.
fn without_times(request: &Request) -> Value {
    let mut members = json!(request);
    (members["seconds"], members["timeout"]) = (Value::Null, Value::Null);
    members
}
