//! Turns a body into steps, the way OPA's compiler does. What is undefined where follows from that:
//! nested calls, and the arguments of any call, are worked out before their statement, and so
//! outside of its `not`. A statement waits until others have bound the variables that it needs.

mod variables;

use std::collections::HashMap;

use regorus::{
    Value,
    unstable::{self as ast, Expr, Literal, LiteralStmt, Ref, Span},
};

use self::variables::{Scope, targets};
use super::{
    Clause, Collection, Pattern, Query, Result, Step, Term,
    builtins::Builtin,
    rules::{Names, Uses},
};
use crate::services::engine::{
    error_at,
    syntax::{comprehension, operands, operator, path, start},
};

/// A key or a value in a head, or a key in a reference.
#[derive(Clone)]
pub(super) enum Part<'a> {
    Expr(&'a Ref<Expr>),
    Value(Value),
}

impl<'a> Part<'a> {
    /// A reference's last key, and what comes before it.
    pub(super) fn split(expr: &'a Expr) -> Option<(&'a Ref<Expr>, Self)> {
        match expr {
            Expr::RefDot { refr, field, .. } => Some((refr, Self::Value(field.1.clone()))),
            Expr::RefBrack { refr, index, .. } => Some((refr, Self::Expr(index))),
            _ => None,
        }
    }

    fn expr(&self) -> Option<&'a Ref<Expr>> {
        match self {
            Self::Expr(expr) => Some(expr),
            Self::Value(_) => None,
        }
    }
}

/// The work on one clause.
pub(super) struct Lowering<'a, 'b> {
    names: &'b Names<'a>,
    uses: &'b mut Uses<'a>,
    scopes: Vec<Scope<'a>>,
    /// For each slot, whether the steps so far give it a value.
    bound: Vec<bool>,
    /// The calls and loops whose values earlier steps have put in a slot.
    hoisted: HashMap<*const Expr, usize>,
    steps: Vec<Step>,
}

impl<'a, 'b> Lowering<'a, 'b> {
    pub(super) fn new(names: &'b Names<'a>, uses: &'b mut Uses<'a>) -> Self {
        Self {
            names,
            uses,
            scopes: vec![Scope::default()],
            bound: Vec::new(),
            hoisted: HashMap::new(),
            steps: Vec::new(),
        }
    }

    pub(super) fn clause(
        mut self,
        span: &Span,
        parameters: &'a [Ref<Expr>],
        body: Option<&'a ast::Query>,
        head: &[Part<'a>],
    ) -> Result<Clause> {
        self.declare(parameters.iter().flat_map(|it| targets(it)), 0)?;
        let parameters = parameters.iter().map(|it| self.pattern(it));
        let parameters = parameters.collect::<Result<_>>()?;
        let mut query = self.query(span, body.map_or(&[], |body| &body.stmts), head)?;
        query.steps.sort_by_key(|step| !is_guard(step));
        Ok(Clause {
            parameters,
            query,
            slots: self.bound.len(),
        })
    }

    fn query(&mut self, span: &Span, body: &'a [LiteralStmt], head: &[Part<'a>]) -> Result<Query> {
        let exprs: Vec<_> = head.iter().filter_map(Part::expr).collect();
        self.name_variables(body, &exprs)?;
        let mut waiting: Vec<_> = body.iter().enumerate().collect();
        while !waiting.is_empty() {
            let (before, mut problem) = (waiting.len(), None);
            waiting.retain(|&(index, statement)| {
                let (bound, steps) = (self.bound.clone(), self.steps.len());
                self.scope().position = 2 * index;
                let Err(failure) = self.statement(statement) else {
                    return false;
                };
                problem.get_or_insert(failure);
                self.bound = bound;
                self.steps.truncate(steps);
                true
            });
            if let Some(problem) = problem.filter(|_| waiting.len() == before) {
                return Err(problem);
            }
        }
        self.scope().position = usize::MAX;
        self.hoist(&exprs)?;
        Ok(Query {
            head: head.iter().map(|it| self.part(it)).collect::<Result<_>>()?,
            steps: std::mem::take(&mut self.steps),
            span: span.clone(),
        })
    }

    /// Does the work on a comprehension or an `every`, which can bind only its own variables.
    fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::take(&mut self.steps);
        self.scopes.push(Scope::default());
        let result = work(self);
        self.scopes.pop();
        self.steps = outer;
        result
    }

    fn statement(&mut self, statement: &'a LiteralStmt) -> Result<()> {
        let mut changes = Vec::new();
        for with in &statement.with_mods {
            let target = path(&with.refr).and_then(|names| self.absolute(&names));
            let Some(["input", keys @ ..]) = target.as_deref() else {
                let message = "the embedded engine's `with` only replaces input; use an OPA server";
                return Err(error_at(&with.span, message));
            };
            self.hoist(&[&with.r#as])?;
            let keys = keys.iter().map(|&key| key.into()).collect();
            changes.push((keys, self.term(&with.r#as)?));
        }
        let first = self.steps.len();
        self.literal(&statement.literal)?;
        if !changes.is_empty() {
            let inner = self.steps.split_off(first);
            self.steps.push(Step::With(changes, inner));
        }
        Ok(())
    }

    fn literal(&mut self, literal: &'a Literal) -> Result<()> {
        let step = match literal {
            Literal::SomeVars { .. } => return Ok(()),
            Literal::Expr { expr, .. } if is_print(expr) => return Ok(()),
            Literal::Expr { expr, .. } => return self.assertion(expr),
            // OPA may take a body of just this for one that holds.
            Literal::NotExpr { expr, .. } if expr.span().text() == "true" => {
                return Err(error_at(expr.span(), "write `not true` as `false`"));
            }
            Literal::NotExpr { expr, .. } => Step::Not(Box::new(self.negated(expr)?)),
            Literal::SomeIn {
                key,
                value,
                collection,
                ..
            } => {
                self.hoist(&[collection])?;
                let collection = self.term(collection)?;
                self.scope().position += 1;
                let key = match key {
                    Some(key) => self.pattern(key)?,
                    None => Pattern::Any,
                };
                Step::Each([key, self.pattern(value)?], collection)
            }
            Literal::Every {
                span,
                key,
                value,
                domain,
                query,
            } => {
                self.hoist(&[domain])?;
                let domain = self.term(domain)?;
                self.nested(|this| {
                    this.declare(key.iter().chain([value]), 0)?;
                    let patterns = [key.as_ref(), Some(value)].map(|name| this.bind(name));
                    let body = this.query(span, &query.stmts, &[])?.steps;
                    Ok(Step::Every(patterns, domain, body))
                })?
            }
        };
        self.steps.push(step);
        Ok(())
    }

    fn assertion(&mut self, expr: &'a Ref<Expr>) -> Result<()> {
        self.hoist(&operands(expr))?;
        let step = match (operator(expr), &operands(expr)[..]) {
            (":=", &[left, right]) => {
                let value = self.term(right)?;
                self.scope().position += 1;
                Step::Match(self.pattern(left)?, value)
            }
            ("=", &[left, right]) => return self.unify(left, right),
            _ if is_call(expr) => match self.call(expr, true)? {
                (call, Some(output)) => match self.pattern(output)? {
                    Pattern::Equal(term) => result(Pattern::Equal(self.store(term)), call),
                    pattern => result(pattern, call),
                },
                (call, None) => Step::Test(call),
            },
            _ => {
                self.hoist_loops(expr)?;
                Step::Test(self.term(expr)?)
            }
        };
        self.steps.push(step);
        Ok(())
    }

    fn unify(&mut self, left: &'a Ref<Expr>, right: &'a Ref<Expr>) -> Result<()> {
        let (pattern, value) = match (&**left, &**right) {
            _ if !self.is_open(right) => (left, right),
            (Expr::Array { items: left, .. }, Expr::Array { items: right, .. })
                if left.len() == right.len() =>
            {
                return (left.iter().zip(right)).try_for_each(|pair| self.unify(pair.0, pair.1));
            }
            _ => (right, left),
        };
        let value = self.term(value)?;
        let step = Step::Match(self.pattern(pattern)?, value);
        self.steps.push(step);
        Ok(())
    }

    /// The part of a negated expression that stays inside the `not`.
    fn negated(&mut self, expr: &'a Ref<Expr>) -> Result<Step> {
        (operands(expr).into_iter()).try_for_each(|it| self.hoist_calls(it))?;
        let mut side = |expr| self.term(expr).map(|term| self.keep_reference(term));
        Ok(match (operator(expr), &operands(expr)[..]) {
            ("=" | "==", &[left, right]) => Step::Match(Pattern::Equal(side(left)?), side(right)?),
            _ if is_call(expr) => {
                let (mut call, output) = self.call(expr, true)?;
                if let Term::Function(_, arguments) | Term::Builtin(_, arguments, _) = &mut call {
                    *arguments = arguments.drain(..).map(|it| self.store(it)).collect();
                }
                match output.map(|it| self.term(it)).transpose()? {
                    Some(output) => result(Pattern::Equal(self.store(output)), call),
                    None => Step::Test(call),
                }
            }
            _ => {
                self.hoisted.remove(&raw(expr));
                Step::Test(self.term(expr).map(|term| self.keep_reference(term))?)
            }
        })
    }

    /// Leaves a reference where it is, but not its keys, nor anything else.
    fn keep_reference(&mut self, term: Term) -> Term {
        match term {
            Term::Index(parts) => {
                let [collection, key] = *parts;
                Term::Index(Box::new([self.keep_reference(collection), self.store(key)]))
            }
            Term::Literal(..) | Term::Comprehension(..) => self.store(term),
            _ => term,
        }
    }

    fn store(&mut self, term: Term) -> Term {
        if let Term::Constant(_) | Term::Slot(_) = term {
            return term;
        }
        let slot = self.slot(true);
        self.steps.push(Step::Match(Pattern::Bind(slot), term));
        Term::Slot(slot)
    }

    fn hoist(&mut self, exprs: &[&'a Ref<Expr>]) -> Result<()> {
        exprs.iter().try_for_each(|it| self.hoist_calls(it))?;
        exprs.iter().try_for_each(|it| self.hoist_loops(it))
    }

    fn hoist_calls(&mut self, expr: &'a Ref<Expr>) -> Result<()> {
        self.hoisted.remove(&raw(expr));
        let operands = operands(expr);
        operands.iter().try_for_each(|it| self.hoist_calls(it))?;
        if is_call(expr) {
            operands.iter().try_for_each(|it| self.hoist_loops(it))?;
            let (call, _) = self.call(expr, false)?;
            let slot = self.slot(true);
            self.steps.push(Step::Match(Pattern::Bind(slot), call));
            self.hoisted.insert(raw(expr), slot);
        }
        Ok(())
    }

    /// A key with an unbound variable, as in `input.argv[i]`, takes each value in turn.
    fn hoist_loops(&mut self, expr: &'a Ref<Expr>) -> Result<()> {
        if self.hoisted.contains_key(&raw(expr)) {
            return Ok(());
        }
        (operands(expr).into_iter()).try_for_each(|it| self.hoist_loops(it))?;
        if let Expr::RefBrack { refr, index, .. } = &**expr
            && self.is_open(index)
        {
            let (collection, slot) = (self.term(refr)?, self.slot(true));
            let patterns = [self.pattern(index)?, Pattern::Bind(slot)];
            self.steps.push(Step::Each(patterns, collection));
            self.hoisted.insert(raw(expr), slot);
        }
        Ok(())
    }

    /// A call that is a statement of its own may have one more argument, which takes the result.
    fn call(
        &mut self,
        expr: &'a Ref<Expr>,
        is_statement: bool,
    ) -> Result<(Term, Option<&'a Ref<Expr>>)> {
        let (mut arguments, span) = (operands(expr), start(expr));
        let names = match &**expr {
            Expr::Call { fcn, .. } => path(fcn).unwrap_or_default(),
            _ => vec![operator(expr)],
        };
        let name = names.join(".");
        let (function, builtin) = (self.names.function(&names), Builtin::named(&name));
        let refuse = |message: String| Err(error_at(span, message));
        let count = match (function, builtin) {
            (Some(_), Some(_)) => return refuse(format!("{name} is built in; rename the rule")),
            (Some((_, count)), None) => count,
            (None, Some(builtin)) => builtin.takes.len(),
            (None, None) if name == "/" => {
                return refuse("OPA's quotients have other digits; multiply the other side".into());
            }
            (None, None) => {
                return refuse(format!(
                    "the embedded engine has no function {name}; check the name, or use an OPA server"
                ));
            }
        };
        let output =
            (is_statement && arguments.len() == count + 1).then(|| arguments.remove(count));
        let given = arguments.len();
        if given != count {
            return refuse(format!("{name} takes {count} arguments, not {given}"));
        } else if name == "walk" && output.is_none() {
            return refuse("write this as a statement: walk(value, [path, node])".into());
        }
        let terms = (arguments.iter().map(|it| self.term(it))).collect::<Result<_>>()?;
        self.uses.extend(function.map(|(id, _)| (id, span)));
        let call = match (function, builtin) {
            (Some((id, _)), _) => Term::Function(id, terms),
            (_, Some(builtin)) if count > 0 => {
                Term::Builtin(builtin, terms, arguments.into_iter().cloned().collect())
            }
            _ => Term::Now,
        };
        Ok((call, output))
    }

    fn part(&mut self, part: &Part<'a>) -> Result<Term> {
        match part {
            Part::Expr(expr) => self.term(expr),
            Part::Value(value) => Ok(Term::Constant(value.clone())),
        }
    }

    fn term(&mut self, expr: &'a Ref<Expr>) -> Result<Term> {
        if let Some(&slot) = self.hoisted.get(&raw(expr)) {
            return Ok(Term::Slot(slot));
        } else if let Some(names) = path(expr).and_then(|names| self.absolute(&names)) {
            return self.names.term(&names, start(expr), self.uses);
        } else if let Some((collection, key)) = Part::split(expr) {
            let parts = [self.term(collection)?, self.part(&key)?];
            return Ok(Term::Index(parts.into()));
        }
        let kind = match &**expr {
            Expr::Number { span, value, .. } => return number(span, value),
            Expr::String { value, .. }
            | Expr::RawString { value, .. }
            | Expr::Bool { value, .. }
            | Expr::Null { value, .. } => return Ok(Term::Constant(value.clone())),
            Expr::Var { span, .. } => {
                let slot = self.variable(span.text()).filter(|&slot| self.bound[slot]);
                let message = "is unbound; give it a value in a statement that has no `not`";
                let unbound = || error_at(span, format!("`{}` {message}", span.text()));
                return slot.map(Term::Slot).ok_or_else(unbound);
            }
            Expr::Array { .. } | Expr::ArrayCompr { .. } => Collection::Array,
            Expr::Set { .. } | Expr::SetCompr { .. } => Collection::Set,
            Expr::Object { .. } | Expr::ObjectCompr { .. } => Collection::Object,
            Expr::UnaryExpr { span, .. } => return Err(error_at(span, "write -x as (0 - x)")),
            _ => {
                let message = "an assignment can't be negated; use `==`";
                return Err(error_at(expr.span(), message));
            }
        };
        self.collection(kind, expr)
    }

    fn collection(&mut self, kind: Collection, expr: &'a Expr) -> Result<Term> {
        if let Some((head, query)) = comprehension(expr) {
            let head: Vec<_> = head.into_iter().map(Part::Expr).collect();
            let query = self.nested(|this| this.query(expr.span(), &query.stmts, &head))?;
            return Ok(Term::Comprehension(kind, Box::new(query)));
        }
        let items = operands(expr).into_iter().map(|it| self.term(it));
        let items = items.collect::<Result<Vec<_>>>()?;
        let values = items.iter().map(|item| match item {
            Term::Constant(value) => Some(value.clone()),
            _ => None,
        });
        Ok(match values.collect() {
            Some(values) => Term::Constant(kind.of(values)),
            None => Term::Literal(kind, items),
        })
    }

    fn pattern(&mut self, expr: &'a Ref<Expr>) -> Result<Pattern> {
        Ok(match &**expr {
            _ if !self.is_open(expr) => Pattern::Equal(self.term(expr)?),
            Expr::Array { items, .. } => {
                let items = items.iter().map(|it| self.pattern(it));
                Pattern::Array(items.collect::<Result<_>>()?)
            }
            Expr::Object { fields, .. } => {
                let fields = fields.iter();
                let fields = fields.map(|(_, key, it)| Ok((self.term(key)?, self.pattern(it)?)));
                Pattern::Object(fields.collect::<Result<_>>()?)
            }
            _ => self.bind(Some(expr.span())),
        })
    }
}

/// OPA keeps a number's spelling, and `1.0` is not `1` to it everywhere.
fn number(span: &Span, value: &Value) -> Result<Term> {
    let plain = match (value.as_i64(), value.as_f64()) {
        (Ok(whole), _) => whole.to_string(),
        (_, Ok(fraction)) if fraction.fract() != 0.0 => fraction.to_string(),
        _ => {
            let message = "this number needs over 64 bits; use an OPA server";
            return Err(error_at(span, message));
        }
    };
    match plain == span.text() {
        true => Ok(Term::Constant(value.clone())),
        false => Err(error_at(span, format!("write this number as {plain}"))),
    }
}

/// Compares a field of the input with a constant. OPA's index does that first, wherever it stands,
/// so a function that would fail for other inputs is never called.
fn is_guard(step: &Step) -> bool {
    fn is_field(term: &Term) -> bool {
        matches!(term, Term::Index(parts) if matches!(&parts[1], Term::Constant(_))
            && (matches!(parts[0], Term::Input) || is_field(&parts[0])))
    }
    let [left, right] = match step {
        Step::Match(Pattern::Equal(left), right) => [left, right],
        Step::Test(Term::Builtin(builtin, sides, _)) => match (builtin.name, &sides[..]) {
            ("==", [left, right]) => [left, right],
            ("in", [field, Term::Constant(Value::Set(_) | Value::Array(_))]) => {
                return is_field(field);
            }
            _ => return false,
        },
        _ => return false,
    };
    match [left, right] {
        [field, Term::Constant(value)] | [Term::Constant(value), field] => {
            is_field(field) && matches!(value, Value::String(_) | Value::Number(_) | Value::Bool(_))
        }
        _ => false,
    }
}

fn is_call(expr: &Expr) -> bool {
    matches!(expr, Expr::Call { .. }) || !matches!(operator(expr), "" | "=" | ":=")
}

fn is_print(expr: &Expr) -> bool {
    matches!(expr, Expr::Call { fcn, .. } if path(fcn).is_some_and(|names| names == ["print"]))
}

/// Matches a call's last argument with its result, or with each of those that `walk` has.
fn result(output: Pattern, call: Term) -> Step {
    match &call {
        Term::Builtin(builtin, ..) if builtin.name == "walk" => {
            Step::Each([Pattern::Any, output], call)
        }
        _ => Step::Match(output, call),
    }
}

fn raw(expr: &Expr) -> *const Expr {
    expr
}
