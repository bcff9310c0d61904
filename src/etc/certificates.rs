//! Carries the caller's choice of certificate authorities into a sandbox that may use the network.
//! Such a file can hold a private key too, so the sandbox gets a copy of the certificates alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Mutex,
};

use isolate::Action;
use launch::{
    Result, cause, lock,
    plan::{Layout, Plan},
};

use crate::{etc, view};

const COPIES: &str = "/etc/hutch/certificates";
/// There, they are no change to the image.
const COPIES_IN_IMAGE: &str = "/.hutch/certificates";
const SYSTEM_FOLDERS: [&str; 3] = ["/etc/ssl", "/etc/pki", "/var/lib/ca-certificates"];
/// For one setting. A public bundle has about 150 certificates, in a quarter of a megabyte.
pub(crate) const MOST_BYTES: u64 = 8 << 20;
const MOST_FILES: usize = 2048;

/// Each names a PEM file or a folder of them, and `SSL_CERT_DIR` a list of folders.
const VARIABLES: [&str; 19] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "AWS_CA_BUNDLE",
    "BUNDLE_SSL_CA_CERT",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "npm_config_cafile",
    "PGSSLROOTCERT",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// Where the distributions keep all that they trust in one file.
pub(crate) const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Those that name one file for an HTTP client.
pub(crate) fn bundle_variables() -> impl Iterator<Item = &'static str> {
    let is_other = |name: &str| matches!(name, "SSL_CERT_DIR" | "GIT_SSL_CAPATH" | "PGSSLROOTCERT");
    VARIABLES.into_iter().filter(move |it| !is_other(it))
}

/// All that the caller's own HTTP clients trust, as PEM text.
pub(crate) fn of_host() -> String {
    let mut sources =
        BTreeSet::from_iter(bundle_variables().flat_map(env::var_os).map(PathBuf::from));
    sources.extend(env::split_paths(
        &env::var_os("SSL_CERT_DIR").unwrap_or_default(),
    ));
    sources.extend(
        SYSTEM_BUNDLES
            .iter()
            .map(PathBuf::from)
            .find(|it| it.exists()),
    );
    // `carry_in` has warned of one that can't be read.
    let files = sources
        .iter()
        .flat_map(|it| copies(it, "".as_ref()))
        .flatten();
    joined(&Vec::from_iter(files.map(|(_, text)| text)))
}

/// The certificates in `texts`, each once.
pub(crate) fn joined(texts: &[Vec<u8>]) -> String {
    let kept = Vec::from_iter(texts.iter().map(|it| only_certificates(it))).concat();
    let (kept, mut seen) = (String::from_utf8_lossy(&kept), BTreeSet::new());
    let blocks = kept
        .split("-----BEGIN ")
        .skip(1)
        .filter(|it| seen.insert(*it));
    blocks.flat_map(|it| ["-----BEGIN ", it]).collect()
}

/// Sets each variable that the caller has and `--env` and an image left alone. If it `remembers`, it looks
/// only once in this process at whether the system shows a file.
#[inline(never)]
pub(crate) fn carry_in(layout: &mut Layout, plan: &mut Plan, remembers: bool) -> Result<()> {
    let has_hosts_system = plan.rootfs.is_none() && !plan.is_image;
    let folder = Path::new(if plan.is_image {
        COPIES_IN_IMAGE
    } else {
        COPIES
    });
    let (environment, warnings) = (&mut plan.environment, &mut plan.warnings);
    let mut copied: Vec<PathBuf> = Vec::new();
    // Most of the variables name one file, and a look at it takes dozens of system calls.
    static KEPT: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());
    let (mut kept, mut own) = (remembers.then(|| lock(&KEPT)), BTreeMap::new());
    let shown = kept.as_deref_mut().unwrap_or(&mut own);
    for name in VARIABLES {
        let Some(value) = env::var_os(name).filter(|_| environment.get(name).is_none()) else {
            continue;
        };
        let sources = match name {
            "SSL_CERT_DIR" => env::split_paths(&value).collect(),
            // These two also take words, such as "true" and "system".
            "CONDA_SSL_VERIFY" | "PGSSLROOTCERT" if !Path::new(&value).exists() => continue,
            _ => vec![PathBuf::from(value)],
        };
        let mut places = Vec::new();
        for source in sources.into_iter().filter(|path| path != Path::new("")) {
            let look = || has_hosts_system && is_shown(&source);
            if *shown.entry(source.clone()).or_insert_with(look) {
                places.push(source);
                continue;
            }
            let index = copied.iter().position(|known| *known == source);
            let place = folder.join(index.unwrap_or(copied.len()).to_string());
            if index.is_none() {
                match copies(&source, &place) {
                    Ok(files) => files
                        .into_iter()
                        .try_for_each(|(path, text)| layout.make(path, Action::File(text)))?,
                    Err(error) => {
                        warnings.push(format!(
                            "{name} is not passed on: {}: {}; correct it or unset it",
                            source.display(),
                            cause(error)
                        ));
                        continue;
                    }
                }
                copied.push(source);
            }
            places.push(place);
        }
        let value = env::join_paths(places).unwrap_or_default();
        if value.is_empty() {
            continue;
        }
        // With GnuTLS, apt knows none of the variables. It reads its usual settings after these.
        if plan.is_image && name == "SSL_CERT_FILE" && environment.get("APT_CONFIG").is_none() {
            let text = format!("Acquire::https::CAInfo \"{}\";\n", value.display());
            layout.make(folder.join("apt.conf"), Action::File(text.into()))?;
            environment.set("APT_CONFIG", folder.join("apt.conf"));
        }
        environment.set(name, value);
    }
    Ok(())
}

/// Whether every sandbox has this path already, and whatever it links to.
fn is_shown(path: &Path) -> bool {
    let shown = |path: &Path| {
        view::is_system(path)
            || (SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it)) && etc::has_copy(path))
    };
    shown(path) && fs::canonicalize(path).is_ok_and(|real| real == path || shown(&real))
}

/// The files to make at or below `place`.
fn copies(source: &Path, place: &Path) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut room = MOST_BYTES;
    let mut files = Vec::new();
    if fs::metadata(source)?.is_dir() {
        for (count, entry) in fs::read_dir(source)?.enumerate() {
            if count == MOST_FILES {
                return Err(io::Error::other("it holds too many files"));
            }
            let entry = entry?;
            match read(&entry.path(), &mut room) {
                Ok(text) => files.push((place.join(entry.file_name()), text)),
                Err(error) if room == 0 => return Err(error),
                // Programs outside skip an entry that they can't read, too.
                Err(_) => {}
            }
        }
    } else {
        files.push((place.into(), read(source, &mut room)?));
    }
    files.retain(|(_, text)| !text.is_empty());
    if files.is_empty() {
        return Err(io::Error::other("it holds no PEM certificate"));
    }
    Ok(files)
}

fn read(path: &Path, room: &mut u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    // Opening a pipe could wait for ever.
    if fs::metadata(path)?.is_file() {
        *room -= fs::File::open(path)?.take(*room).read_to_end(&mut text)? as u64;
    }
    if *room == 0 {
        return Err(io::Error::other("it is larger than 8 MiB"));
    }
    Ok(only_certificates(&text))
}

/// A block counts once its own end line is seen, so one that was cut short takes no key along.
pub(crate) fn only_certificates(text: &[u8]) -> Vec<u8> {
    let (mut kept, mut block) = (Vec::new(), Vec::new());
    for line in text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let is_edge =
            |start: &[u8]| line.starts_with(start) && line.ends_with(b" CERTIFICATE-----");
        let (begins, ends) = (is_edge(b"-----BEGIN "), is_edge(b"-----END "));
        if line.contains(&b'-') && !ends {
            block.clear();
        }
        if begins || !block.is_empty() {
            block.extend_from_slice(line);
            block.push(b'\n');
        }
        if ends {
            kept.append(&mut block);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_whole_certificates_are_kept() {
        let certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let key = "-----BEGIN PRIVATE KEY-----\nKKKK\n-----END PRIVATE KEY-----\n";
        for text in [
            format!("a note\n{key}{certificate}{key}"),
            format!("\u{feff}{}", certificate.replace('\n', "\r\n")),
            format!(
                "-----BEGIN CERTIFICATE-----\nBBBB\n{key}-----END CERTIFICATE-----\n{certificate}"
            ),
        ] {
            assert_eq!(
                super::only_certificates(text.as_bytes()),
                certificate.as_bytes()
            );
        }
    }
}
