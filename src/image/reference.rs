//! All that `--image` takes: a name in a registry, a stored image's digest, or a local source.

use std::{
    fmt, fs,
    os::unix::fs::MetadataExt,
    path::{self, PathBuf},
};

use launch::{Cannot, Error, Result};

use super::name::{Name, is_digest};

/// It shows as the name that the store knows it by.
pub(crate) enum Reference {
    Registry(Name),
    Digest(String),
    Local(Source),
}

pub(crate) struct Source {
    pub(crate) format: Format,
    pub(crate) path: PathBuf,
    /// Without one, the source must hold a single image.
    pub(crate) tag: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Layout,
    OciArchive,
    DockerArchive,
}

impl Format {
    fn prefix(self) -> &'static str {
        match self {
            Self::Layout => "oci:",
            Self::OciArchive => "oci-archive:",
            Self::DockerArchive => "docker-archive:",
        }
    }
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        for format in [Format::Layout, Format::OciArchive, Format::DockerArchive] {
            let Some(rest) = text.strip_prefix(format.prefix()) else {
                continue;
            };
            let (path, tag) = rest.split_once(':').unwrap_or((rest, ""));
            let path = path::absolute(path)
                .map_err(|_| Error::invalid(format!("'{text}' needs a path after the colon")))?;
            let tag = (!tag.is_empty()).then(|| tag.into());
            let path = path.components().collect();
            return Ok(Self::Local(Source { format, path, tag }));
        }
        match is_digest(text) {
            true => Ok(Self::Digest(text.into())),
            false if text.starts_with("sha256:") => Err(Error::invalid(format!(
                "'{text}' is not a whole digest; \"hutch image list --json\" gives them"
            ))),
            false => Name::parse(text).map(Self::Registry),
        }
    }

    /// A name that an image which is made here can be given.
    #[cfg(feature = "services")]
    pub(crate) fn new_name(text: &str) -> Result<Name> {
        match Self::parse(text)? {
            Self::Registry(name) if name.digest().is_none() => Ok(name),
            _ => Err(Error::invalid(format!(
                "cannot name an image '{text}'; choose a name with a tag, such as task:v1"
            ))),
        }
    }

    /// What changes whenever a local source does. Any other reference has an empty one.
    pub(crate) fn stamp(&self) -> Result<String> {
        let Self::Local(Source { format, path, .. }) = self else {
            return Ok(String::new());
        };
        // A layout's other files are named after their contents.
        let file = match format {
            Format::Layout => path.join("index.json"),
            _ => path.clone(),
        };
        let found = fs::metadata(&file).cannot(format_args!("read {}", file.display()));
        let it = found.map_err(|why| Error::invalid(format!("there is no image {self}: {why}")))?;
        let (inode, size, seconds, rest) = (it.ino(), it.size(), it.ctime(), it.ctime_nsec());
        Ok(format!("{inode} {size} {seconds} {rest}"))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(name) => name.fmt(f),
            Self::Digest(digest) => f.write_str(digest),
            Self::Local(Source { format, path, tag }) => {
                write!(f, "{}{}", format.prefix(), path.display())?;
                tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
            }
        }
    }
}
