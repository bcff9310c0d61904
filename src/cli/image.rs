//! `hutch image`: the store of the images that `--image` runs.

use std::path::PathBuf;

use launch::{Error, Result, escaped};

use super::{build, print, print_json, say};
use crate::{
    control::{self, Reply, Request},
    image::{commit, ids::IdMap, reference::Reference, store::FETCH},
    services::image::{
        archive,
        store::{
            self, Store,
            clean::{self, Listed},
        },
        worker,
    },
};

#[derive(clap::Subcommand)]
pub(super) enum Job {
    /// Get an image from its registry, layout or archive, and print its digest
    Pull {
        /// Such as debian:12, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
        #[arg(value_name = "REF")]
        image: String,
        /// Unpack it for sandboxes with --single-user
        #[arg(long)]
        single_user: bool,
    },
    /// Build an image from a Dockerfile, and print its digest
    Build(Box<build::Arguments>),
    /// List your images
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Save a live sandbox's root as an image, and print its digest
    Commit {
        /// The sandbox's name or id
        name: String,
        /// The new image's name, such as task:v1
        #[arg(value_name = "REF")]
        image: String,
    },
    /// Write an image as an OCI archive
    Export {
        /// The image
        #[arg(value_name = "REF")]
        image: String,
        /// The archive
        file: PathBuf,
    },
    /// Delete an image's name, and with its last name the image
    Remove {
        /// The images
        #[arg(value_name = "REF", required = true)]
        images: Vec<String>,
    },
    /// Delete the images without a name and the builds' cache, and print their digests
    Prune {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(name = commit::SUBCOMMAND, hide = true)]
    Committer,
    #[command(name = FETCH, hide = true)]
    Fetch,
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker,
}

pub(super) fn main(job: Job) -> Result<u8> {
    match job {
        Job::Pull { image, single_user } => {
            let ids = IdMap::of_caller(single_user)?;
            print(&(Store::open()?.refresh(&image, &ids)?.digest + "\n"))
        }
        Job::Build(arguments) => return build::main(*arguments),
        Job::List { json: true } => print_json(&clean::list()?),
        Job::List { json: false } => print(&table(&clean::list()?)),
        Job::Commit { name, image } => match control::call(&name, &Request::Commit { image })? {
            Reply::Committed { digest } => print(&(digest + "\n")),
            _ => Err(Error::setup("the sandbox did not confirm the commit")),
        },
        Job::Export { image, file } => {
            archive::export(&Store::open()?, &Reference::parse(&image)?, &file)
        }
        Job::Remove { images } => return Ok(remove(&images)),
        Job::Prune { json } => match clean::prune(explain_wait)? {
            digests if json => print_json(&digests),
            digests => print(&String::from_iter(digests.into_iter().map(|it| it + "\n"))),
        },
        Job::Committer => return store::serve_commit(),
        Job::Fetch => return store::serve_fetch(),
        Job::Worker => return worker::main(),
    }
    .map(|()| 0)
}

fn explain_wait() {
    say("waiting for a pull, a build or an export to end");
}

fn remove(names: &[String]) -> u8 {
    let mut status = 0;
    for name in names {
        match clean::remove(name, explain_wait) {
            Ok(false) => {}
            Ok(true) => say(format_args!(
                "a sandbox uses {name}, so its files stay; run \"hutch image prune\" when that has ended"
            )),
            Err(error) => {
                say(&error);
                status = error.exit_status();
            }
        }
    }
    status
}

fn table(images: &[Listed]) -> String {
    let widths = images.iter().map(|it| escaped(&it.name).chars().count());
    let width = widths.fold(4, usize::max);
    let line = |name: &str, digest: &str, size: &str, state: &str| {
        format!("{name:<width$}  {digest:<19.19}  {size:>8}{state}\n")
    };
    let row = |image: &Listed| {
        let size = |bytes| format!("{:.1}M", bytes as f64 / f64::from(1 << 20));
        let size = image.size_bytes.map_or("?".into(), size);
        let state = if image.in_use { "  in use" } else { "" };
        line(&escaped(&image.name), &image.digest, &size, state)
    };
    line("NAME", "DIGEST", "SIZE", "") + &String::from_iter(images.iter().map(row))
}
