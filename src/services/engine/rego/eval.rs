//! Evaluates a [`Program`] for one input. An undefined value is `None`, and any failure ends it
//! all.

use std::{cell::OnceCell, collections::BTreeMap, time::SystemTime};

use regorus::Value;

use super::{Collection, Pattern, Program, Query, Result, Rule, Step, Term, member, members};
use crate::services::engine::{error, error_at};

/// Is called for each way in which some steps hold, until it answers that it has seen enough.
type Then<'a> = &'a mut dyn FnMut(&mut [Value]) -> Result<bool>;

/// Unwraps a term's value, or else returns what stands for nothing.
macro_rules! defined {
    ($found:expr) => {
        match $found? {
            Some(value) => value,
            None => return Ok(Default::default()),
        }
    };
}

impl Program {
    /// The value of each entry that has one.
    pub(in super::super) fn evaluate(&self, input: Value) -> Result<Vec<(&'static str, Value)>> {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let evaluator = Evaluator::new(&self.rules, input, since.as_nanos() as u64);
        let mut values = Vec::new();
        for (name, term) in &self.entries {
            values.extend(evaluator.term(term, &mut [])?.map(|value| (*name, value)));
        }
        Ok(values)
    }
}

struct Evaluator<'a> {
    rules: &'a [Rule],
    /// Of the rules that have been needed so far.
    values: Vec<OnceCell<Option<Value>>>,
    input: Value,
    now: u64,
}

impl<'a> Evaluator<'a> {
    fn new(rules: &'a [Rule], input: Value, now: u64) -> Self {
        Self {
            rules,
            values: vec![OnceCell::new(); rules.len()],
            input,
            now,
        }
    }

    fn rule(&self, rule: &Rule, arguments: &[Value]) -> Result<Option<Value>> {
        let empty = || match rule.shape.is_set {
            true => Value::new_set(),
            false => Value::Undefined,
        };
        let mut whole = match rule.shape.keys {
            0 => empty(),
            _ => Value::new_object(),
        };
        for definition in &rule.definitions {
            for clause in definition {
                let slots = &mut vec![Value::Undefined; clause.slots];
                let mut has_held = false;
                if self.all_match(clause.parameters.iter().zip(arguments), slots)? {
                    self.query(&clause.query, slots, |keys, value| {
                        has_held = true;
                        let place = descend(&mut whole, keys);
                        if *place == Value::Undefined {
                            *place = empty();
                        }
                        match place {
                            Value::Set(set) if rule.shape.is_set => {
                                regorus::Rc::make_mut(set).insert(value);
                            }
                            _ => settle(place, value, &clause.query)?,
                        }
                        Ok(rule.is_settled_by_one)
                    })?;
                }
                match has_held {
                    true if rule.is_settled_by_one => return Ok(Some(whole)),
                    true => break,
                    false => {}
                }
            }
        }
        Ok(match whole {
            Value::Undefined => rule.default.clone(),
            whole => Some(whole),
        })
    }

    fn query(
        &self,
        query: &Query,
        slots: &mut [Value],
        mut give: impl FnMut(Vec<Value>, Value) -> Result<bool>,
    ) -> Result<bool> {
        self.steps(&query.steps, slots, &mut |slots| {
            let mut keys = defined!(self.terms(&query.head, slots));
            keys.pop().map_or(Ok(false), |value| give(keys, value))
        })
    }

    /// Whether `then` has seen enough.
    fn steps(&self, mut steps: &[Step], slots: &mut [Value], then: Then) -> Result<bool> {
        while let [step, rest @ ..] = steps {
            steps = rest;
            let holds = match step {
                Step::Test(term) => defined!(self.term(term, slots)) != Value::Bool(false),
                Step::Match(pattern, term) => {
                    let value = defined!(self.term(term, slots));
                    self.matches(pattern, &value, slots)?
                }
                Step::Not(step) => !self.holds(std::slice::from_ref(step), slots)?,
                Step::Every(patterns, domain, body) => {
                    let domain = defined!(self.term(domain, slots));
                    for (key, value) in members(&domain) {
                        self.all_match(patterns.iter().zip([&key, value]), slots)?;
                        if !self.holds(body, slots)? {
                            return Ok(false);
                        }
                    }
                    matches!(domain, Value::Array(_) | Value::Set(_) | Value::Object(_))
                }
                Step::Each(patterns, collection) => {
                    let collection = defined!(self.term(collection, slots));
                    for (key, value) in members(&collection) {
                        if self.all_match(patterns.iter().zip([&key, value]), slots)?
                            && self.steps(rest, slots, then)?
                        {
                            return Ok(true);
                        }
                    }
                    false
                }
                Step::With(changes, inner) => {
                    let mut input = self.input.clone();
                    for (path, term) in changes {
                        *descend(&mut input, path.clone()) = defined!(self.term(term, slots));
                    }
                    let changed = Evaluator::new(self.rules, input, self.now);
                    return changed.steps(inner, slots, &mut |slots| self.steps(rest, slots, then));
                }
            };
            if !holds {
                return Ok(false);
            }
        }
        then(slots)
    }

    fn holds(&self, steps: &[Step], slots: &mut [Value]) -> Result<bool> {
        self.steps(steps, slots, &mut |_| Ok(true))
    }

    fn matches(&self, pattern: &Pattern, value: &Value, slots: &mut [Value]) -> Result<bool> {
        Ok(match (pattern, value) {
            (Pattern::Any, _) => true,
            (Pattern::Bind(slot), _) => {
                slots[*slot] = value.clone();
                true
            }
            (Pattern::Equal(term), _) => defined!(self.term(term, slots)) == *value,
            (Pattern::Array(patterns), Value::Array(items)) if patterns.len() == items.len() => {
                self.all_match(patterns.iter().zip(items.iter()), slots)?
            }
            (Pattern::Object(fields), Value::Object(map)) if fields.len() == map.len() => {
                for (key, pattern) in fields {
                    match map.get(&defined!(self.term(key, slots))) {
                        Some(value) if self.matches(pattern, value, slots)? => {}
                        _ => return Ok(false),
                    }
                }
                true
            }
            _ => false,
        })
    }

    fn all_match<'p>(
        &self,
        pairs: impl Iterator<Item = (&'p Pattern, &'p Value)>,
        slots: &mut [Value],
    ) -> Result<bool> {
        for (pattern, value) in pairs {
            if !self.matches(pattern, value, slots)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn terms(&self, terms: &[Term], slots: &mut [Value]) -> Result<Option<Vec<Value>>> {
        let mut values = Vec::with_capacity(terms.len());
        for term in terms {
            values.push(defined!(self.term(term, slots)));
        }
        Ok(Some(values))
    }

    fn term(&self, term: &Term, slots: &mut [Value]) -> Result<Option<Value>> {
        Ok(match term {
            Term::Constant(value) => Some(value.clone()),
            Term::Undefined => None,
            Term::Input => Some(self.input.clone()),
            Term::Now => Some(self.now.into()),
            Term::Slot(slot) => Some(slots[*slot].clone()),
            Term::Rule(id) => match self.values[*id].get() {
                Some(value) => value.clone(),
                None => {
                    let value = self.rule(&self.rules[*id], &[])?;
                    self.values[*id].get_or_init(|| value).clone()
                }
            },
            Term::Tree(branches) => {
                let mut map = BTreeMap::new();
                for (name, branch) in branches {
                    map.extend(self.term(branch, slots)?.map(|value| (name.clone(), value)));
                }
                Some(map.into())
            }
            Term::Index(parts) => {
                let key = defined!(self.term(&parts[1], slots));
                member(&defined!(self.term(&parts[0], slots)), &key).cloned()
            }
            Term::Literal(Collection::Object, items) => {
                let items = defined!(self.terms(items, slots));
                let object = Collection::Object.of(items.clone());
                // Which of the two OPA keeps depends on how it has sorted the keys.
                if (items.chunks(2)).any(|pair| member(&object, &pair[0]) != Some(&pair[1])) {
                    return Err(error("an object is given two values for one key"));
                }
                Some(object)
            }
            Term::Literal(kind, items) => self.terms(items, slots)?.map(|items| kind.of(items)),
            Term::Comprehension(Collection::Object, query) => {
                let mut map = Value::new_object();
                self.query(query, slots, |key, value| {
                    settle(descend(&mut map, key), value, query).map(|()| false)
                })?;
                Some(map)
            }
            Term::Comprehension(kind, query) => {
                let mut items = Vec::new();
                self.query(query, slots, |_, value| {
                    items.push(value);
                    Ok(false)
                })?;
                Some(kind.of(items))
            }
            Term::Function(id, arguments) => {
                self.rule(&self.rules[*id], &defined!(self.terms(arguments, slots)))?
            }
            Term::Builtin(builtin, arguments, exprs) => {
                builtin.call(&defined!(self.terms(arguments, slots)), exprs)?
            }
        })
    }
}

/// The place at the end of the keys, where objects are made as needed. A new one is undefined.
fn descend(mut place: &mut Value, keys: Vec<Value>) -> &mut Value {
    for key in keys {
        if !matches!(place, Value::Object(_)) {
            *place = Value::new_object();
        }
        let Value::Object(map) = place else {
            unreachable!()
        };
        place = regorus::Rc::make_mut(map).get_or_insert_with(key, || Value::Undefined);
    }
    place
}

fn settle(place: &mut Value, value: Value, query: &Query) -> Result<()> {
    if *place != Value::Undefined && *place != value {
        let message = format!("this gives two values at once, {place} and {value}");
        return Err(error_at(&query.span, message));
    }
    *place = value;
    Ok(())
}
