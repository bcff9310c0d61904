//! `sprintf` as Go has it, for the verbs that messages use. As there, an argument that is missing,
//! extra or of the wrong type shows in the text and is no error.

use regorus::Value;

use super::{members, regex};

pub(super) type Quote<'a> = &'a dyn Fn(&Value) -> Result<String, String>;

pub(super) fn sprintf(format: &str, arguments: &[Value], quote: Quote) -> Result<String, String> {
    let verbs = regex::compile(r"%(?:%|(-|0|)([1-9]\d?\d?|)([svdqx]|f|\.\d\d?f))?")?;
    let (mut out, mut end, mut arguments) = (String::new(), 0, arguments.iter());
    for found in verbs.captures_iter(format) {
        let whole = found.get_match();
        out += &format[end..whole.start()];
        end = whole.end();
        let [flag, width, verb] = match whole.as_str() {
            "%%" => {
                out.push('%');
                continue;
            }
            "%" => {
                return Err(format!(
                    "the embedded engine lacks a verb or a flag in `{format}`; use %v, %s, %q, %d, %x or %f"
                ));
            }
            _ => [1, 2, 3].map(|index| &found[index]),
        };
        let (precision, verb) = verb.split_at(verb.len() - 1);
        let Some(argument) = arguments.next() else {
            out += &format!("%!{verb}(MISSING)");
            continue;
        };
        let precision = precision.trim_start_matches('.').parse().ok();
        let (kind, plain) = plain(argument, quote)?;
        let pad = |text: String| pad(text, flag, width.parse().unwrap_or(0), kind != "string");
        out += &match (verb, kind, argument.as_i64(), argument.as_f64()) {
            ("v", ..) | ("s", "string", ..) | ("d", "int", ..) => pad(plain),
            ("q", "string", ..) => pad(quote(&plain.into())?),
            ("q", "int", ..) => pad(quote(argument)?),
            ("x", "string", ..) => pad(plain.bytes().map(|it| format!("{it:02x}")).collect()),
            ("x", "int", Ok(whole @ ..0), _) => pad(format!("-{:x}", whole.unsigned_abs())),
            ("x", "int", Ok(whole), _) => pad(format!("{whole:x}")),
            ("f", "float64", _, Ok(fraction)) => {
                pad(format!("{fraction:.*}", precision.unwrap_or(6)))
            }
            ("x", ..) => return Err("%x is given a fraction; round it".into()),
            _ => format!("%!{verb}({kind}={})", pad(cut(plain, kind, precision))),
        };
    }
    out += &format[end..];
    let extra = arguments.map(|it| plain(it, quote).map(|(kind, text)| format!("{kind}={text}")));
    match extra.collect::<Result<Vec<_>, _>>()?.join(", ") {
        extra if extra.is_empty() => Ok(out),
        extra => Ok(format!("{out}%!(EXTRA {extra})")),
    }
}

/// The type in which OPA hands a value to Go, and how `%v` shows it.
fn plain(value: &Value, quote: Quote) -> Result<(&'static str, String), String> {
    Ok(match (value, value.as_i64(), value.as_f64()) {
        (Value::String(text), ..) => ("string", text.to_string()),
        (_, Ok(whole), _) => ("int", whole.to_string()),
        (.., Ok(fraction)) if (1e-4..1e6).contains(&fraction.abs()) => {
            ("float64", fraction.to_string())
        }
        (Value::Number(_), ..) => return Err(format!("{value} is too small or large to show")),
        _ => ("string", source(value, quote)?),
    })
}

/// As it would be written in a policy.
fn source(value: &Value, quote: Quote) -> Result<String, String> {
    let (open, close) = match value {
        Value::String(_) => return quote(value),
        Value::Set(set) if set.is_empty() => return Ok("set()".into()),
        Value::Array(_) => ('[', ']'),
        Value::Set(_) | Value::Object(_) => ('{', '}'),
        _ => return Ok(value.to_string()),
    };
    let items = members(value).map(|(key, item)| match value {
        Value::Object(_) => Ok([source(&key, quote)?, source(item, quote)?].join(": ")),
        _ => source(item, quote),
    });
    let items = items.collect::<Result<Vec<_>, _>>()?.join(", ");
    Ok(format!("{open}{items}{close}"))
}

/// A precision is the most characters of a string, and the fewest digits of a whole number.
fn cut(text: String, kind: &str, precision: Option<usize>) -> String {
    match (precision, kind) {
        (None, _) => text,
        (Some(most), "string") => text.chars().take(most).collect(),
        (Some(0), _) if text == "0" => String::new(),
        (Some(fewest), _) => {
            let sign = usize::from(text.starts_with('-'));
            pad(text, "0", fewest + sign, true)
        }
    }
}

fn pad(text: String, flag: &str, width: usize, is_number: bool) -> String {
    match (flag, text.strip_prefix('-').filter(|_| is_number)) {
        ("-", _) => format!("{text:<width$}"),
        ("0", Some(digits)) => format!("-{digits:0>0$}", width.saturating_sub(1)),
        ("0", None) => format!("{text:0>width$}"),
        _ => format!("{text:>width$}"),
    }
}
