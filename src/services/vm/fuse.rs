//! In the guest, passes a FUSE mount's requests to the stand-in, and its replies back.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    net::TcpStream,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::mpsc,
    time::Duration,
};

use launch::spawn_thread;
use nix::mount::{MsFlags, mount};

use super::share::{LONGEST_MESSAGE, REPLY_HEAD};

const FORGET_AFTER: Duration = Duration::from_secs(3);
const FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

/// `has_users` has the guest check each file's mode. Otherwise the host alone decides, as it does
/// for the sandbox's one user.
pub(super) fn attach(
    place: &str,
    mut host: TcpStream,
    is_cached: bool,
    has_users: bool,
) -> io::Result<()> {
    let mut device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other{}",
        device.as_raw_fd(),
        if has_users {
            ",default_permissions"
        } else {
            ""
        }
    );
    std::fs::create_dir(place)?;
    mount(Some("hutch"), place, Some("fuse"), FLAGS, Some(&*options))?;
    host.write_all(&[is_cached.into()])?;

    let (mut kernel, mut replies) = (device.try_clone()?, BufReader::new(host.try_clone()?));
    spawn_thread::<io::Result<()>>(move || {
        let mut request = vec![0; LONGEST_MESSAGE];
        loop {
            let length = device.read(&mut request)?;
            host.write_all(&request[..length])?;
        }
    })?;
    let (ask_to_forget, asked) = mpsc::sync_channel(1);
    spawn_thread::<io::Result<()>>(move || {
        let mut reply = vec![0; LONGEST_MESSAGE];
        loop {
            replies.read_exact(&mut reply[..REPLY_HEAD])?;
            let length = u32::from_le_bytes(reply.as_chunks().0[0]) as usize;
            replies.read_exact(&mut reply[REPLY_HEAD..length])?;
            match reply[8..REPLY_HEAD] == [0; 8] {
                true => drop(ask_to_forget.try_send(())),
                // It fails if whoever asked has been killed.
                false => drop(kernel.write(&reply[..length])),
            }
        }
    })?;
    let top = (File::options().read(true).custom_flags(libc::O_PATH)).open(place)?;
    // A remount drops the unused entries of this one file system. It may wait for replies.
    spawn_thread(move || {
        let (place, none) = (format!("/proc/self/fd/{}", top.as_raw_fd()), None::<&str>);
        // A file that the host deletes takes up its disk until then.
        let pause = if is_cached {
            Duration::MAX
        } else {
            FORGET_AFTER
        };
        while asked.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Disconnected) {
            let _ = mount(none, &*place, none, FLAGS | MsFlags::MS_REMOUNT, none);
        }
    })
    .map(drop)
}
