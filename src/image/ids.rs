//! Which of the host's ids the users and groups of an image are. Its layers lie on disk with them.

use std::{
    env,
    fmt::Write as _,
    fs::{self, File},
    io::{Read, Write},
    path::Path,
    process::{Command, Stdio},
};

use launch::{Cannot, Error, Result, cause, host, kernel_file, plan::Identity};
use nix::unistd::Pid;

/// The ids inside are those below this.
pub(crate) const ID_COUNT: u32 = 65536;
const OR_SINGLE: &str = "or pass --single-user, with which every file is root's and a change of \
                         user fails";
/// Not PATH, which may name a folder that a sandbox writes.
const TOOL_FOLDERS: [&str; 4] = ["/usr/bin", "/bin", "/run/wrappers/bin", "/usr/local/bin"];
const KINDS: [&str; 2] = ["uid", "gid"];

/// The first of some ids of the host, and their count.
type Range = (u32, u32);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct IdMap {
    /// For users and for groups. Inside, the ranges follow each other from 0.
    ranges: [Vec<Range>; 2],
    /// Root writes its maps itself, and is not in them.
    is_stand_in: bool,
}

impl IdMap {
    pub(crate) fn of_caller(single_user: bool) -> Result<Self> {
        let caller = Identity::of_caller()?;
        let is_stand_in = caller.is_stand_in;
        let count = if is_stand_in && !single_user {
            ID_COUNT
        } else {
            1
        };
        let mut ranges = [caller.host_uid, caller.host_gid].map(|id| vec![(id, count)]);
        if count > 1 && caller.host_uid < ID_COUNT {
            return Err(no_range_for_root("it has only the usual ones"));
        }
        if !is_stand_in && !single_user {
            // A user from a directory service is not in /etc/passwd. newuidmap checks the name.
            let name = host::from_passwd(0).or_else(|| env::var_os("USER"));
            let uid = caller.host_uid.to_string();
            let name = name.as_ref().and_then(|it| it.to_str()).unwrap_or(&uid);
            for (kind, ranges) in KINDS.iter().zip(&mut ranges) {
                let table = kernel_file::read_text(format!("/etc/sub{kind}")).unwrap_or_default();
                let found = allot(&table, [name, &uid], ranges) - 1;
                if found < ID_COUNT - 1 {
                    return Err(Error::unsupported(format!(
                        "an image's users take 65535 subordinate ids, and /etc/sub{kind} gives \
                         {name} {found}; have root run \"usermod --add-subuids FIRST-LAST \
                         --add-subgids FIRST-LAST {name}\" with a free range, {OR_SINGLE}"
                    )));
                }
            }
        }
        Ok(Self {
            ranges,
            is_stand_in,
        })
    }

    /// The map that had this key, if it is one. The caller may no longer have its ids.
    #[cfg(feature = "services")]
    pub(crate) fn from_key(key: &str) -> Option<Self> {
        let range = |text: &str| {
            let (first, count) = text.split_once('+')?;
            first.parse().ok().zip(count.parse().ok())
        };
        let ranges = |text: &str| text.split('_').map(range).collect::<Option<Vec<_>>>();
        let (users, groups) = key.split_once('-')?;
        Some(Self {
            ranges: [ranges(users)?, ranges(groups)?],
            is_stand_in: Identity::of_caller().ok()?.is_stand_in,
        })
    }

    /// A name for the folder of this map's trees.
    pub(crate) fn key(&self) -> String {
        let mut key = String::new();
        for ranges in &self.ranges {
            for (index, (first, count)) in ranges.iter().enumerate() {
                let _ = write!(key, "{}{first}+{count}", if index == 0 { '-' } else { '_' });
            }
        }
        key.split_off(1)
    }

    /// Whether root is the only user and group.
    pub(crate) fn is_single(&self) -> bool {
        matches!(self.ranges[0][..], [(_, 1)])
    }

    /// The host's uid and gid of root inside.
    pub(crate) fn root(&self) -> (u32, u32) {
        (self.ranges[0][0].0, self.ranges[1][0].0)
    }

    /// Gives the new user namespace of `process` this map.
    pub(crate) fn write(&self, process: Pid) -> Result<()> {
        let maps = self.ranges.each_ref().map(|ranges| {
            let (mut map, mut inside) = (String::new(), 0u32);
            for &(first, count) in ranges {
                let _ = writeln!(map, "{inside} {first} {count}");
                inside = inside.saturating_add(count);
            }
            map
        });
        if !self.is_stand_in && !self.is_single() {
            return write_with_tools(process, &maps);
        }
        let write = |name: &str, text: &str| {
            let path = format!("/proc/{process}/{name}");
            (File::options().write(true).open(path))?.write_all(text.as_bytes())
        };
        if !self.is_stand_in {
            // The kernel's condition for an unprivileged gid map.
            write("setgroups", "deny").cannot("map the image's root")?;
        }
        match write("uid_map", &maps[0]).and_then(|()| write("gid_map", &maps[1])) {
            Err(error) if !self.is_single() => Err(no_range_for_root(&cause(error))),
            written => written.cannot("map the image's root"),
        }
    }
}

fn no_range_for_root(why: &str) -> Error {
    Error::unsupported(format!(
        "root's images take the 65536 ids from 2100000000, which this user namespace does not \
         give ({why}); run hutch outside it, {OR_SINGLE}"
    ))
}

/// Adds to `ranges` what a table like /etc/subuid gives one of `owners`, and returns their total.
fn allot(table: &str, owners: [&str; 2], ranges: &mut Vec<Range>) -> u32 {
    let mut total = 1;
    for line in table.split('\n') {
        let mut fields = line.split(':');
        let is_ours = fields.next().is_some_and(|it| owners.contains(&it));
        let mut number = || fields.next()?.trim_ascii().parse::<u32>().ok();
        let (true, Some(first), Some(count)) = (is_ours, number(), number()) else {
            continue;
        };
        let count = count.min(ID_COUNT - total).min(u32::MAX - first);
        // The kernel refuses a map that has an id twice.
        let is_apart = |&(other, size): &Range| first + count <= other || other + size <= first;
        if count > 0 && ranges.iter().all(is_apart) {
            ranges.push((first, count));
            total += count;
        }
    }
    total
}

/// Each tool takes as long as the rest of a launch, so both run at once.
fn write_with_tools(process: Pid, maps: &[String; 2]) -> Result<()> {
    let start = |index: usize| {
        let name = format!("new{}map", KINDS[index]);
        let mut places = TOOL_FOLDERS.iter().map(|it| Path::new(it).join(&name));
        let tool = places.find(|it| it.exists()).ok_or_else(|| {
            Error::unsupported(format!(
                "an image's users take the program {name}; install the package uidmap \
                 (shadow-utils on Fedora), {OR_SINGLE}"
            ))
        })?;
        let mut command = Command::new(tool);
        command.arg(process.to_string());
        command.args(maps[index].split_ascii_whitespace());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        (command.stderr(Stdio::piped()).spawn()).cannot(format_args!("run {name}"))
    };
    let mut result = Ok(());
    for (kind, started) in KINDS.iter().zip([start(0), start(1)]) {
        result = result.and(started.and_then(|mut tool| {
            // The program that embeds us may have reaped it.
            let is_written = tool.wait().is_ok_and(|status| status.success())
                || fs::read(format!("/proc/{process}/{kind}_map")).is_ok_and(|it| !it.is_empty());
            let Some(mut errors) = tool.stderr.filter(|_| !is_written) else {
                return Ok(());
            };
            let mut said = String::new();
            let _ = errors.read_to_string(&mut said);
            Err(Error::unsupported(format!(
                "new{kind}map refused the ids of an image's users ({}); it must be setuid, and \
                 run without no_new_privs by a user of /etc/sub{kind} in that user's own group; \
                 see to that, {OR_SINGLE}",
                said.trim_ascii()
            )))
        }));
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::dice::Dice;

    const TABLE: &str = "other:100000:65536\n# me:1:1\nme:200000:1000\n7:200000:1000\nme:5:9\n\
                         me:x:1\n7:300000:70000\r\nme:400000:65536";

    #[test]
    fn ranges_are_taken_by_name_or_number_until_there_are_enough() {
        let mut ranges = vec![(7, 1)];
        assert_eq!(allot(TABLE, ["me", "7"], &mut ranges), ID_COUNT);
        assert_eq!(ranges, [(7, 1), (200_000, 1000), (300_000, 64535)]);
    }

    #[test]
    fn any_table_gives_a_map_that_has_no_id_twice() {
        let mut dice = Dice::new();
        for _ in 0..5000 {
            let (mut table, mut ranges) = (TABLE.as_bytes().to_vec(), vec![(7, 1)]);
            (0..3).for_each(|_| dice.mutate(&mut table, TABLE.as_bytes()));
            let total = allot(&String::from_utf8_lossy(&table), ["me", "7"], &mut ranges);
            assert!(total <= ID_COUNT && total == ranges.iter().map(|it| it.1).sum::<u32>());
            ranges.sort_unstable();
            assert!(ranges.windows(2).all(|it| it[0].0 + it[0].1 <= it[1].0));
        }
    }
}
