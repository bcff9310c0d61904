//! Finds out whether a rule can hold for an action, without knowing the rest of the input.

use std::collections::HashMap;

use regorus::Value;

use super::{Pattern, Program, Rule, Step, Term, member, members};

impl Program {
    /// False only if `entry` holds for no input that has this `action` and at most these `fields`.
    pub(in super::super) fn may_hold(&self, entry: &str, action: &str, fields: &[&str]) -> bool {
        let mut partial = PartialEval {
            rules: &self.rules,
            action: action.into(),
            fields: fields.iter().map(|&it| it.into()).collect(),
            seen: HashMap::new(),
        };
        let mut entries = self.entries.iter().filter(|it| it.0 == entry);
        entries.any(|(_, term)| match partial.term(term) {
            Some(Value::Undefined | Value::Bool(false)) => false,
            Some(set @ (Value::Set(_) | Value::Object(_))) => members(&set).next().is_some(),
            _ => true,
        })
    }
}

/// Each of its values is `None` unless it is the same for all of those inputs.
struct PartialEval<'a> {
    rules: &'a [Rule],
    action: Value,
    fields: Vec<Value>,
    seen: HashMap<usize, Option<Value>>,
}

impl PartialEval<'_> {
    fn rule(&mut self, id: usize) -> Option<Value> {
        if let Some(value) = self.seen.get(&id) {
            return value.clone();
        }
        let rule = &self.rules[id];
        let mut clauses = rule.definitions.iter().flatten();
        let is_idle = clauses.all(|it| it.query.steps.iter().any(|step| self.fails(step)));
        let value = is_idle.then(|| match (rule.shape.keys, rule.shape.is_set) {
            (0, false) => rule.default.clone().unwrap_or(Value::Undefined),
            (0, true) => Value::new_set(),
            _ => Value::new_object(),
        });
        self.seen.insert(id, value.clone());
        value
    }

    fn fails(&mut self, step: &Step) -> bool {
        match step {
            Step::Test(term) => {
                matches!(self.term(term), Some(Value::Undefined | Value::Bool(false)))
            }
            Step::Match(Pattern::Equal(left), right) => match (self.term(left), self.term(right)) {
                (Some(Value::Undefined), _) | (_, Some(Value::Undefined)) => true,
                (left, right) => left.zip(right).is_some_and(|(left, right)| left != right),
            },
            Step::Match(_, term) | Step::Each(_, term) | Step::Every(_, term, _) => {
                self.term(term) == Some(Value::Undefined)
            }
            Step::Not(_) | Step::With(..) => false,
        }
    }

    fn term(&mut self, term: &Term) -> Option<Value> {
        let operands = match term {
            Term::Constant(value) => return Some(value.clone()),
            Term::Undefined => return Some(Value::Undefined),
            Term::Rule(id) => return self.rule(*id),
            Term::Index(parts) => match &**parts {
                [Term::Input, Term::Constant(field)] if *field == "action".into() => {
                    return Some(self.action.clone());
                }
                [Term::Input, Term::Constant(field)] => {
                    return (!self.fields.contains(field)).then_some(Value::Undefined);
                }
                parts => &parts[..],
            },
            Term::Function(_, items) | Term::Builtin(_, items, _) | Term::Literal(_, items) => {
                items
            }
            _ => return None,
        };
        let values: Vec<_> = operands.iter().map(|it| self.term(it)).collect();
        if values.contains(&Some(Value::Undefined)) {
            return Some(Value::Undefined);
        }
        match (term, values.into_iter().collect::<Option<Vec<_>>>()) {
            (Term::Function(id, _), _) => self.rule(*id),
            (Term::Index(_), Some(parts)) => member(&parts[0], &parts[1]).cloned(),
            // Another function could take any time.
            (Term::Builtin(builtin, _, exprs), Some(values))
                if ["==", "!=", "in"].contains(&builtin.name) =>
            {
                builtin.call(&values, exprs).ok()?
            }
            _ => None,
        }
    }
}
