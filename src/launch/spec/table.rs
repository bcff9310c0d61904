//! What follows from the declaration of an option: its flag, its config key, how it is laid over
//! a config file, and how the audit log spells it.

use std::{
    ffi::OsString,
    path::{self, Path, PathBuf},
};

use clap::{Arg, ArgMatches};
use serde_json::Value;

use super::Spec;

/// The part of hutch that serves an option. A build without that part must refuse the option.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Core,
    Cli,
    Presets,
    Toolchains,
    Masks,
    Files,
    Image,
    Vm,
    Net,
    Policy,
    Events,
    Live,
    NoNamespaces,
}

pub(super) struct Declaration {
    pub(super) key: &'static str,
    pub(super) flag: &'static str,
    pub(super) help: &'static str,
    pub(super) heading: Option<&'static str>,
    pub(super) feature: Feature,
    /// Adds what the option's type says to its flag.
    pub(super) typed: fn(Arg) -> Arg,
    pub(super) settings: Settings,
}

/// What a declaration may say besides.
pub(super) struct Settings {
    pub(super) short: Option<char>,
    pub(super) delimiter: Option<char>,
    /// How often it may be given.
    pub(super) most: usize,
    /// Tells the values that name a file from those that only have the type of one.
    pub(super) is_path: fn(&Path) -> bool,
    /// Takes out what the audit log must not hold. Null leaves the option out.
    pub(super) logged: fn(Value) -> Value,
}

pub(super) const USUAL: Settings = Settings {
    short: None,
    delimiter: None,
    most: usize::MAX,
    is_path: |_| true,
    logged: |value| value,
};

/// Makes [`Spec`] of groups of `key: Type = "--flag" "VALUE_NAME", Feature, setting: value;`, each
/// group under its heading in the help.
macro_rules! options {
    ($($heading:expr => {$(
        #[doc = $help:literal]
        $key:ident: $type:ty = $flag:literal $($value_name:literal)?, $feature:ident
        $(, $setting:ident: $to:expr)*;
    )*})*) => {
        #[derive(Debug, Clone, Default)]
        pub struct Spec {
            /// Whether the caller keeps a handle on the sandbox.
            pub has_handle: bool,
            /// A lower limit than `--disk` for the scratch space alone.
            pub scratch_limit: Option<u64>,
            /// Whether it is one of a forked pool's many. Those make less room for later changes, and
            /// their supervisor serves no other `Spec`, so it keeps what it has found for the next.
            pub is_forked: bool,
            /// Where `hutch-services` is, which only a Rust program can say.
            pub services: Option<PathBuf>,
            $($(
                #[doc = $help]
                pub $key: $type,
            )*)*
        }

        /// What a config file may name: its format's version, and all but the first option.
        static KEYS: &[&str] = [$($(stringify!($key),)*)* "version"].split_at(1).1;

        static OPTIONS: &[Declaration] = &[$($(Declaration {
            key: stringify!($key),
            flag: $flag,
            help: $help.trim_ascii(),
            heading: $heading,
            feature: Feature::$feature,
            typed: |flag| {
                let parser = clap::value_parser!(<$type as Field>::Item);
                flag.action(<$type>::action()).value_parser(parser)$(.value_name($value_name))?
            },
            settings: table::Settings { $($setting: $to,)* ..table::USUAL },
        },)*)*];

        impl Spec {
            fn fields(&self) -> impl Iterator<Item = (&Declaration, &dyn Field)> {
                OPTIONS.iter().zip([$($(&self.$key as &dyn Field,)*)*])
            }

            fn fields_mut(&mut self) -> impl Iterator<Item = (&Declaration, &mut dyn Field)> {
                OPTIONS.iter().zip([$($(&mut self.$key as &mut dyn Field,)*)*])
            }

            /// Lays these options over `base`: a list adds to it, and anything else replaces.
            pub fn over(self, base: Self) -> Self {
                Self {
                    has_handle: self.has_handle,
                    scratch_limit: self.scratch_limit,
                    is_forked: self.is_forked,
                    services: self.services.or(base.services),
                    $($($key: self.$key.over(base.$key),)*)*
                }
            }
        }
    };
}
pub(super) use options;

impl Declaration {
    fn arg(&self) -> Arg {
        let flag = Arg::new(self.key).long(&self.flag[2..]);
        let flag = flag.short(self.settings.short);
        (self.typed)(flag.value_delimiter(self.settings.delimiter))
    }

    fn is_named_by(&self, word: &OsString) -> bool {
        match word.as_encoded_bytes() {
            [b'-', letter] => self.settings.short == Some(char::from(*letter)),
            word => matches!(
                word.strip_prefix(self.flag.as_bytes()),
                Some([] | [b'=', ..])
            ),
        }
    }
}

impl Spec {
    /// Only the flags that `words` name, and without their help. Building them all would take a
    /// twelfth of a launch.
    pub fn flags_among(words: &[OsString]) -> impl Iterator<Item = Arg> {
        let words = words.split(|word| word == "--").next().unwrap_or_default();
        let is_named = |option: &&Declaration| words.iter().any(|word| option.is_named_by(word));
        super::OPTIONS.iter().filter(is_named).map(Declaration::arg)
    }

    /// The flags of the options that are set, each with the feature that must serve it.
    pub fn flags_set(&self) -> impl Iterator<Item = (&'static str, Feature)> {
        let set = self.fields().filter(|(_, field)| field.count() > 0);
        let has_namespaces = self.uses(super::Layer::Namespaces);
        (set.map(|(option, _)| (option.flag, option.feature)))
            .chain((!has_namespaces).then_some(("--without namespaces", Feature::NoNamespaces)))
    }

    pub(super) fn map_paths(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        for (option, field) in self.fields_mut() {
            for path in field.paths() {
                // An empty path stays empty, and is refused later: it must not become a folder.
                if !path.as_os_str().is_empty() && (option.settings.is_path)(path) {
                    *path = change(path);
                }
            }
        }
        let source = self.image.as_ref().and_then(|it| it.split_once(':'));
        if let Some((kind @ ("oci" | "oci-archive" | "docker-archive"), path)) = source
            && !path.is_empty()
        {
            self.image = Some(format!("{kind}:{}", change(path.as_ref()).display()));
        }
    }

    /// The options that are set, as a config file would spell them, with absolute paths and no
    /// secrets.
    #[inline(never)]
    pub fn logged(&self) -> Value {
        let mut spec = self.clone();
        spec.map_paths(&|path| path::absolute(path).unwrap_or_else(|_| path.into()));
        let set = spec.fields().filter(|(_, field)| field.count() > 0);
        let logged = set.map(|(it, field)| (it.key.into(), (it.settings.logged)(field.logged())));
        let mut options = serde_json::Map::new();
        options.extend(logged.filter(|(_, value)| !value.is_null()));
        options.into()
    }
}

impl clap::Args for Spec {
    fn augment_args(command: clap::Command) -> clap::Command {
        let with_help = |it: &Declaration| it.arg().help(it.help).help_heading(it.heading);
        command.args(super::OPTIONS.iter().map(with_help))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Spec {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut spec = Self::default();
        spec.update_from_arg_matches(matches).map(|()| spec)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for (option, field) in self.fields_mut() {
            if matches.ids().any(|id| id == option.key) {
                field.fill(matches, option.key);
            }
        }
        Ok(())
    }
}
