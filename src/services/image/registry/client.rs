//! One repository of a registry, spoken to as the OCI distribution specification says. An error is
//! the end of a sentence for the user.

use std::sync::{Mutex, OnceLock, atomic::Ordering::Relaxed};

use base64::{Engine, engine::general_purpose::STANDARD};
use docker_credential::DockerCredential::{IdentityToken, UsernamePassword};
use launch::lock;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Method, StatusCode};

use super::{
    challenge::Challenge,
    login::Login,
    web::{self, Answer, Failure, Request, Response, Web},
};
use crate::{
    image::name::{DOCKER_HUB, Name, is_digest},
    services::image::oci::{Digest, MAX_DOCUMENT},
};

const MANIFESTS: Option<(&str, &str)> = Some((
    "accept",
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, \
     application/vnd.docker.distribution.manifest.v2+json",
));
const DIGEST: &str = "docker-content-digest";
/// For a token, or the words of a refusal.
const MAX_ANSWER: u64 = 1 << 20;

pub(super) struct Client<'a> {
    pub(super) name: &'a Name,
    pub(super) web: Web,
    /// Looked up only when the registry asks, as a credential helper may ask the user in turn.
    login: OnceLock<Login>,
    authorization: Mutex<Option<String>>,
}

impl<'a> Client<'a> {
    pub(super) fn new(name: &'a Name) -> Self {
        Self {
            name,
            web: Web::default(),
            login: OnceLock::new(),
            authorization: Mutex::default(),
        }
    }

    /// The digest that the name has now, if the registry will say.
    pub(super) fn present_digest(&self) -> Result<Option<String>, String> {
        let path = format!("manifests/{}", self.name.version);
        let response = self.ask(Method::HEAD, &path, MANIFESTS)?.response;
        let digest = web::header(&response, DIGEST).filter(|_| response.status().is_success());
        Ok(digest.map(Into::into))
    }

    /// The manifest or index with this tag or digest.
    pub(super) fn manifest(&self, version: &str) -> Result<Vec<u8>, String> {
        let mut failures = 0;
        let (bytes, claimed) = loop {
            let response = self.get(&format!("manifests/{version}"), MANIFESTS)?;
            let claimed = web::header(&response, DIGEST)
                .unwrap_or_default()
                .to_owned();
            failures += 1;
            match web::read(response, MAX_DOCUMENT, "its manifest") {
                Err(Failure::Passing(_)) if self.web.pause(failures, None) => {}
                read => break (read?, claimed),
            }
        };
        // This comes first, as such a manifest's digest leaves its signature out.
        if serde_json::from_slice::<Value>(&bytes).is_ok_and(|it| it["schemaVersion"] == 1) {
            return Err("its manifest has Docker's schema 1, which is obsolete; use a newer image, or convert it with `skopeo copy docker://REF oci:DIR`".into());
        }
        let found = Digest::of(&bytes);
        match [version, &claimed].into_iter().find(|it| is_digest(it)) {
            Some(wanted) if wanted != found.as_str() => Err(format!(
                "the manifest {wanted} has the digest {found}, so it is damaged or was replaced"
            )),
            _ => Ok(bytes),
        }
    }

    /// Gets `path` below the repository, and takes only a success.
    pub(super) fn get(
        &self,
        path: &str,
        header: Option<(&'static str, &str)>,
    ) -> Result<Response, String> {
        let answer = self.ask(Method::GET, path, header)?;
        match answer.response.status().is_success() {
            true => Ok(answer.response),
            false => Err(self.refusal("the registry", answer)),
        }
    }

    /// Logs in if the registry wants that, and again when a token has run out.
    fn ask(
        &self,
        method: Method,
        path: &str,
        header: Option<(&'static str, &str)>,
    ) -> Result<Answer, String> {
        let send = |authorization: Option<&str>| loop {
            let url = self.url(path);
            let request = Request {
                method: method.clone(),
                url: &url,
                header,
                authorization,
                form: "",
            };
            match self.web.send(&request) {
                Err(Failure::NoTls(_)) if self.falls_back(&url) => {}
                outcome => return outcome,
            }
        };
        let sent = lock(&self.authorization).clone();
        let answer = send(sent.as_deref())?;
        // Another host could otherwise name a token server of its own, and be sent the password.
        if answer.response.status() != StatusCode::UNAUTHORIZED || answer.elsewhere.is_some() {
            return Ok(answer);
        }
        let mut current = lock(&self.authorization);
        // If it differs, another download has just done this.
        if *current == sent {
            let Some(new) = self.authorize(&answer.response)? else {
                return Ok(answer);
            };
            *current = Some(new);
        }
        let authorization = current.clone();
        drop(current);
        Ok(send(authorization.as_deref())?)
    }

    fn url(&self, path: &str) -> String {
        let scheme = if self.web.allows_plain.load(Relaxed) {
            "http"
        } else {
            "https"
        };
        let host = match self.name.registry.as_str() {
            DOCKER_HUB => "registry-1.docker.io",
            host => host,
        };
        format!("{scheme}://{host}/v2/{}/{path}", self.name.repository)
    }

    /// As with Docker, a registry on loopback may speak plain HTTP.
    fn falls_back(&self, url: &str) -> bool {
        web::parse(url).is_ok_and(|it| web::is_loopback(&it))
            && !self.web.has_answered.load(Relaxed)
            && !self.web.allows_plain.swap(true, Relaxed)
    }

    fn login(&self) -> &Login {
        self.login.get_or_init(|| Login::find(&self.name.registry))
    }

    /// The `Authorization` that meets the challenge in `response`, if there can be one.
    fn authorize(&self, response: &Response) -> Result<Option<String>, String> {
        let headers = response.headers().get_all("www-authenticate").iter();
        let headers = headers.filter_map(|it| it.to_str().ok());
        let challenges = Vec::from_iter(headers.flat_map(Challenge::all_in));
        match challenges.iter().find(|it| it.is("bearer")) {
            Some(challenge) => Ok(Some(format!("Bearer {}", self.token(challenge)?))),
            None if challenges.iter().any(|it| it.is("basic")) => Ok(self.basic()),
            None => Ok(None),
        }
    }

    fn basic(&self) -> Option<String> {
        let UsernamePassword(user, password) = self.login().credential()? else {
            return None;
        };
        Some(format!(
            "Basic {}",
            STANDARD.encode(format!("{user}:{password}"))
        ))
    }

    fn token(&self, challenge: &Challenge) -> Result<String, String> {
        let realm = challenge
            .get("realm")
            .ok_or("the registry wants a token and does not say from where")?;
        let own_scope = format!("repository:{}:pull", self.name.repository);
        let scope = challenge
            .get("scope")
            .filter(|it| !it.is_empty())
            .unwrap_or(&own_scope);
        let mut fields = Vec::from_iter(challenge.get("service").map(|it| ("service", it)));
        let answer = if let Some(IdentityToken(token)) = self.login().credential() {
            fields.extend([
                ("scope", scope),
                ("client_id", "hutch"),
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
            ]);
            self.web.send(&Request {
                method: Method::POST,
                url: realm,
                header: Some(("content-type", "application/x-www-form-urlencoded")),
                authorization: None,
                form: &encoded(&fields),
            })?
        } else {
            fields.extend(scope.split(' ').map(|it| ("scope", it)));
            let mark = if realm.contains('?') { '&' } else { '?' };
            self.web.send(&Request {
                method: Method::GET,
                url: &format!("{realm}{mark}{}", encoded(&fields)),
                header: None,
                authorization: self.basic().as_deref(),
                form: "",
            })?
        };
        if !answer.response.status().is_success() {
            return Err(self.refusal("the registry's token server", answer));
        }
        let body = web::read(answer.response, MAX_ANSWER, "the token")?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let tokens = ["token", "access_token"]
            .into_iter()
            .filter_map(|it| body[it].as_str());
        let mut tokens =
            tokens.filter(|it| !it.is_empty() && it.bytes().all(|it| it.is_ascii_graphic()));
        Ok(tokens
            .next()
            .ok_or("the registry's token server gave no token")?
            .into())
    }

    fn refusal(
        &self,
        asked: &str,
        Answer {
            response,
            elsewhere,
        }: Answer,
    ) -> String {
        let (status, registry) = (response.status(), &self.name.registry);
        let advice = match status.as_u16() {
            400 | 401 | 403 if elsewhere.is_none() => self.login().advice(registry),
            404 if elsewhere.is_none() => "check the name and its tag".into(),
            429 if self.login().credential().is_none() => {
                format!("try again later, or log in to {registry}, which may allow more pulls")
            }
            _ => "try again later".into(),
        };
        let body = web::read(response, MAX_ANSWER, "").unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let words = body["errors"][0]["message"]
            .as_str()
            .or(body["details"].as_str());
        let words = words.map(|it| format!(" ({it:.300})")).unwrap_or_default();
        let who = elsewhere.as_deref().unwrap_or(asked);
        format!("{who} answered {status}{words}; {advice}")
    }
}

fn encoded(fields: &[(&str, &str)]) -> String {
    let field = |(name, value): &(&str, &str)| {
        format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
    };
    Vec::from_iter(fields.iter().map(field)).join("&")
}
