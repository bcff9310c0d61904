//! The readers against the real git, on seeded inputs.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    io::Write,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::Command,
};

use flate2::{Compression, write::ZlibEncoder};
use tempfile::TempDir;

use super::{
    Repository,
    config::{self, Setting},
    objects::{self, hex},
};
use crate::fuzz::dice::Dice;

const FORMATS: [&str; 2] = ["sha1", "sha256"];
const LIMIT: usize = 1 << 20;

struct Checkout {
    top: PathBuf,
    _folder: TempDir,
}

impl Checkout {
    fn new(format: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let checkout = Self {
            top: folder.path().canonicalize().unwrap(),
            _folder: folder,
        };
        checkout.git(&format!(
            "init -b main --template= --object-format {format}"
        ));
        checkout
    }

    fn try_git(&self, line: &str) -> Option<Vec<u8>> {
        let mut git = Command::new("git");
        git.env_clear().current_dir(&self.top);
        git.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.env("GIT_CONFIG_NOSYSTEM", "1");
        git.args("-c user.name=a -c user.email=a@b -c core.fsync=none -c gc.auto=0".split(' '));
        let output = git.args(line.split(' ')).output().unwrap();
        output.status.success().then_some(output.stdout)
    }

    #[track_caller]
    fn git(&self, line: &str) -> Vec<u8> {
        self.try_git(line).expect(line)
    }

    /// Makes a new file, since git's own are read-only.
    fn write(&self, name: impl AsRef<Path>, contents: &[u8]) {
        let path = self.top.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        fs::write(path, contents).unwrap();
    }

    fn commit(&self) {
        self.git("add -A");
        self.git("commit -m next");
    }

    fn open(&self) -> Repository {
        Repository::at(&self.top).unwrap()
    }

    fn files_in(&self, folder: &str, part: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.top.join(folder)).unwrap();
        let mut paths = Vec::from_iter(entries.map(|it| it.unwrap().path()));
        paths.retain(|path| path.file_name().unwrap().to_string_lossy().contains(part));
        paths.sort();
        paths
    }

    fn settings_by_git(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.write("config", text);
        self.try_git("config --file config --list -z")
    }
}

/// As `git config --list -z` prints them.
fn listed(settings: &[Setting]) -> Vec<u8> {
    let mut list = Vec::new();
    for it in settings {
        list.extend(it.section.bytes());
        list.extend(it.subsection.iter().flat_map(|it| [b".", &it[..]].concat()));
        list.extend(format!(".{}", it.key).bytes());
        list.extend(it.value.iter().flat_map(|it| [b"\n", &it[..]].concat()));
        list.push(0);
    }
    list
}

fn some_config(dice: &mut Dice) -> Vec<u8> {
    const LINES: &[&str] = &[
        "[core]",
        "[Remote \"Or.i\\\"g\\in\"]",
        "[a.B]",
        "[a.b \t\"\"]",
        "[x-1] k = v",
        "\tfsMonitor = a b",
        "bare",
        "k-2=",
        "k = \" a;#\\\"\" b\\t\\n\\b\\\\ ; c",
        "k = one \\\n two \\",
        "# [no] \\",
        "; k = \"",
        "",
    ];
    let mut text = Vec::new();
    for _ in 0..=dice.below(5) {
        text.extend(dice.pick(LINES).bytes());
        text.extend(dice.pick(&["\n", "\r\n", " \n"]).bytes());
    }
    for _ in 0..dice.below(3) {
        let at = dice.below(text.len() + 1);
        let patch = dice.text(b"[]\"\\=#;. \t\r\n\x0b\x0ck1_\xff", 3);
        text.splice(at..text.len().min(at + dice.below(2)), patch);
    }
    // git lists a key outside any section, which the reader refuses.
    let start = dice.pick(&["[s]\n", "\u{feff}[s]", "\n [s]\r\n"]);
    [start.as_bytes(), &text].concat()
}

#[test]
fn a_config_reads_as_git_reads_it_and_writes_back() {
    let (checkout, mut dice, mut accepted) = (Checkout::new("sha1"), Dice::new(), 0);
    // Before 2.45, git made spaces of these within a value.
    let spaced = |list: Vec<u8>| {
        let space = |byte| if b"\t\r".contains(&byte) { b' ' } else { byte };
        Vec::from_iter(list.into_iter().map(space))
    };
    for _ in 0..300 {
        let text = some_config(&mut dice);
        let (settings, shown) = (config::parse(&text), text.escape_ascii());
        let ours = settings.as_deref().map(listed);
        let gits = checkout.settings_by_git(&text);
        assert_eq!(ours.clone().map(spaced), gits.map(spaced), "{shown}");
        if let Some(settings) = settings {
            let written = config::write(&settings);
            assert_eq!(checkout.settings_by_git(&written), ours, "{shown}");
            accepted += 1;
        }
    }
    assert!((75..270).contains(&accepted), "{accepted}");
}

#[test]
fn a_corrupt_config_is_refused_or_writes_back_as_itself() {
    let (mut dice, mut accepted) = (Dice::new(), 0);
    for _ in 0..10_000 {
        let text = some_config(&mut dice);
        if let Some(settings) = config::parse(&dice.corrupt(&text)) {
            assert_eq!(config::parse(&config::write(&settings)), Some(settings));
            accepted += 1;
        }
    }
    assert!(accepted > 500, "{accepted}");
}

#[test]
fn an_edit_changes_only_the_settings_that_it_is_given() {
    let mut dice = Dice::new();
    for _ in 0..2000 {
        let text = some_config(&mut dice);
        let Some(mut settings) = config::parse(&text) else {
            continue;
        };
        let added = config::parse(&some_config(&mut dice)).unwrap_or_default();
        let mut removed = settings.clone();
        removed.retain(|_| dice.below(3) == 0);
        let edited = config::edit(&text, &removed, &added).unwrap();
        settings.retain(|it| !removed.contains(it));
        assert_eq!(config::parse(&edited), Some([settings, added].concat()));
    }
    let text = b"# a\n[b]\n\tc = d\n[e]\n\tf = g ; h\n";
    let edited = config::edit(text, &config::parse(text).unwrap()[..1], &[]);
    assert_eq!(edited.unwrap(), b"# a\n[e]\n\tf = g ; h\n");
}

#[test]
fn a_config_is_refused_if_it_would_be_misread_or_swell() {
    assert_eq!(config::parse(b"[core \"\0\"]\nk = v"), None);
    let keys = |count| format!("[a \"{}\"]\n{}", "b".repeat(1000), "k\n".repeat(count));
    assert_eq!(config::parse(keys(1000).as_bytes()).unwrap().len(), 1000);
    assert!(config::parse(keys(500_000).as_bytes()).is_none());
}

/// A mode and an id, a path, and whether it is certain.
type Entries = BTreeSet<(String, Vec<u8>, bool)>;

fn entries(repository: &Repository) -> Option<Entries> {
    let mut entries = Entries::new();
    let index = repository.index()?;
    index.each(
        |_, _| true,
        |path, it| {
            let object = format!("{:06o} {}", it.mode, hex(&it.id));
            entries.insert((object, path.into(), it.is_certain));
        },
    );
    Some(entries)
}

fn entries_by_git(checkout: &Checkout) -> Entries {
    let list = checkout.git("ls-files --stage --sparse -z");
    let lines = list.split(|&byte| byte == 0).filter(|it| !it.is_empty());
    let entry = |line: &[u8]| {
        let tab = line.iter().position(|&byte| byte == b'\t').unwrap();
        let object = String::from_utf8_lossy(&line[..tab - 2]).into();
        (object, line[tab + 1..].into(), line[tab - 1] == b'0')
    };
    lines.map(entry).collect()
}

/// Names of every length modulo 8, that share starts both shorter and longer than 127 bytes.
fn with_files(format: &str, dice: &mut Dice) -> Checkout {
    let (checkout, long) = (Checkout::new(format), format!("{}/", "d".repeat(200)));
    for _ in 0..40 {
        let folder = dice.pick(&["", "in/", "out/", "out/deep/", &long]);
        let name = [folder.as_bytes(), b"f", &dice.text(b"ab \n\t\xff.", 17)].concat();
        checkout.write(OsStr::from_bytes(&name), &dice.text(b"xy", 30));
    }
    checkout.write("shared", b"first");
    symlink("shared", checkout.top.join("link")).unwrap();
    checkout.commit();
    checkout
}

#[test]
fn an_index_reads_as_git_lists_it() {
    let mut dice = Dice::new();
    for (format, version) in FORMATS.into_iter().flat_map(|it| [(it, 2), (it, 4)]) {
        let checkout = with_files(format, &mut dice);
        let compare = |version| {
            assert_eq!(
                fs::read(checkout.top.join(".git/index")).unwrap()[7],
                version
            );
            let found = entries(&checkout.open()).unwrap();
            assert_eq!(found, entries_by_git(&checkout), "{format} {version}");
            found
        };
        // With threads, version 4 starts its paths afresh in each block.
        checkout.git("config index.threads 3");
        checkout.git(&format!(
            "update-index --force-write-index --index-version {version}"
        ));
        compare(version);
        let mut sizes = Vec::new();
        let index = checkout.open().index().unwrap();
        index.each(|path, _| path == b"shared", |_, it| sizes.push(it.size));
        assert_eq!(sizes, [5]);

        checkout.git("checkout -b side");
        checkout.write("shared", b"theirs");
        checkout.commit();
        checkout.git("checkout main");
        checkout.write("shared", b"ours");
        checkout.commit();
        assert!(checkout.try_git("merge side").is_none());
        assert_eq!(compare(version).iter().filter(|it| !it.2).count(), 3);
        checkout.commit();

        // Each of these needs the extended flags, which version 2 lacks.
        checkout.git("sparse-checkout set --cone --sparse-index in");
        assert!(compare(version.max(3)).iter().any(|it| it.1 == b"out/"));
        checkout.git("sparse-checkout disable");
        checkout.write("intended", b"later");
        checkout.git("add --intent-to-add intended");
        compare(version.max(3));
    }
}

fn with_split_index(format: &str, version: u8, dice: &mut Dice) -> Checkout {
    let checkout = with_files(format, dice);
    checkout.git("config splitIndex.maxPercentChange 100");
    checkout.git(&format!("update-index --index-version {version}"));
    checkout.git("update-index --split-index");
    checkout.write("shared", b"changed");
    checkout.write("added", b"new");
    checkout.git("add shared added");
    checkout.git("rm link");
    checkout
}

#[test]
fn a_split_index_misses_no_path_and_is_certain_only_of_what_git_lists() {
    let mut dice = Dice::new();
    for (format, version) in FORMATS.into_iter().flat_map(|it| [(it, 2), (it, 4)]) {
        let checkout = with_split_index(format, version, &mut dice);
        let (ours, gits) = (
            entries(&checkout.open()).unwrap(),
            entries_by_git(&checkout),
        );
        assert!(gits.iter().all(|it| ours.iter().any(|own| own.1 == it.1)));
        assert!(ours.iter().all(|it| !it.2 || gits.contains(it)));
        assert!(ours.iter().any(|it| it.2 && it.1 == b"added"));
        for shared in checkout.files_in(".git", "sharedindex") {
            checkout.write(&shared, &fs::read(&shared).unwrap()[..500]);
        }
        assert_eq!(entries(&checkout.open()), None);
    }
}

#[test]
fn a_corrupt_index_is_refused_or_read_within_bounds() {
    let mut dice = Dice::new();
    for (format, version) in [("sha1", 2), ("sha256", 4)] {
        let checkout = with_split_index(format, version, &mut dice);
        let (repository, mut refused) = (checkout.open(), 0);
        for file in checkout.files_in(".git", "index") {
            let whole = fs::read(&file).unwrap();
            for _ in 0..200 {
                checkout.write(&file, &dice.corrupt(&whole));
                let found = entries(&repository);
                refused += usize::from(found.is_none());
                assert!(
                    found
                        .iter()
                        .flatten()
                        .all(|it| (1..=4096).contains(&it.1.len()))
                );
            }
            checkout.write(&file, &whole);
        }
        assert!((20..380).contains(&refused), "{refused}");
    }
}

/// A history of one file of up to `size` bytes, and each of its versions.
fn with_history(format: &str, size: usize, dice: &mut Dice) -> (Checkout, Vec<Vec<u8>>) {
    let checkout = Checkout::new(format);
    let mut contents = Vec::from_iter((0..size).map(|_| dice.pick(b"abcdefgh\0\n")));
    let mut versions = vec![Vec::new(), b"tiny".into()];
    checkout.write("empty", &versions[0]);
    checkout.write("tiny", &versions[1]);
    for _ in 0..8 {
        let at = dice.below(contents.len() - 60);
        contents.splice(at..at + 60, dice.text(b"XYZ", 60));
        checkout.write("file", &contents);
        checkout.commit();
        versions.push(contents.clone());
    }
    (checkout, versions)
}

#[test]
fn a_blob_reads_back_however_git_stores_it() {
    let mut dice = Dice::new();
    for format in FORMATS {
        // So large that a delta has copies of 64 KiB, whose length is left out.
        let (checkout, versions) = with_history(format, 200_000, &mut dice);
        let repository = checkout.open();
        let last = hex(&repository.id_of(versions.last().unwrap())) + "\n";
        assert_eq!(checkout.git("rev-parse HEAD:file"), last.as_bytes());
        let compare = |how: &str| {
            for contents in &versions {
                let id = repository.id_of(contents);
                assert!(
                    repository.blob(&id, LIMIT).as_ref() == Some(contents),
                    "{how}"
                );
            }
            let tiny = repository.id_of(b"tiny");
            assert!(repository.blob(&tiny, 4).is_some(), "{how}");
            assert_eq!(repository.blob(&tiny, 3), None, "{how}");
            assert_eq!(repository.blob(&repository.id_of(b"absent"), LIMIT), None);
        };
        compare("loose");
        for by_offset in [false, true] {
            checkout.git(&format!(
                "-c repack.useDeltaBaseOffset={by_offset} repack -adf"
            ));
            compare(&format!("deltas by offset: {by_offset}"));
        }
        let [pack] = &checkout.files_in(".git/objects/pack", ".pack")[..] else {
            panic!("a repack leaves one pack");
        };
        let pack = pack.strip_prefix(&checkout.top).unwrap();
        let chains = checkout.git(&format!("verify-pack -s {}", pack.display()));
        assert!(String::from_utf8_lossy(&chains).contains("chain length = 2"));
        fs::remove_file(checkout.top.join(pack).with_extension("idx")).unwrap();
        checkout.git(&format!(
            "index-pack --index-version=2,64 {}",
            pack.display()
        ));
        compare("offsets of 8 bytes");
    }
}

#[test]
fn a_corrupt_object_is_never_taken_for_the_real_one() {
    let mut dice = Dice::new();
    let (checkout, versions) = with_history("sha1", 600, &mut dice);
    let repository = checkout.open();
    let mut spoil = |files: Vec<PathBuf>| {
        for file in files {
            let (whole, mut refused) = (fs::read(&file).unwrap(), 0);
            for _ in 0..100 {
                checkout.write(&file, &dice.corrupt(&whole));
                for contents in &versions {
                    let found = repository.blob(&repository.id_of(contents), 4096);
                    refused += usize::from(found.is_none());
                    assert!(found.is_none_or(|found| found == *contents));
                }
            }
            assert!(refused > 0, "{file:?}");
            checkout.write(&file, &whole);
        }
    };
    let name = hex(&repository.id_of(&versions[2]));
    spoil(checkout.files_in(&format!(".git/objects/{}", &name[..2]), &name[2..]));
    for by_offset in [false, true] {
        checkout.git(&format!(
            "-c repack.useDeltaBaseOffset={by_offset} repack -adf"
        ));
        for part in [".idx", ".pack"] {
            spoil(checkout.files_in(".git/objects/pack", part));
        }
    }
}

#[test]
fn a_delta_on_itself_ends() {
    let checkout = Checkout::new("sha1");
    let id = checkout.open().id_of(b"a");
    let mut table = b"\xfftOc\0\0\0\x02".to_vec();
    table.extend([0, 0, 0, 1].repeat(256).iter().chain(&id));
    table.extend([0; 8]);
    checkout.write(".git/objects/pack/a.idx", &table);
    let read = |header: &[u8], data: &[u8]| {
        let mut pack = ZlibEncoder::new(header.to_vec(), Compression::fast());
        pack.write_all(data).unwrap();
        checkout.write(".git/objects/pack/a.pack", &pack.finish().unwrap());
        checkout.open().blob(&id, LIMIT)
    };
    assert_eq!(read(b"\x31", b"a").unwrap(), b"a");
    assert_eq!(read(b"\x60\0", b""), None);
    assert_eq!(read(&[b"\x70", &id[..]].concat(), b""), None);
}

#[test]
fn any_delta_stays_within_the_limit() {
    let (mut dice, base, mut applied) = (Dice::new(), [7; 300], 0);
    for _ in 0..20_000 {
        let delta = dice.text(b"\0\x01\x02\x7f\x80\x90\x90\x91\xb0\xff", 16);
        if let Some(result) = objects::patch(&base, &delta, 200) {
            assert!(result.len() <= 200);
            applied += usize::from(!result.is_empty());
        }
    }
    assert!(applied > 100, "{applied}");
}

#[test]
fn a_link_or_a_fifo_in_a_files_place_is_not_read() {
    let checkout = Checkout::new("sha1");
    checkout.write("file", b"a");
    checkout.commit();
    let repository = checkout.open();
    let id = repository.id_of(b"a");
    let object = format!("objects/{}/{}", hex(&id[..1]), hex(&id[1..]));
    let is_read = |name| match name {
        "index" => repository.index().is_some(),
        "config" => config::read(&repository.folder.join(name)).is_ok(),
        _ => repository.blob(&id, LIMIT).is_some(),
    };
    for name in ["index", "config", &object] {
        let (path, moved) = (repository.folder.join(name), checkout.top.join("moved"));
        assert!(is_read(name));
        fs::rename(&path, &moved).unwrap();
        symlink(&moved, &path).unwrap();
        assert!(!is_read(name));
        fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(!is_read(name));
    }
}
