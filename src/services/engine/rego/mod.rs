//! Rego as OPA means it. regorus parses a policy and supplies values and most built-in functions.
//! Its interpreter is not used: it differs from OPA wherever something is undefined.
//!
//! A module becomes a [`Program`], in which the order of each body and the place where each
//! variable is bound are settled. What could not be evaluated as OPA would is an error at that
//! point.

mod body;
mod builtins;
mod constants;
mod eval;
mod functions;
mod glob;
mod net;
mod partial;
mod regex;
mod rules;
mod sprintf;

use std::cmp::Ordering;

use regorus::{
    Value,
    unstable::{Expr, Ref, Span},
};

use self::builtins::Builtin;
use crate::policy::engine::wire::Problem;

type Result<T, E = Problem> = std::result::Result<T, E>;

pub(super) struct Program {
    rules: Vec<Rule>,
    /// The rules that were asked for, by name.
    entries: Vec<(&'static str, Term)>,
}

/// All that is defined under one name.
struct Rule {
    shape: Shape,
    /// Each definition is a clause, followed by those of its `else`.
    definitions: Vec<Vec<Clause>>,
    default: Option<Value>,
    /// All clauses give the same constant, so the first that holds is enough.
    is_settled_by_one: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    parameters: usize,
    /// How many levels of objects lie above the values.
    keys: usize,
    is_set: bool,
}

struct Clause {
    parameters: Vec<Pattern>,
    query: Query,
    /// How many variables it has, with those of its comprehensions.
    slots: usize,
}

/// Gives the values of `head` for each way in which all steps hold.
struct Query {
    steps: Vec<Step>,
    /// Any keys, and then the value.
    head: Vec<Term>,
    span: Span,
}

enum Step {
    /// Holds unless the term is undefined or false.
    Test(Term),
    Match(Pattern, Term),
    /// Holds once for each key and value of the collection that match.
    Each([Pattern; 2], Term),
    Every([Pattern; 2], Term, Vec<Step>),
    Not(Box<Step>),
    /// Takes the steps with these paths of the input replaced.
    With(Vec<(Vec<Value>, Term)>, Vec<Step>),
}

enum Pattern {
    Any,
    Bind(usize),
    Equal(Term),
    Array(Vec<Pattern>),
    Object(Vec<(Term, Pattern)>),
}

/// Has one value or none, and binds nothing.
enum Term {
    Constant(Value),
    Undefined,
    Input,
    Now,
    Slot(usize),
    Rule(usize),
    /// The object that rules such as `limits.ports` and `limits.hosts` make up.
    Tree(Vec<(Value, Term)>),
    Index(Box<[Term; 2]>),
    /// An object's keys and values take turns.
    Literal(Collection, Vec<Term>),
    Comprehension(Collection, Box<Query>),
    Function(usize, Vec<Term>),
    /// The expressions are only there to place errors, one for each argument.
    Builtin(&'static Builtin, Vec<Term>, Vec<Ref<Expr>>),
}

#[derive(Clone, Copy)]
enum Collection {
    Array,
    Set,
    Object,
}

impl Collection {
    fn of(self, items: Vec<Value>) -> Value {
        use std::collections::{BTreeMap, BTreeSet};
        match self {
            Self::Array => items.into(),
            Self::Set => BTreeSet::from_iter(items).into(),
            Self::Object => {
                let pair = |pair: &[Value]| (pair[0].clone(), pair[1].clone());
                BTreeMap::from_iter(items.chunks(2).map(pair)).into()
            }
        }
    }
}

/// A collection's keys and values, in order. Anything else has none.
fn members(collection: &Value) -> Box<dyn Iterator<Item = (Value, &Value)> + '_> {
    match collection {
        Value::Array(items) => Box::new((0_usize..).map(Value::from).zip(items.iter())),
        Value::Set(items) => {
            let mut items: Vec<_> = items.iter_sorted().collect();
            items.sort_by(|left, right| order(left, right));
            Box::new(items.into_iter().map(|it| (it.clone(), it)))
        }
        Value::Object(map) => Box::new(map.iter_sorted().map(|(key, it)| (key.clone(), it))),
        _ => Box::new(std::iter::empty()),
    }
}

/// OPA puts objects before sets, and regorus after them.
fn order(left: &Value, right: &Value) -> Ordering {
    match (left, right) {
        (Value::Set(_), Value::Object(_)) | (Value::Object(_), Value::Set(_)) => right.cmp(left),
        (Value::Array(_), Value::Array(_))
        | (Value::Set(_), Value::Set(_))
        | (Value::Object(_), Value::Object(_)) => (members(left).zip(members(right)))
            .map(|(left, right)| order(&left.0, &right.0).then_with(|| order(left.1, right.1)))
            .find(|it| it.is_ne())
            .unwrap_or_else(|| members(left).count().cmp(&members(right).count())),
        _ => left.cmp(right),
    }
}

fn member<'a>(collection: &'a Value, key: &Value) -> Option<&'a Value> {
    match (collection, key) {
        (Value::Array(items), Value::Number(index)) => items.get(index.as_u64()?.try_into().ok()?),
        (Value::Set(items), _) => items.get(key),
        (Value::Object(map), _) => map.get(key),
        _ => None,
    }
}
