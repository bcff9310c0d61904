//! Finds the way around a parsed policy.

use regorus::unstable::{Expr, Literal, Module, Query, Ref, Rule, RuleHead, Span};

pub(super) const PACKAGE: [&str; 2] = ["agent", "sandbox"];

/// The names in a reference such as `input.sandbox["id"]`, if all of them are spelled out.
pub(super) fn path(expr: &Expr) -> Option<Vec<&str>> {
    let (mut names, mut expr) = (Vec::new(), expr);
    loop {
        let (name, rest) = match expr {
            Expr::Var { span, .. } => {
                names.push(span.text());
                names.reverse();
                return Some(names);
            }
            Expr::RefDot { refr, field, .. } => (field.0.text(), refr),
            Expr::RefBrack { refr, index, .. } => (string(index)?, refr),
            _ => return None,
        };
        names.push(name);
        expr = rest;
    }
}

pub(super) fn string(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::String { value, .. } | Expr::RawString { value, .. } => {
            value.as_string().ok().map(AsRef::as_ref)
        }
        _ => None,
    }
}

/// regorus places a reference at its last dot.
pub(super) fn start(mut expr: &Expr) -> &Span {
    while let Expr::RefDot { refr, .. }
    | Expr::RefBrack { refr, .. }
    | Expr::Call { fcn: refr, .. } = expr
    {
        expr = refr;
    }
    expr.span()
}

pub(super) fn head(rule: &Rule) -> &Expr {
    match rule {
        Rule::Default { refr, .. } => refr,
        Rule::Spec { head, .. } => match head {
            RuleHead::Compr { refr, .. }
            | RuleHead::Set { refr, .. }
            | RuleHead::Func { refr, .. } => refr,
        },
    }
}

/// The first name in a rule's head.
pub(super) fn root(rule: &Rule) -> &str {
    let mut expr = head(rule);
    while let Expr::RefDot { refr, .. } | Expr::RefBrack { refr, .. } = expr {
        expr = refr;
    }
    expr.span().text()
}

pub(super) fn is_function(rule: &Rule) -> bool {
    match rule {
        Rule::Default { args, .. } => !args.is_empty(),
        Rule::Spec { head, .. } => matches!(head, RuleHead::Func { .. }),
    }
}

/// Every expression in the imports and rules, nested ones too, but not the names of called functions.
pub(super) fn expressions(module: &Module) -> Vec<&Expr> {
    let mut found = Found(module.imports.iter().map(|import| &*import.refr).collect());
    module.policy.iter().for_each(|rule| found.add_rule(rule));
    let mut next = 0;
    while let Some(&expr) = found.0.get(next) {
        found.add_parts(expr);
        next += 1;
    }
    found.0
}

struct Found<'a>(Vec<&'a Expr>);

impl<'a> Found<'a> {
    fn add(&mut self, exprs: impl IntoIterator<Item = &'a Ref<Expr>>) {
        self.0.extend(exprs.into_iter().map(AsRef::as_ref));
    }

    fn add_rule(&mut self, rule: &'a Rule) {
        self.0.push(head(rule));
        let (head, bodies) = match rule {
            Rule::Default { value, .. } => return self.add([value]),
            Rule::Spec { head, bodies, .. } => (head, bodies),
        };
        match head {
            RuleHead::Set { key, .. } => self.add(key),
            RuleHead::Compr { assign, .. } | RuleHead::Func { assign, .. } => {
                self.add(assign.iter().map(|assign| &assign.value));
            }
        }
        for body in bodies {
            self.add(body.assign.iter().map(|assign| &assign.value));
            self.add_query(&body.query);
        }
    }

    fn add_query(&mut self, query: &'a Query) {
        for statement in &query.stmts {
            self.add(statement.with_mods.iter().map(|with| &with.r#as));
            match &statement.literal {
                Literal::SomeVars { .. } => {}
                Literal::SomeIn {
                    key,
                    value,
                    collection,
                    ..
                } => self.add(key.iter().chain([value, collection])),
                Literal::Expr { expr, .. } | Literal::NotExpr { expr, .. } => self.add([expr]),
                Literal::Every { domain, query, .. } => {
                    self.add([domain]);
                    self.add_query(query);
                }
            }
        }
    }

    fn add_parts(&mut self, expr: &'a Expr) {
        match expr {
            Expr::ArrayCompr { term, query, .. } | Expr::SetCompr { term, query, .. } => {
                self.add([term]);
                self.add_query(query);
            }
            Expr::ObjectCompr {
                key, value, query, ..
            } => {
                self.add([key, value]);
                self.add_query(query);
            }
            _ => self.add(operands(expr)),
        }
    }
}

/// The expressions directly in this one, from left to right. A comprehension keeps its own.
pub(super) fn operands(expr: &Expr) -> Vec<&Ref<Expr>> {
    match expr {
        Expr::String { .. }
        | Expr::RawString { .. }
        | Expr::Number { .. }
        | Expr::Bool { .. }
        | Expr::Null { .. }
        | Expr::Var { .. }
        | Expr::ArrayCompr { .. }
        | Expr::SetCompr { .. }
        | Expr::ObjectCompr { .. } => Vec::new(),
        Expr::Array { items, .. } | Expr::Set { items, .. } | Expr::Call { params: items, .. } => {
            items.iter().collect()
        }
        Expr::Object { fields, .. } => {
            (fields.iter().flat_map(|(_, key, value)| [key, value])).collect()
        }
        Expr::UnaryExpr { expr, .. } | Expr::RefDot { refr: expr, .. } => vec![expr],
        Expr::RefBrack { refr, index, .. } => vec![refr, index],
        Expr::BinExpr { lhs, rhs, .. }
        | Expr::BoolExpr { lhs, rhs, .. }
        | Expr::ArithExpr { lhs, rhs, .. }
        | Expr::AssignExpr { lhs, rhs, .. } => vec![lhs, rhs],
        Expr::Membership {
            key,
            value,
            collection,
            ..
        } => key.iter().chain([value, collection]).collect(),
    }
}
