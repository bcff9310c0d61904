//! The built-in functions and operators that a policy may use. Each is compared with OPA's by
//! `tests/policy/test_policy_like_opa.py`. Those that regorus gets right are its own.

use std::collections::BTreeSet;

use regorus::{
    Value,
    unstable::{Expr, Ref},
};

use super::{Result, functions::*, glob, member, net, order, regex, sprintf::sprintf};
use crate::services::engine::{error_at, syntax::start};

const VERSION: &str = r"((0|[1-9]\d{0,8})\.){2}(0|[1-9]\d{0,8})(-[a-z]+(\.[1-9]\d{0,8})?)?";

pub(super) struct Builtin {
    pub(super) name: &'static str,
    /// A letter for each argument, as [`check_type`] reads them.
    pub(super) takes: &'static str,
    run: fn(&Call) -> Returned,
}

const fn own(name: &'static str, takes: &'static str, run: fn(&Call) -> Returned) -> Builtin {
    Builtin { name, takes, run }
}

const fn theirs(name: &'static str, takes: &'static str) -> Builtin {
    own(name, takes, |call| call.regorus(call.values))
}

#[rustfmt::skip]
static ALL: &[Builtin] = &[
    own("==", "**", |it| Ok((it[0] == it[1]).into())),
    own("!=", "**", |it| Ok((it[0] != it[1]).into())),
    own("<", "**", |it| Ok(order(&it[0], &it[1]).is_lt().into())),
    own("<=", "**", |it| Ok(order(&it[0], &it[1]).is_le().into())),
    own(">", "**", |it| Ok(order(&it[0], &it[1]).is_gt().into())),
    own(">=", "**", |it| Ok(order(&it[0], &it[1]).is_ge().into())),
    own("in", "**", is_member),
    own(", in", "***", |it| Ok((member(&it[2], &it[0]) == Some(&it[1])).into())),
    own("+", "ii", |it| fitting(it.whole(0).checked_add(it.whole(1)))),
    own("-", "--", subtract),
    own("*", "ii", |it| fitting(it.whole(0).checked_mul(it.whole(1)))),
    own("%", "ii", remainder),
    own("&", "tt", |it| it.sets(|a, b| a.intersection(b).into())),
    own("|", "tt", |it| it.sets(|a, b| a.union(b).into())),
    theirs("abs", "i"),
    theirs("array.concat", "aa"),
    theirs("array.reverse", "a"),
    theirs("array.slice", "aii"),
    own("base64.decode", "s", decode),
    theirs("base64.encode", "s"),
    own("base64url.decode", "s", decode),
    theirs("base64url.encode", "s"),
    theirs("base64url.encode_no_pad", "s"),
    theirs("bits.and", "ii"),
    own("bits.lsh", "ii", |it| fitting(it.regorus(it.values)?.as_i64().ok())),
    theirs("bits.negate", "i"),
    theirs("bits.or", "ii"),
    theirs("bits.rsh", "ii"),
    theirs("bits.xor", "ii"),
    own("ceil", "n", round),
    theirs("concat", "sc"),
    theirs("contains", "ss"),
    own("count", "*", count),
    theirs("endswith", "ss"),
    own("floor", "n", round),
    theirs("format_int", "ii"),
    own("glob.match", "s*s", |it| Ok(glob_of(it.text(0), &it[1])?.matches(it.text(2)).into())),
    own("glob.quote_meta", "s", |it| Ok(glob::quote(it.text(0)).into())),
    theirs("graph.reachable", "oc"),
    own("hex.decode", "s", decode),
    theirs("hex.encode", "s"),
    theirs("indexof", "sS"),
    theirs("indexof_n", "sS"),
    theirs("intersection", "t"),
    theirs("is_array", "*"),
    theirs("is_boolean", "*"),
    theirs("is_null", "*"),
    theirs("is_number", "*"),
    theirs("is_object", "*"),
    theirs("is_set", "*"),
    theirs("is_string", "*"),
    own("json.marshal", "*", marshal),
    own("lower", "s", |it| Ok(it.text(0).chars().map(lower).collect::<String>().into())),
    own("max", "c", |it| Ok(sorted(&it[0]).pop().unwrap_or(Value::Undefined))),
    own("min", "c", least),
    own("net.cidr_contains", "ss", |it| Ok(net::contains(it.text(0), it.text(1))?.into())),
    own("net.cidr_is_valid", "*", |it| Ok(net::range(it.text(0)).is_ok().into())),
    theirs("numbers.range", "ii"),
    theirs("numbers.range_step", "iii"),
    theirs("object.filter", "o*"),
    theirs("object.get", "o**"),
    theirs("object.keys", "o"),
    theirs("object.remove", "o*"),
    own("object.subset", "**", is_subset),
    theirs("object.union", "oo"),
    theirs("object.union_n", "a"),
    own("regex.find_all_string_submatch_n", "rsi", find_groups),
    own("regex.find_n", "rsi", find),
    own("regex.match", "rs", |it| Ok(regex::compile(it.text(0))?.is_match(it.text(1)).into())),
    own("regex.replace", "srs", |it| Ok(regex::replace(it.text(0), it.text(1), it.text(2))?.into())),
    own("regex.split", "rs", |it| Ok(strings(regex::split(it.text(0), it.text(1))?))),
    own("regex.template_match", "ssss", matches_template),
    theirs("replace", "sSs"),
    theirs("round", "n"),
    own("semver.compare", "ss", |it| it.if_spelled(VERSION)),
    own("sort", "c", |it| Ok(sorted(&it[0]).into())),
    theirs("split", "ss"),
    own("sprintf", "sa", format),
    theirs("startswith", "ss"),
    theirs("strings.any_prefix_match", "**"),
    theirs("strings.any_suffix_match", "**"),
    theirs("strings.count", "ss"),
    own("strings.replace_n", "os", replace_each),
    theirs("strings.reverse", "s"),
    theirs("substring", "sii"),
    own("sum", "c", sum),
    theirs("time.clock", "*"),
    theirs("time.date", "*"),
    theirs("time.now_ns", ""),
    own("time.parse_duration_ns", "s", |it| it.if_spelled(r"-?(\d{1,6}(\.\d{1,3})?([num]?s|m|h))+")),
    own("time.parse_rfc3339_ns", "s", |it| it.if_spelled(r"[\d-]{10}T\d\d:\d\d:[0-5]\d(\.\d+)?(Z|[+-][\d:]{5})")),
    theirs("time.weekday", "*"),
    own("to_number", "*", |it| it.if_spelled(r"0|-?(0\.\d{0,3}[1-9]|[1-9]\d{0,17}|[1-9]\d{0,8}\.\d{0,3}[1-9])")),
    own("trace", "s", |_| Ok(true.into())),
    theirs("trim", "ss"),
    theirs("trim_left", "ss"),
    theirs("trim_prefix", "ss"),
    theirs("trim_right", "ss"),
    theirs("trim_space", "s"),
    theirs("trim_suffix", "ss"),
    theirs("type_name", "*"),
    theirs("union", "t"),
    own("units.parse_bytes", "s", |it| it.if_spelled(r"(0|[1-9]\d{0,5})(?i:[kmgt]i?b?)?")),
    own("upper", "s", |it| Ok(it.text(0).chars().map(upper).collect::<String>().into())),
    theirs("walk", "*"),
];

pub(super) fn check_type(letter: char, value: &Value) -> Result<(), String> {
    let is_whole = value.as_i64().is_ok();
    let wanted = match (letter, value) {
        ('*', _)
        | ('s' | 'r', Value::String(_))
        | ('n', Value::Number(_))
        | ('a' | 'c', Value::Array(_))
        | ('t' | 'c' | '-', Value::Set(_))
        | ('o', Value::Object(_)) => return Ok(()),
        ('S', Value::String(text)) if !text.is_empty() => return Ok(()),
        ('i' | '-', _) if is_whole => return Ok(()),
        ('s' | 'r', _) => "a string",
        ('S', _) => "a string that is not empty",
        ('n', _) => "a number",
        ('i', _) => "a whole number",
        ('-', _) => "a whole number or a set",
        ('a', _) => "an array",
        ('t', _) => "a set",
        ('c', _) => "an array or a set",
        _ => "an object",
    };
    Err(format!("give it {wanted}, not {value}"))
}

impl Builtin {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|builtin| builtin.name == name)
    }

    pub(super) fn call(&self, values: &[Value], exprs: &[Ref<Expr>]) -> Result<Option<Value>> {
        let mut arguments = self.takes.chars().zip(values);
        let checked = arguments.try_for_each(|(letter, value)| check_type(letter, value));
        let call = Call {
            name: self.name,
            values,
            exprs,
        };
        match checked.and_then(|()| (self.run)(&call)) {
            Ok(Value::Undefined) => Ok(None),
            Ok(value) => Ok(Some(value)),
            Err(why) => Err(error_at(start(&exprs[0]), format!("{}: {why}", self.name))),
        }
    }

    /// Finds what is bound to fail among the values that each argument is known to take.
    pub(super) fn check(&self, known: &[BTreeSet<Value>], exprs: &[Ref<Expr>]) -> Result<()> {
        let texts = |index: usize| known[index].iter().filter_map(|it| it.as_string().ok());
        let check = || -> Result<(), String> {
            for (index, letter) in self.takes.chars().enumerate() {
                let mut numbers = known[index].iter().filter(|it| it.as_number().is_ok());
                match letter {
                    'r' => texts(index).try_for_each(|it| regex::compile(it).map(drop))?,
                    'i' | '-' => numbers.try_for_each(|it| check_type(letter, it))?,
                    _ => {}
                }
            }
            for first in texts(0) {
                match self.name {
                    "glob.match" => {
                        (known[1].iter()).try_for_each(|it| glob_of(first, it).map(drop))?
                    }
                    "sprintf" => drop(sprintf(first, &[], &|_| Ok(String::new()))?),
                    "regex.template_match" => (texts(2).zip(texts(3)))
                        .try_for_each(|it| regex::of_template(first, it.0, it.1).map(drop))?,
                    _ => {}
                }
            }
            Ok(())
        };
        check().map_err(|why| error_at(start(&exprs[0]), format!("{}: {why}", self.name)))
    }
}
