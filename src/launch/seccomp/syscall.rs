//! System call names and their numbers on each architecture. Both tables are in every build,
//! so that a profile is valid on both architectures or on neither.

use std::fmt;

use serde::{Deserialize, Deserializer, de};

/// Text rather than an array of names, whose pointers would be relocated at every launch.
const NUMBERS: &str = include_str!("syscall_numbers.txt");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub fn named(name: &str) -> Result<Self, String> {
        match name {
            "x86_64" => Ok(Self::X86_64),
            "aarch64" => Ok(Self::Aarch64),
            _ => Err(format!("hutch runs on x86_64 and aarch64, not on {name}")),
        }
    }

    /// The kernel's `AUDIT_ARCH_*` value.
    pub fn audit_value(self) -> u32 {
        match self {
            Self::X86_64 => 0xc000_003e,
            Self::Aarch64 => 0xc000_00b7,
        }
    }
}

/// A system call that exists on at least one architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Syscall {
    pub name: &'static str,
    x86_64: Option<u32>,
    aarch64: Option<u32>,
}

impl Syscall {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::rows().map(Self::from_row)
    }

    pub fn named(name: &str) -> Result<Self, String> {
        let row = Self::rows().find(|(known, _)| *known == name);
        row.map(Self::from_row).ok_or_else(|| unknown(name))
    }

    pub fn number(self, arch: Arch) -> Option<u32> {
        match arch {
            Arch::X86_64 => self.x86_64,
            Arch::Aarch64 => self.aarch64,
        }
    }

    fn rows() -> impl Iterator<Item = (&'static str, &'static str)> {
        let rows = NUMBERS.lines().filter(|line| !line.starts_with('#'));
        rows.filter_map(|line| line.split_once(' '))
    }

    fn from_row((name, numbers): (&'static str, &str)) -> Self {
        let mut numbers = numbers.split(' ').map(|number| number.parse().ok());
        Self {
            name,
            x86_64: numbers.next().flatten(),
            aarch64: numbers.next().flatten(),
        }
    }
}

fn unknown(name: &str) -> String {
    let name: String = name.chars().take(64).collect();
    let lower = name.to_lowercase();
    let bare = lower.trim_start_matches("sys_");
    let closest = Syscall::all()
        .map(|known| (strsim::osa_distance(bare, known.name), known.name))
        .min()
        .filter(|(distance, _)| *distance <= 1 + bare.len() / 3);
    match closest {
        Some((_, known)) => format!("unknown system call {name:?}; did you mean {known:?}?"),
        None => format!("unknown system call {name:?}; use a name from syscalls(2)"),
    }
}

impl<'de> Deserialize<'de> for Syscall {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An error raised inside a visitor carries the line and column of the name itself.
        struct Name;

        impl de::Visitor<'_> for Name {
            type Value = Syscall;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("the name of a system call")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Syscall, E> {
                Syscall::named(name).map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Name)
    }
}
