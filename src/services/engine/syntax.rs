//! Finds the way around a parsed policy.

use regorus::unstable::{
    ArithOp, AssignOp, BinOp, BoolOp, Expr, Literal, Module, Query, Ref, Rule, RuleHead, Span,
};

pub(super) const PACKAGE: [&str; 2] = ["agent", "sandbox"];

/// The names in a reference such as `input.sandbox["id"]`, if all of them are spelled out.
pub(super) fn path(mut expr: &Expr) -> Option<Vec<&str>> {
    let mut names = Vec::new();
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

pub(super) fn head(rule: &Rule) -> &Ref<Expr> {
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
    start(head(rule)).text()
}

pub(super) fn is_function(rule: &Rule) -> bool {
    match rule {
        Rule::Default { args, .. } => !args.is_empty(),
        Rule::Spec { head, .. } => matches!(head, RuleHead::Func { .. }),
    }
}

/// Every expression in the imports and rules, nested ones too, but not the names of called
/// functions.
pub(super) fn expressions(module: &Module) -> Vec<&Expr> {
    let mut waiting = Vec::from_iter(module.imports.iter().map(|import| &import.refr));
    waiting.extend(module.policy.iter().flat_map(|rule| in_rule(rule)));
    let mut found = Vec::new();
    while let Some(expr) = waiting.pop() {
        waiting.extend(operands(expr));
        if let Some((head, query)) = comprehension(expr) {
            waiting.extend(head.into_iter().chain(in_query(query)));
        }
        found.push(&**expr);
    }
    found
}

fn in_rule(rule: &Rule) -> Vec<&Ref<Expr>> {
    let mut found = vec![head(rule)];
    let (head, bodies) = match rule {
        Rule::Default { refr, value, .. } => return vec![refr, value],
        Rule::Spec { head, bodies, .. } => (head, bodies),
    };
    found.extend(match head {
        RuleHead::Set { key, .. } => key.as_ref(),
        RuleHead::Compr { assign, .. } | RuleHead::Func { assign, .. } => {
            assign.as_ref().map(|assign| &assign.value)
        }
    });
    for body in bodies {
        found.extend(body.assign.iter().map(|assign| &assign.value));
        found.extend(in_query(&body.query));
    }
    found
}

fn in_query(query: &Query) -> Vec<&Ref<Expr>> {
    let mut found = Vec::new();
    for statement in &query.stmts {
        found.extend(statement.with_mods.iter().map(|with| &with.r#as));
        let (patterns, expr) = sides(&statement.literal);
        found.extend(patterns.into_iter().chain(expr));
        if let Literal::Every { query, .. } = &statement.literal {
            found.extend(in_query(query));
        }
    }
    found
}

/// The patterns that a statement declares with `:=` or `some .. in`, and what it evaluates.
pub(super) fn sides(literal: &Literal) -> (Vec<&Ref<Expr>>, Option<&Ref<Expr>>) {
    match literal {
        Literal::SomeVars { .. } => (Vec::new(), None),
        Literal::SomeIn {
            key,
            value,
            collection,
            ..
        } => (key.iter().chain([value]).collect(), Some(collection)),
        Literal::Expr { expr, .. } | Literal::NotExpr { expr, .. } => match operands(expr)[..] {
            [left, right] if operator(expr) == ":=" => (vec![left], Some(right)),
            _ => (Vec::new(), Some(expr)),
        },
        Literal::Every { domain, .. } => (Vec::new(), Some(domain)),
    }
}

/// A comprehension's head, which is a value or a key and a value, and its body.
pub(super) fn comprehension(expr: &Expr) -> Option<(Vec<&Ref<Expr>>, &Query)> {
    match expr {
        Expr::ArrayCompr { term, query, .. } | Expr::SetCompr { term, query, .. } => {
            Some((vec![term], query))
        }
        Expr::ObjectCompr {
            key, value, query, ..
        } => Some((vec![key, value], query)),
        _ => None,
    }
}

/// An operator as it is spelled, and as the built-in functions list it. It is empty for any other
/// expression.
pub(super) fn operator(expr: &Expr) -> &'static str {
    match expr {
        Expr::BoolExpr { op, .. } => match op {
            BoolOp::Eq => "==",
            BoolOp::Ne => "!=",
            BoolOp::Lt => "<",
            BoolOp::Le => "<=",
            BoolOp::Gt => ">",
            BoolOp::Ge => ">=",
        },
        Expr::ArithExpr { op, .. } => match op {
            ArithOp::Add => "+",
            ArithOp::Sub => "-",
            ArithOp::Mul => "*",
            ArithOp::Div => "/",
            ArithOp::Mod => "%",
        },
        Expr::BinExpr { op, .. } if *op == BinOp::Union => "|",
        Expr::BinExpr { .. } => "&",
        Expr::Membership { key: None, .. } => "in",
        Expr::Membership { .. } => ", in",
        Expr::AssignExpr { op, .. } if *op == AssignOp::ColEq => ":=",
        Expr::AssignExpr { .. } => "=",
        _ => "",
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
