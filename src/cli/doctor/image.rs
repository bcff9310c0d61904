//! Tries an image: loads an empty one into a store of its own, and launches from it.

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::{Command, Stdio},
};

use clap::ValueEnum;
use launch::{Cannot, Error, Result, spec::Layer};

use super::in_new_folder;
use crate::{
    helper::OWN_PROGRAM,
    image::store::{self, ROOTS, TREES},
    services::image::oci::{CONFIG, Descriptor, LAYER, MANIFEST, Manifest},
};

/// An empty image has no command, so this status shows that all else went well.
const NOT_FOUND: i32 = 127;

pub(super) fn attempt(without: &[Layer], single_user: bool) -> Result<String> {
    // What counts is the file system on which the caller's own store lies, or would.
    let own = store::top()?;
    let mut above = own.ancestors().skip(1);
    let place = above.find(|it| it.exists()).unwrap_or(&own);
    in_new_folder(place, "XDG_STATE_HOME", |folder| {
        write_layout(&folder.join("empty")).cannot("write an image to try")?;
        let mut run = Command::new(OWN_PROGRAM);
        run.args(["run", "--quiet", "--image", "oci:empty"]);
        run.args(single_user.then_some("--single-user"));
        for layer in without.iter().filter_map(Layer::to_possible_value) {
            run.args(["--without", layer.get_name()]);
        }
        run.arg("/absent")
            .current_dir(folder)
            .env("XDG_STATE_HOME", folder);
        let output = run.stdin(Stdio::null()).output().cannot("start hutch")?;
        wait_for_sweeper(&folder.join("hutch/images").join(TREES));
        if output.status.code() != Some(NOT_FOUND) {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(Error::unsupported(
                match said.trim().strip_prefix("hutch: ") {
                    Some(why) => why.into(),
                    None => format!("a run in an image ended with {}: {said}", output.status),
                },
            ));
        }
        Ok(match single_user {
            true => "--image works with --single-user".into(),
            false => format!(
                "--image works with every user, and keeps images in {}",
                own.display()
            ),
        })
    })
}

fn write_layout(folder: &Path) -> io::Result<()> {
    let blobs = folder.join("blobs/sha256");
    fs::create_dir_all(&blobs)?;
    let put = |media_type, bytes: &[u8]| {
        let blob = Descriptor::of(media_type, bytes);
        fs::write(blobs.join(blob.digest.hex()), bytes).map(|()| blob)
    };
    // This is all that an empty tar archive holds.
    let layer = put(LAYER, &[0; 1024])?;
    let config = serde_json::json!({"rootfs": {"diff_ids": [layer.digest]}});
    let config = put(CONFIG, config.to_string().as_bytes())?;
    let manifest = put(
        MANIFEST,
        &Manifest {
            config,
            layers: vec![layer],
        }
        .to_json(),
    )?;
    fs::write(
        folder.join("index.json"),
        serde_json::json!({"manifests": [manifest]}).to_string(),
    )
}

/// A root is removed after its run has ended, under a lock.
fn wait_for_sweeper(trees: &Path) {
    let within = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    for root in within(trees).flat_map(|map| within(&map.path().join(ROOTS))) {
        let _ = File::open(root.path()).and_then(|it| it.lock());
    }
}
