//! Follows a policy's constants through variables, rules and functions to the built-in functions,
//! so that a pattern, a format or a number which one of them would refuse is found at load.

use std::collections::{BTreeSet, HashMap};

use regorus::Value;

use super::{Pattern, Query, Rule, Step, Term, member, members};
use crate::policy::engine::wire::Problem;

/// Values that a term may have. Those that depend on the input are left out.
type Known = BTreeSet<Value>;
type Slots = HashMap<usize, Known>;

pub(super) fn check(rules: &[Rule]) -> Vec<Problem> {
    let mut search = Search {
        rules,
        seen: Default::default(),
        problems: BTreeSet::new(),
    };
    (0..rules.len()).for_each(|id| drop(search.rule(id, Vec::new())));
    search.problems.into_iter().collect()
}

struct Search<'a> {
    rules: &'a [Rule],
    seen: std::collections::BTreeMap<(usize, Vec<Known>), Known>,
    problems: BTreeSet<Problem>,
}

impl Search<'_> {
    fn rule(&mut self, id: usize, arguments: Vec<Known>) -> Known {
        let (rule, call) = (&self.rules[id], (id, arguments));
        if let Some(known) = self.seen.get(&call) {
            return known.clone();
        }
        let mut known = Known::from_iter(rule.default.clone());
        for clause in rule.definitions.iter().flatten() {
            let mut slots = Slots::new();
            for (pattern, values) in clause.parameters.iter().zip(&call.1) {
                self.bind(pattern, values.clone(), &mut slots);
            }
            known.extend(self.query(&clause.query, &mut slots));
        }
        if rule.shape.keys > 0 {
            known.clear();
        } else if rule.shape.is_set {
            known = [known.into()].into();
        }
        self.seen.insert(call, known.clone());
        known
    }

    fn query(&mut self, query: &Query, slots: &mut Slots) -> Known {
        query.steps.iter().for_each(|step| self.step(step, slots));
        self.terms(&query.head, slots).pop().unwrap_or_default()
    }

    fn step(&mut self, step: &Step, slots: &mut Slots) {
        match step {
            Step::Test(term) => drop(self.term(term, slots)),
            Step::Match(pattern, term) => {
                let known = self.term(term, slots);
                self.bind(pattern, known, slots);
            }
            Step::Each([key, value], term) | Step::Every([key, value], term, _) => {
                let known = self.term(term, slots);
                let pairs = known.iter().flat_map(members);
                let (keys, values) = pairs.map(|(key, value)| (key, value.clone())).unzip();
                self.bind(key, keys, slots);
                self.bind(value, values, slots);
            }
            Step::Not(step) => self.step(step, slots),
            Step::With(changes, _) => changes.iter().for_each(|it| drop(self.term(&it.1, slots))),
        }
        if let Step::Every(.., inner) | Step::With(_, inner) = step {
            inner.iter().for_each(|step| self.step(step, slots));
        }
    }

    fn bind(&mut self, pattern: &Pattern, known: Known, slots: &mut Slots) {
        match pattern {
            Pattern::Any => {}
            Pattern::Bind(slot) => drop(slots.insert(*slot, known)),
            Pattern::Equal(term) => drop(self.term(term, slots)),
            Pattern::Array(patterns) => {
                for (index, pattern) in patterns.iter().enumerate() {
                    self.bind(pattern, indexed(&known, &[index.into()].into()), slots);
                }
            }
            Pattern::Object(fields) => {
                for (key, pattern) in fields {
                    let values = indexed(&known, &self.term(key, slots));
                    self.bind(pattern, values, slots);
                }
            }
        }
    }

    fn terms(&mut self, terms: &[Term], slots: &mut Slots) -> Vec<Known> {
        terms.iter().map(|term| self.term(term, slots)).collect()
    }

    fn term(&mut self, term: &Term, slots: &mut Slots) -> Known {
        match term {
            Term::Constant(value) => return [value.clone()].into(),
            Term::Slot(slot) => return slots.get(slot).cloned().unwrap_or_default(),
            Term::Rule(id) => return self.rule(*id, Vec::new()),
            Term::Index(parts) => {
                let parts = self.terms(&parts[..], slots);
                return indexed(&parts[0], &parts[1]);
            }
            Term::Function(id, arguments) => {
                let arguments = self.terms(arguments, slots);
                return self.rule(*id, arguments);
            }
            Term::Builtin(builtin, arguments, exprs) => {
                let arguments = self.terms(arguments, slots);
                self.problems.extend(builtin.check(&arguments, exprs).err());
            }
            Term::Literal(_, items) => drop(self.terms(items, slots)),
            Term::Comprehension(_, query) => drop(self.query(query, slots)),
            Term::Undefined | Term::Input | Term::Now | Term::Tree(_) => {}
        }
        Known::new()
    }
}

/// Any member may be meant by a key that is not known.
fn indexed(collections: &Known, keys: &Known) -> Known {
    let all = collections.iter();
    if keys.is_empty() {
        return all.flat_map(members).map(|it| it.1.clone()).collect();
    }
    let found = all.flat_map(|collection| keys.iter().filter_map(|key| member(collection, key)));
    found.cloned().collect()
}
