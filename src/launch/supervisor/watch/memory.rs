//! Measures a tree of processes as a cgroup would charge it: the pages that the kernel can't drop,
//! each of them once. Quick counters bound the figure from both sides. The exact one takes a walk
//! of every page table.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Seek},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use isolate::sys::{self, fd::Passed};
use nix::sys::statvfs::fstatvfs;

use crate::{
    supervisor::tree::{Known, Process, tasks},
    waiting::has_passed,
};

/// About what the kernel holds for a file in scratch space, besides its contents.
const INODE_BYTES: u64 = 1024;
/// For `/proc/sysvipc`'s `shm`, `msg` and `sem`: the columns that count, and the bytes of a unit.
const IPC_COLUMNS: [&[(usize, u64)]; 3] = [&[(14, 1), (15, 1)], &[(3, 1), (4, 64)], &[(3, 64)]];
/// How `smaps` names shared memory that is neither in scratch space nor System V's.
const NAMELESS: [&str; 3] = ["/dev/zero", "[anon_shmem:", "/memfd:"];

/// The inode of a sealed memfd that the supervisor has filled, and so is not the sandbox's.
pub static HOSTS_MEMFD: AtomicU64 = AtomicU64::new(u64::MAX);

/// The memory that belongs to the sandbox's namespaces, and to no process.
#[derive(Default)]
pub(super) struct Gauges {
    scratch: Option<OwnedFd>,
    ipc: [Option<File>; 3],
}

impl Gauges {
    pub(super) fn new([scratch, shm, msg, sem, ..]: Passed) -> Self {
        Self {
            scratch,
            ipc: [shm, msg, sem].map(|table| table.map(File::from)),
        }
    }

    pub(super) fn read(&mut self) -> u64 {
        let space = self.scratch.as_ref().and_then(|it| fstatvfs(it).ok());
        let mut bytes = space.map_or(0, |space| {
            (space.blocks() - space.blocks_free()) * space.fragment_size()
                + (space.files() - space.files_free()) * INODE_BYTES
        });
        for (table, columns) in self.ipc.iter_mut().flatten().zip(IPC_COLUMNS) {
            let rows = table.rewind().and_then(|()| io::read_to_string(table));
            for row in rows.unwrap_or_default().lines().skip(1) {
                let cell = |at| row.split_whitespace().nth(at)?.parse::<u64>().ok();
                let weigh = |&(at, unit): &(usize, u64)| cell(at).unwrap_or(0) * unit;
                bytes += columns.iter().map(weigh).sum::<u64>();
            }
        }
        bytes
    }
}

/// The sizes that a file of `/proc` lists under these names, in bytes.
fn sizes<const N: usize>(file: PathBuf, names: [&str; N]) -> Option<[u64; N]> {
    let text = fs::read(file).ok()?;
    let text = String::from_utf8_lossy(&text);
    let found = names.map(|name| text.lines().find_map(|line| size(line, name)));
    found[0].map(|_| found.map(Option::unwrap_or_default))
}

fn size(line: &str, name: &str) -> Option<u64> {
    let kilobytes = line.strip_prefix(name)?.strip_suffix(" kB")?;
    Some(kilobytes.trim().parse::<u64>().ok()? << 10)
}

/// A process's pages, with those that it shares counted in full.
#[derive(Clone, Copy)]
struct Resident {
    private: u64,
    shared: u64,
    tables: u64,
}

impl Resident {
    /// `None` for a task that has exited.
    fn of(task: &Path) -> Option<Self> {
        let names = ["RssAnon:", "VmSwap:", "RssShmem:", "VmPTE:"];
        let [anonymous, swapped, shared, tables] = sizes(task.join("status"), names)?;
        Some(Self {
            private: anonymous + swapped,
            shared,
            tables,
        })
    }

    fn all(self) -> u64 {
        self.private + self.shared + self.tables
    }
}

struct Member {
    known: Known,
    parent: i32,
    /// A thread that is alive, which the first need not be.
    task: PathBuf,
    resident: Resident,
}

/// The quick counters of every process, at one time.
pub(super) struct Census {
    members: Vec<Member>,
    /// The bytes in each memfd that is open, by inode.
    memfds: HashMap<u64, u64>,
    gauged: u64,
}

impl Census {
    pub(super) fn take(init: &Process, gauged: u64) -> Self {
        let (mut members, mut memfds) = (HashMap::new(), HashMap::new());
        init.each_with_stat(|process, stat| {
            let mut tasks = tasks(process.pid());
            if let Some((resident, task)) = tasks.find_map(|it| Some((Resident::of(&it)?, it))) {
                note_memfds(process, &task, &mut memfds);
                let member = Member {
                    known: process.known_by(stat),
                    parent: stat.parent(),
                    task,
                    resident,
                };
                members.insert(member.known, member);
            }
        });
        Self {
            members: members.into_values().collect(),
            memfds,
            gauged,
        }
    }

    fn in_files(&self) -> u64 {
        self.gauged + self.memfds.values().sum::<u64>()
    }

    pub(super) fn at_least(&self) -> u64 {
        let each = self.members.iter().map(|it| it.resident.private);
        self.in_files() + each.max().unwrap_or(0)
    }

    pub(super) fn at_most(&self) -> u64 {
        let each = self.members.iter().map(|it| it.resident.all());
        self.in_files() + each.sum::<u64>()
    }

    /// After the deadline, shared pages count for each process.
    pub(super) fn exactly(&self, deadline: Option<Instant>) -> u64 {
        let share = |member: &Member| {
            // Between vfork and exec, a child shows all of its parent's memory as its own.
            if sys::process::share_one_memory(member.known.pid, member.parent) {
                return 0;
            }
            let share = (!has_passed(deadline)).then(|| self.share_of(member));
            share.flatten().unwrap_or(member.resident.all())
        };
        let shares: Vec<_> = self.members.iter().map(share).collect();
        // What a process has let go of since then may have been counted for the others too.
        let left = (self.members.iter().zip(shares)).map(|(member, share)| {
            Resident::of(&member.task).map_or(0, |now| share.min(now.all()))
        });
        self.in_files() + left.sum::<u64>()
    }

    /// `None` if it is hidden from us, as an undumpable process's is without a user namespace.
    fn share_of(&self, member: &Member) -> Option<u64> {
        let rollup = member.task.join("smaps_rollup");
        let [anonymous, swapped] = sizes(rollup, ["Pss_Anon:", "SwapPss:"])?;
        let shared = match member.resident.shared {
            0 => 0,
            _ => self.nameless_share(&member.task).ok()?,
        };
        Some(anonymous + swapped + shared + member.resident.tables)
    }

    /// Its share of the shared mappings that are not counted as files.
    fn nameless_share(&self, task: &Path) -> io::Result<u64> {
        let (mut bytes, mut counts) = (0, false);
        for line in BufReader::new(File::open(task.join("smaps"))?).split(b'\n') {
            let line = line?;
            let line = String::from_utf8_lossy(&line);
            if !line.starts_with(char::is_uppercase) {
                let words: Vec<_> = line.split_whitespace().collect();
                counts = matches!(words[..], [_, rights, _, _, inode, name, ..]
                    if rights.ends_with('s')
                        && NAMELESS.iter().any(|kind| name.starts_with(kind))
                        && !inode.parse().is_ok_and(|inode| self.memfds.contains_key(&inode)));
            } else if counts {
                bytes += size(&line, "Pss:").unwrap_or(0);
            }
        }
        Ok(bytes)
    }

    /// The process that the kernel would pick.
    pub(super) fn largest(&self) -> Option<Known> {
        let largest = self.members.iter().max_by_key(|it| it.resident.all());
        largest.map(|it| it.known)
    }
}

/// What is written to a memfd is in no process's counters.
fn note_memfds(process: &Process, task: &Path, memfds: &mut HashMap<u64, u64>) {
    let mut note = |link: PathBuf| {
        let is_memfd = |name: PathBuf| name.as_os_str().as_encoded_bytes().starts_with(b"/memfd:");
        if fs::read_link(&link).is_ok_and(is_memfd)
            && let Ok(file) = fs::metadata(&link)
            && file.ino() != HOSTS_MEMFD.load(Relaxed)
        {
            memfds.insert(file.ino(), file.blocks() * 512);
        }
    };
    process.each_open(task, usize::MAX, &mut note);
}
