//! Finds the login that `docker login`, or else `podman login`, has saved for a registry.

use std::{env, path::PathBuf};

use docker_credential::{
    CredentialRetrievalError as Fault, DockerCredential, get_credential_from_reader,
};
use launch::text_file;

use crate::image::name::DOCKER_HUB;

pub(super) enum Login {
    Found(DockerCredential, PathBuf),
    Missing,
    /// A public image needs no login, so this only matters once the registry refuses.
    Unreadable(String),
}

impl Login {
    pub(super) fn find(registry: &str) -> Self {
        let keys = match registry {
            DOCKER_HUB => &["https://index.docker.io/v1/", DOCKER_HUB][..],
            _ => &[registry],
        };
        let mut outcome = Self::Missing;
        for file in files().filter(|it| it.exists()) {
            let text = text_file::read("the file of logins", &file);
            for key in keys {
                let text = text.as_ref().map_err(ToString::to_string);
                match text.and_then(|text| look_up(text, key)) {
                    Ok(Some(credential)) => return Self::Found(credential, file),
                    Ok(None) => {}
                    Err(why) => outcome = Self::Unreadable(format!("{}: {why}", file.display())),
                }
            }
        }
        outcome
    }

    pub(super) fn credential(&self) -> Option<&DockerCredential> {
        match self {
            Self::Found(credential, _) => Some(credential),
            _ => None,
        }
    }

    /// What to do about a refusal.
    pub(super) fn advice(&self, registry: &str) -> String {
        match self {
            Self::Found(_, file) => {
                format!(
                    "check the name, and the login for {registry} in {}",
                    file.display()
                )
            }
            Self::Missing => format!(
                "check the name, or log in with `docker login {registry}` or `skopeo login {registry}`"
            ),
            Self::Unreadable(why) => format!("no login was sent; correct {why}"),
        }
    }
}

fn files() -> impl Iterator<Item = PathBuf> {
    let at = |variable, rest| {
        let folder = env::var_os(variable).filter(|it| !it.is_empty())?;
        Some(PathBuf::from(folder).join(rest))
    };
    let docker = at("DOCKER_CONFIG", "config.json").or_else(|| at("HOME", ".docker/config.json"));
    // With no runtime folder, as for root in a container, podman and skopeo use this one.
    let fallback = format!("/run/containers/{}/auth.json", nix::unistd::geteuid());
    let podman = (env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from))
        .or_else(|| at("XDG_RUNTIME_DIR", "containers/auth.json"))
        .unwrap_or_else(|| fallback.into());
    // They read this one too, where a login outlasts a restart.
    let lasting = at("XDG_CONFIG_HOME", "containers/auth.json")
        .or_else(|| at("HOME", ".config/containers/auth.json"));
    docker.into_iter().chain([podman]).chain(lasting)
}

fn look_up(text: &str, key: &str) -> Result<Option<DockerCredential>, String> {
    match get_credential_from_reader(text.as_bytes(), key) {
        Ok(DockerCredential::UsernamePassword(user, _)) if user.is_empty() => Ok(None),
        Ok(credential) => Ok(Some(credential)),
        Err(Fault::NoCredentialConfigured) => Ok(None),
        // These words are part of the helpers' protocol.
        Err(Fault::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            Ok(None)
        }
        Err(Fault::HelperFailure {
            helper,
            stdout,
            stderr,
        }) => {
            let said = stderr
                .lines()
                .chain(stdout.lines())
                .next()
                .unwrap_or_default();
            Err(format!("{helper} failed: {said:.200}"))
        }
        Err(Fault::HelperCommunicationError) => {
            Err("the docker-credential-* program that it names is not on PATH".into())
        }
        Err(Fault::MalformedHelperResponse) => Err("its helper's answer is not a login".into()),
        Err(Fault::ConfigReadError) => Err("it is not JSON in Docker's form".into()),
        Err(_) => Err(format!("its entry for {key} is not a login")),
    }
}
