//! Why a request gets no further, as its client and the user read it.

use std::time::Duration;

use hyper::{
    Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER},
};

use super::reply::Reply;
use crate::net::{budget::Spent, endpoint::Endpoint};

pub(super) struct Refusal {
    status: StatusCode,
    pub(super) line: String,
    retry_after: Option<Duration>,
}

pub(super) fn only_http_1(target: &Endpoint) -> String {
    format!(
        "refused a connection to {target} that insists on HTTP/2 or another protocol: a host of \
         --secret or --allow-http takes HTTP/1.1; have the client use that, as in its REST transport"
    )
}

impl Refusal {
    pub(super) fn new(status: StatusCode, line: String) -> Self {
        Self {
            status,
            line,
            retry_after: None,
        }
    }

    pub(super) fn forbidden(line: String) -> Self {
        Self::new(StatusCode::FORBIDDEN, line)
    }

    pub(super) fn bad_gateway(line: String) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, line)
    }

    /// The user may paste the rule into a shell, so it ends before any sign that could act there.
    pub(super) fn unlisted(target: &Endpoint, method: &str, path: &str) -> Self {
        let is_odd = |it: char| !it.is_ascii_alphanumeric() && !"/._~%@+-=,:".contains(it);
        let end = path.find(is_odd).or((path.len() > 200).then_some(200));
        let rule = end.map_or(path.into(), |end| format!("{}*", &path[..end]));
        let place = match target.port {
            80 | 443 if target.is_name() => target.host.to_string(),
            _ => target.to_string(),
        };
        Self::forbidden(format!(
            "refused a request to {target}; to allow it, add --allow-http '{method} {place}{rule}'"
        ))
    }

    /// Clients try again after a 429, which only helps with a rate.
    pub(super) fn spent(Spent(rate, retry_after): Spent) -> Self {
        Self {
            status: retry_after.map_or(StatusCode::FORBIDDEN, |_| StatusCode::TOO_MANY_REQUESTS),
            line: format!("the request limit refused a request (--max-requests {rate})"),
            retry_after,
        }
    }

    pub(super) fn into_response(self) -> Response<Reply> {
        let mut response = Response::new(Reply::Own(Some(format!("hutch: {}\n", self.line))));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        if let Some(time) = self.retry_after {
            headers.insert(RETRY_AFTER, (time.as_secs() + 1).into());
        } else if self.status.is_client_error() {
            // The clients of Anthropic and OpenAI go by this.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
