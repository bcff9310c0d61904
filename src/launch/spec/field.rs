//! The types that an option can have: a switch, one value or a list, and the values themselves.

use std::{any::Any, fmt, marker::PhantomData, path::PathBuf, str::FromStr};

use clap::{ArgAction, ArgMatches, ValueEnum};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IntoDeserializer, value},
};
use serde_json::{Value, json};

use super::{AddressRange, HostRule, Layer, Limit};
use crate::words::text;

pub(super) trait Field: Any {
    /// What one use of the flag gives.
    type Item
    where
        Self: Sized;

    fn action() -> ArgAction
    where
        Self: Sized;

    /// Takes a config file's value. So each type's reader is compiled once, and not for every format.
    fn set(&mut self, value: Value) -> serde_json::Result<()>;

    fn over(self, base: Self) -> Self
    where
        Self: Sized;

    fn fill(&mut self, matches: &ArgMatches, key: &str);
    fn count(&self) -> usize;
    fn logged(&self) -> Value;

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::new()
    }
}

impl Field for bool {
    type Item = bool;

    fn action() -> ArgAction {
        ArgAction::SetTrue
    }

    fn set(&mut self, value: Value) -> serde_json::Result<()> {
        Self::deserialize(value).map(|read| *self = read)
    }

    fn over(self, base: Self) -> Self {
        self || base
    }

    fn fill(&mut self, matches: &ArgMatches, key: &str) {
        *self = matches.get_flag(key);
    }

    fn count(&self) -> usize {
        usize::from(*self)
    }

    fn logged(&self) -> Value {
        json!(self)
    }
}

impl<T: Item> Field for Option<T> {
    type Item = T;

    fn action() -> ArgAction {
        ArgAction::Set
    }

    fn set(&mut self, value: Value) -> serde_json::Result<()> {
        Self::deserialize(value).map(|read| *self = read)
    }

    fn over(self, base: Self) -> Self {
        self.or(base)
    }

    fn fill(&mut self, matches: &ArgMatches, key: &str) {
        *self = matches.get_one(key).cloned();
    }

    fn count(&self) -> usize {
        usize::from(self.is_some())
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        self.iter_mut().filter_map(T::path).collect()
    }

    fn logged(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::logged)
    }
}

impl<T: Item> Field for Vec<T> {
    type Item = T;

    fn action() -> ArgAction {
        ArgAction::Append
    }

    fn set(&mut self, value: Value) -> serde_json::Result<()> {
        T::read_list(value).map(|read| *self = read)
    }

    fn over(self, base: Self) -> Self {
        [base, self].concat()
    }

    fn fill(&mut self, matches: &ArgMatches, key: &str) {
        self.extend(matches.get_many(key).unwrap_or_default().cloned());
    }

    fn count(&self) -> usize {
        self.len()
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        self.iter_mut().filter_map(T::path).collect()
    }

    fn logged(&self) -> Value {
        let items = self.iter().map(T::logged);
        items.filter(|item| !item.is_null()).collect()
    }
}

pub(super) trait Item: Clone + Send + Sync + DeserializeOwned + 'static {
    /// As a config file would spell it. Null leaves it out.
    fn logged(&self) -> Value;

    fn path(&mut self) -> Option<&mut PathBuf> {
        None
    }

    fn read_list<'de, D: Deserializer<'de>>(config: D) -> Result<Vec<Self>, D::Error> {
        config.deserialize_any(OneOrMany(PhantomData))
    }
}

impl Item for PathBuf {
    fn logged(&self) -> Value {
        text(self).into()
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(self)
    }
}

impl Item for Layer {
    fn logged(&self) -> Value {
        json!(self.to_possible_value().as_ref().map(|it| it.get_name()))
    }
}

/// A text, a number or a table, which its feature reads.
#[derive(Debug, Clone, Deserialize)]
#[serde(transparent)]
pub struct Unread(pub Value);

impl From<String> for Unread {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Item for Unread {
    fn logged(&self) -> Value {
        self.0.clone()
    }

    fn read_list<'de, D: Deserializer<'de>>(config: D) -> Result<Vec<Self>, D::Error> {
        Ok(match Value::deserialize(config)? {
            Value::Array(items) => items.into_iter().map(Self).collect(),
            one => vec![Self(one)],
        })
    }
}

/// A value that is logged as it is displayed.
trait Plain: ToString + Clone + Send + Sync + DeserializeOwned + 'static {}

impl Plain for String {}
impl Plain for HostRule {}
impl Plain for AddressRange {}
impl<T: FromStr<Err = String> + fmt::Display + Clone + Send + Sync + 'static> Plain for Limit<T> {}

impl<T: Plain> Item for T {
    fn logged(&self) -> Value {
        self.to_string().into()
    }
}

/// One value stands for a list of it, so the SDK need not know which options are lists.
struct OneOrMany<T>(PhantomData<T>);

impl<'de, T: Item> de::Visitor<'de> for OneOrMany<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a list")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(value::SeqAccessDeserializer::new(list))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        T::deserialize(text.into_deserializer()).map(|one| vec![one])
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
        T::deserialize(value::MapAccessDeserializer::new(table)).map(|one| vec![one])
    }
}
