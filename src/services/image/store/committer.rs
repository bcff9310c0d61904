//! The helper that saves a running sandbox's root as an image, in the steps that its supervisor
//! asks for.

use std::{
    os::{fd::AsFd, unix::process::parent_id},
    path::PathBuf,
};

use launch::{Cannot, Error, Result};
use nix::sys::{prctl, signal::Signal};
use serde::Serialize;

use super::{Changes, Store, not_stored};
use crate::{
    helper::Channel,
    image::{
        commit::{Answer, COMMITTER, Order, Step},
        ids::IdMap,
        reference::Reference,
        store::Stored,
    },
};

pub(crate) fn serve_commit() -> Result<u8> {
    let (mut channel, order) = COMMITTER.take_up::<Order>()?;
    prctl::set_pdeathsig(Signal::SIGKILL).cannot("follow the supervisor")?;
    if parent_id() != order.caller {
        return Ok(125);
    }
    // The store is closed by the time of this answer, after which we may be killed.
    let digest = commit(&mut channel, &order);
    answer(&channel, digest).map(|()| 0)
}

fn answer<T: Serialize>(channel: &Channel, result: Result<T>) -> Result<()> {
    let answer: Answer<T> = result.map_err(|error| (error.kind(), error.to_string()));
    channel.send(&answer, &[], None).cannot("answer")
}

fn commit(channel: &mut Channel, order: &Order) -> Result<String> {
    let name = Reference::new_name(&order.name)?;
    let (upper, ids) = (channel.fds.pop().zip(IdMap::from_key(&order.ids)))
        .ok_or_else(|| Error::setup("the order is incomplete"))?;
    let store = Store::open()?;
    let parent = Stored::find_record(&order.parent, &ids)?;
    let image = store.image(&parent.ok_or_else(|| not_stored(&order.parent))?)?;
    answer(channel, Ok(()))?;
    let mut layer = None;
    while let Step::Pack(left_out) = channel.receive(None).cannot("hear the supervisor")? {
        let changes = Changes {
            upper: upper.as_fd(),
            left_out: &Vec::from_iter(left_out.into_iter().map(PathBuf::from)),
        };
        let packed = store.pack(changes, &ids);
        answer(channel, packed.map(|it| layer = Some(it)))?;
    }
    let stored = store.commit_packed(image, layer, "hutch image commit", &ids)?;
    Ok(store.name(stored, &name)?.digest)
}
