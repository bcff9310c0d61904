//! The documents that describe an image, in OCI's form and in Docker's, as far as hutch reads them.

use std::collections::BTreeMap;

use launch::{Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    git::objects::hex,
    image::{name::is_digest, store::sha256},
};

pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
/// A compressed one has "+gzip" or "+zstd" after this.
pub(crate) const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
/// The types that Docker takes for an image's config. Its old versions pushed the odd ones.
const CONFIGS: [&str; 6] = [
    CONFIG,
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
    "application/json",
    "text/html",
    "",
];
/// The annotation that holds an image's tag in a layout.
pub(crate) const TAG: &str = "org.opencontainers.image.ref.name";

pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
/// As many as Docker allows. Their folders' names fit the page that mount(2) takes.
pub(crate) const MAX_LAYERS: usize = 127;
/// How many indexes may lie on the way to a manifest.
pub(crate) const MAX_INDEXES: usize = 4;
/// For an index, a manifest or a config.
pub(crate) const MAX_DOCUMENT: u64 = 8 << 20;
/// For an image's layers together, packed or unpacked.
pub(crate) const MAX_BYTES: u64 = 128 << 30;

/// "sha256:" and 64 hex digits, so it is safe in a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match is_digest(&text) {
            true => Ok(Self(text)),
            false => Err(format!("'{text:.80}' is not a sha256 digest")),
        }
    }
}

impl Digest {
    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(format!("sha256:{}", sha256(bytes)))
    }

    pub(crate) fn from_hasher(hasher: ring::digest::Context) -> Self {
        Self(format!("sha256:{}", hex(hasher.finish().as_ref())))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub(crate) media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) platform: Option<Platform>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(crate) fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self {
            media_type: media_type.into(),
            digest,
            size,
            platform: None,
            annotations: None,
        }
    }

    pub(crate) fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::of(bytes), bytes.len() as u64)
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }

    /// Fails unless `found` is of the bytes that this describes.
    pub(crate) fn verify(&self, found: &Self) -> Result<()> {
        let (digest, size) = (&self.digest, self.size);
        let fault = match found.size {
            less if less < size => format!("has only {less} of its {size} bytes"),
            more if more > size => format!("has more than its {size} bytes"),
            _ if found.digest != *digest => format!("has the digest {}", found.digest),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!(
            "the blob {digest} {fault}, so it is damaged or was replaced"
        )))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    pub(crate) architecture: String,
    pub(crate) os: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) variant: Option<String>,
}

impl Platform {
    /// What it leaves unsaid is taken to fit.
    fn is_ours(&self) -> bool {
        ["", "linux"].contains(&&*self.os)
            && ["", ARCHITECTURE, std::env::consts::ARCH].contains(&&*self.architecture)
    }
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    // Attestations stand in an index under this name.
    let offered = offered.filter(|it| it.os != "unknown").take(20);
    let offered =
        Vec::from_iter(offered.map(|it| format!("{:.20}/{:.20}", it.os, it.architecture)));
    Error::invalid(format!(
        "the image is for {}, and this host is linux/{ARCHITECTURE}; use one that was built for it",
        if offered.is_empty() {
            "no platform".into()
        } else {
            offered.join(", ")
        }
    ))
}

/// `what` names the document in an error.
pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|why| {
        Error::invalid(format!(
            "the image's {what} is not valid: {:.300}",
            why.to_string()
        ))
    })
}

pub(crate) fn check_document_size(size: u64) -> Result<()> {
    match size {
        ..=MAX_DOCUMENT => Ok(()),
        _ => Err(Error::invalid(format!(
            "an index, manifest or config of the image is past the limit of {} MiB",
            MAX_DOCUMENT >> 20
        ))),
    }
}

#[derive(Deserialize)]
pub(crate) struct Index {
    pub(crate) manifests: Vec<Descriptor>,
}

impl Index {
    /// `None` if the document is no index. Its media type is optional, so its fields decide.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Any {
            manifests: Option<Vec<Descriptor>>,
        }
        let manifests = parse::<Any>("manifest", bytes)?.manifests;
        Ok(manifests.map(|manifests| Self { manifests }))
    }

    /// The entry for this host. A later variant of its processor might not run here.
    pub(crate) fn pick(&self) -> Result<&Descriptor> {
        let rank =
            |entry: &&Descriptor| match entry.platform.as_ref().map(|it| it.variant.as_deref()) {
                Some(None | Some("" | "v1" | "v8")) => 0,
                Some(_) => 1,
                None => 2,
            };
        let fits = |it: &&Descriptor| it.platform.as_ref().is_none_or(Platform::is_ours);
        let best = self.manifests.iter().filter(fits).min_by_key(rank);
        best.ok_or_else(|| wrong_platform(self.manifests.iter().flat_map(|it| &it.platform)))
    }
}

#[derive(Clone)]
pub(crate) struct Manifest {
    pub(crate) config: Descriptor,
    pub(crate) layers: Vec<Descriptor>,
}

impl Manifest {
    /// It is within the limits, as far as a manifest can tell.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            config: Descriptor,
            layers: Option<Vec<Descriptor>>,
        }
        let Fields { config, layers } = parse("manifest", bytes)?;
        let layers = layers.unwrap_or_default();
        check_document_size(config.size)?;
        let bytes = (layers.iter()).fold(0, |sum, it| it.size.saturating_add(sum));
        let fault = if !CONFIGS.contains(&&*config.media_type) {
            format!(
                "this is no container image, but '{:.100}'",
                config.media_type
            )
        } else if layers
            .iter()
            .any(|it| it.media_type.ends_with("+encrypted"))
        {
            "the image is encrypted; decrypt it first, as \"skopeo copy\" can".into()
        } else if layers.len() > MAX_LAYERS {
            let count = layers.len();
            format!("the image has {count} layers, and the limit is {MAX_LAYERS}; merge some")
        } else if bytes > MAX_BYTES {
            format!("the image is past the limit of {} GiB", MAX_BYTES >> 30)
        } else {
            return Ok(Self { config, layers });
        };
        Err(Error::invalid(fault))
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        let (config, layers) = (&self.config, &self.layers);
        let fields = serde_json::json!({
            "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers,
        });
        fields.to_string().into()
    }
}

/// What a launch needs of a config. Docker writes null for what is not set.
#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    pub(crate) config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Settings {
    pub(crate) env: Option<Vec<String>>,
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) cmd: Option<Vec<String>>,
    pub(crate) user: Option<String>,
    pub(crate) working_dir: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

impl Config {
    /// It is for this host, and for the layers of `manifest`.
    pub(crate) fn parse(bytes: &[u8], manifest: &Manifest) -> Result<Self> {
        let config: Self = parse("config", bytes)?;
        let (named, given) = (config.diff_ids().len(), manifest.layers.len());
        if !config.platform.is_ours() {
            Err(wrong_platform([&config.platform].into_iter()))
        } else if named != given {
            Err(Error::invalid(format!(
                "the image's config names {named} layers, and its manifest {given}"
            )))
        } else {
            Ok(config)
        }
    }

    /// The digests of the layers without their compression.
    pub(crate) fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }

    /// How a layer unpacks depends on those below it, so its folder is named after its chain id.
    pub(crate) fn layer_ids(&self) -> Vec<String> {
        let link = |below: &mut Option<Digest>, own: &Digest| {
            let chain = below
                .take()
                .map(|below| Digest::of(format!("{below} {own}")));
            Some(below.insert(chain.unwrap_or_else(|| own.clone())).hex()[..28].into())
        };
        self.diff_ids().iter().scan(None, link).collect()
    }
}
