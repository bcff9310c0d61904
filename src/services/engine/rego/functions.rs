//! The built-in functions that regorus lacks, or in which it differs from OPA. A value that OPA
//! would treat in a way that is not followed here is an error, and so a refusal.

use regorus::{
    Value,
    unstable::{BUILTINS, Expr, Ref},
    value::Set,
};

use super::{Result, builtins::check_type, glob::Glob, members, order, regex, sprintf::sprintf};
use crate::services::engine::locate;

pub(super) type Returned = Result<Value, String>;

/// A call whose arguments have the types that the function takes.
pub(super) struct Call<'a> {
    pub(super) name: &'static str,
    pub(super) values: &'a [Value],
    pub(super) exprs: &'a [Ref<Expr>],
}

impl std::ops::Index<usize> for Call<'_> {
    type Output = Value;

    fn index(&self, index: usize) -> &Value {
        &self.values[index]
    }
}

impl Call<'_> {
    pub(super) fn text(&self, index: usize) -> &str {
        self[index].as_string().map_or("", |text| text)
    }

    pub(super) fn whole(&self, index: usize) -> i64 {
        self[index].as_i64().unwrap_or_default()
    }

    /// How many matches are wanted. Fewer than none is all.
    fn most(&self) -> usize {
        self.whole(2).try_into().unwrap_or(usize::MAX)
    }

    pub(super) fn sets(&self, combine: fn(&Set, &Set) -> Value) -> Returned {
        match self.values {
            [Value::Set(left), Value::Set(right)] => Ok(combine(left, right)),
            _ => Err("give it two sets or two numbers".into()),
        }
    }

    /// For a function of regorus that agrees with OPA only on text of the usual form.
    pub(super) fn if_spelled(&self, form: &str) -> Returned {
        let form = regex::compile(&format!("^(?:{form})$"))?;
        let is_odd = |it: &&Value| it.as_string().is_ok_and(|text| !form.is_match(text));
        match self.values.iter().find(is_odd) {
            Some(odd) => Err(unreadable(odd)),
            None => self.regorus(self.values),
        }
    }

    pub(super) fn regorus(&self, values: &[Value]) -> Returned {
        let (function, _) = BUILTINS.get(self.name).ok_or("regorus lacks it")?;
        let answer = function(self.exprs[0].span(), self.exprs, values, true);
        answer.map_err(|error| locate(error).message)
    }
}

fn unreadable(value: &Value) -> String {
    format!("the embedded engine can't read {value}; test its form first")
}

/// regorus counts the units of UTF-16.
pub(super) fn count(call: &Call) -> Returned {
    match &call[0] {
        Value::String(text) => Ok(text.chars().count().into()),
        _ => call.regorus(call.values),
    }
}

/// OPA's strings can hold any bytes, where regorus puts U+FFFD.
pub(super) fn decode(call: &Call) -> Returned {
    let is_exact = |it: &Value| it.as_string().is_ok_and(|text| !text.contains('\u{fffd}'));
    let is_one_piece = !call.text(0).trim_end_matches('=').contains('=');
    let decoded = call.regorus(call.values).ok();
    (decoded.filter(|it| is_one_piece && is_exact(it))).ok_or_else(|| unreadable(&call[0]))
}

/// Go also escapes what is special to HTML and JavaScript.
pub(super) fn marshal(call: &Call) -> Returned {
    fn plain(value: &Value) -> Option<serde_json::Value> {
        match value {
            Value::Array(_) | Value::Set(_) => members(value).map(|it| plain(it.1)).collect(),
            Value::Object(_) => members(value)
                .map(|(key, it)| Some((key.as_string().ok()?.to_string(), plain(it)?)))
                .collect(),
            _ => serde_json::to_value(value).ok(),
        }
    }
    let json = plain(&call[0]).ok_or_else(|| unreadable(&call[0]))?;
    let escape = |it| match it {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", it as u32),
        _ => String::from(it),
    };
    Ok(String::from_iter(json.to_string().chars().map(escape)).into())
}

/// In one pass, so that what was put in is not replaced again. The first key that fits wins.
pub(super) fn replace_each(call: &Call) -> Returned {
    let mut keys = Vec::new();
    for (key, value) in members(&call[0]) {
        check_type('s', value)?;
        let key = key.as_string().ok().filter(|it| !it.is_empty());
        keys.push(::regex::escape(key.ok_or_else(|| unreadable(&call[0]))?));
    }
    if keys.is_empty() {
        return Ok(call[1].clone());
    }
    let new = |old: &::regex::Captures| call[0][&old[0]].as_string().map_or("", |it| it);
    let replaced = regex::compile(&keys.join("|"))?.replace_all(call.text(1), new);
    Ok((*replaced).into())
}

pub(super) fn fitting(number: Option<i64>) -> Returned {
    Ok(number.ok_or("the result needs over 64 bits")?.into())
}

pub(super) fn strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Value {
    Vec::from_iter(texts.into_iter().map(Value::from)).into()
}

pub(super) fn is_member(call: &Call) -> Returned {
    Ok(Value::Bool(match &call[1] {
        Value::Set(set) => set.contains(&call[0]),
        other => members(other).any(|(_, item)| *item == call[0]),
    }))
}

pub(super) fn sorted(collection: &Value) -> Vec<Value> {
    let mut items: Vec<_> = members(collection).map(|(_, it)| it.clone()).collect();
    items.sort_by(order);
    items
}

/// OPA may pass over a set's `null`.
pub(super) fn least(call: &Call) -> Returned {
    match (&call[0], sorted(&call[0]).into_iter().next()) {
        (Value::Set(_), Some(Value::Null)) => Err(unreadable(&call[0])),
        (_, first) => Ok(first.unwrap_or(Value::Undefined)),
    }
}

pub(super) fn is_subset(call: &Call) -> Returned {
    match call.values {
        [Value::Object(_), Value::Object(_)]
        | [Value::Set(_), Value::Set(_)]
        | [Value::Array(_), Value::Array(_) | Value::Set(_)] => call.regorus(call.values),
        _ => Err("give it two collections of one type, or an array and a set".into()),
    }
}

/// OPA is off by one between -1 and 0.
pub(super) fn round(call: &Call) -> Returned {
    match call[0].as_f64() {
        Ok(number) if -1.0 < number && number < 0.0 => Err(unreadable(&call[0])),
        _ => call.regorus(call.values),
    }
}

pub(super) fn sum(call: &Call) -> Returned {
    members(&call[0]).try_for_each(|(_, item)| check_type('i', item))?;
    fitting(members(&call[0]).try_fold(0_i64, |all, it| all.checked_add(it.1.as_i64().ok()?)))
}

pub(super) fn remainder(call: &Call) -> Returned {
    match call.whole(1) {
        0 => Err("divide by zero".into()),
        divisor => Ok(call.whole(0).wrapping_rem(divisor).into()),
    }
}

pub(super) fn subtract(call: &Call) -> Returned {
    match call.values {
        [Value::Number(_), Value::Number(_)] => fitting(call.whole(0).checked_sub(call.whole(1))),
        _ => call.sets(|left, right| left.difference(right).into()),
    }
}

/// Go maps each character to one, whatever stands around it.
pub(super) fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

pub(super) fn upper(character: char) -> char {
    let mut mapped = character.to_uppercase();
    match (mapped.next(), mapped.next(), character as u32) {
        (Some(only), None, _) => only,
        // Greek letters with an iota below, whose full capitals are two letters.
        (.., code @ 0x1f80..=0x1faf) => char::from_u32(code | 8).unwrap_or(character),
        (.., code @ (0x1fb3 | 0x1fc3 | 0x1ff3)) => char::from_u32(code + 9).unwrap_or(character),
        _ => character,
    }
}

pub(super) fn glob_of(pattern: &str, delimiters: &Value) -> Result<std::rc::Rc<Glob>, String> {
    let character = |it: &Value| it.as_string().ok()?.parse::<char>().ok();
    let delimiters = match delimiters {
        Value::Null => Some(Vec::new()),
        Value::Array(listed) if listed.is_empty() => Some(vec!['.']),
        Value::Array(listed) => listed.iter().map(character).collect(),
        _ => None,
    };
    let wrong = "give it null or an array of single characters as delimiters";
    Glob::compile(pattern, &delimiters.ok_or(wrong)?)
}

pub(super) fn find(call: &Call) -> Returned {
    let regex = regex::compile(call.text(0))?;
    let found = regex.find_iter(call.text(1)).take(call.most());
    Ok(strings(found.map(|it| it.as_str())))
}

pub(super) fn find_groups(call: &Call) -> Returned {
    let regex = regex::compile(call.text(0))?;
    let found = regex.captures_iter(call.text(1)).take(call.most());
    let groups = found.map(|it| strings(it.iter().map(|group| group.map_or("", |it| it.as_str()))));
    Ok(Vec::from_iter(groups).into())
}

pub(super) fn matches_template(call: &Call) -> Returned {
    let regex = regex::of_template(call.text(0), call.text(2), call.text(3))?;
    Ok(regex.is_match(call.text(1)).into())
}

pub(super) fn format(call: &Call) -> Returned {
    let quote = |value: &Value| {
        let quoted = call.regorus(&["%q".into(), vec![value.clone()].into()])?;
        Ok(quoted.as_string().map_or("", |text| text).to_owned())
    };
    let arguments = call[1].as_array().map_or(&[][..], |items| items.as_slice());
    Ok(sprintf(call.text(0), arguments, &quote)?.into())
}
