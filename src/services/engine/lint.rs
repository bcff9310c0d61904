//! Finds the mistakes in a policy that are none to Rego: there a misspelled field is just
//! undefined, and the `deny` that tests it never holds.

use launch::is_among;
use regorus::unstable::{Expr, Module, Rule, RuleHead};

use super::{
    error_at,
    holding::RULES,
    syntax::{self, PACKAGE, operands, path, start},
};
use crate::policy::engine::wire::{Problem, Severity};

const FIELDS: &str = "action risk sandbox path access host port method argv user code";
const SANDBOX_FIELDS: &str = "id name labels";
const ACTIONS: &str = "read_file grant apply_change connect http_request run_command run_code";
const RISKS: &str = "low medium high";

pub(super) fn check(module: &Module) -> Vec<Problem> {
    let mut problems = Vec::new();
    if path(&module.package.refr).is_none_or(|names| names != PACKAGE) {
        let message = "the package must be agent.sandbox";
        problems.push(error_at(&module.package.span, message));
    }
    problems.extend(module.policy.iter().filter_map(|rule| bad_rule(rule)));
    for expr in syntax::expressions(module) {
        // regorus reads on where OPA starts a new statement.
        if matches!(expr, Expr::Call { span, fcn, .. } if span.line != fcn.span().line) {
            let message = "this could be a call's arguments; end the line above with `;`";
            problems.push(error_at(expr.span(), message));
        }
        let doubt = unknown_field(expr).or_else(|| unknown_value(expr));
        problems.extend(doubt.map(|message| Problem {
            severity: Severity::Warning,
            ..error_at(start(expr), message)
        }));
    }
    problems
}

pub(super) fn has_keyword_as_rule(module: &Module) -> bool {
    let is_keyword = |rule: &Rule| match syntax::root(rule) {
        "if" => true,
        "contains" => !syntax::is_function(rule),
        _ => false,
    };
    module.policy.iter().any(|rule| is_keyword(rule))
}

fn bad_rule(rule: &Rule) -> Option<Problem> {
    let name = syntax::root(rule);
    let is_bare = matches!(rule, Rule::Spec { head, bodies, .. } if bodies.is_empty() && match head {
        RuleHead::Compr { refr, assign, .. } => assign.is_none() && matches!(**refr, Expr::Var { .. }),
        RuleHead::Set { key, .. } => key.is_none(),
        RuleHead::Func { .. } => false,
    });
    let message = if is_bare {
        format!("`{name}` has neither a value nor a body")
    } else if RULES.contains(&name) && syntax::is_function(rule) {
        format!("`{name}` must be a rule, not a function")
    } else {
        return None;
    };
    Some(error_at(rule.span(), message))
}

fn unknown_field(expr: &Expr) -> Option<String> {
    let (parent, field, known) = match path(expr)?[..] {
        ["input", field] => ("input", field, FIELDS),
        ["input", "sandbox", field] => ("input.sandbox", field, SANDBOX_FIELDS),
        ["data", name] if name != PACKAGE[0] => {
            return Some(format!(
                "data.{name} is always undefined, because the embedded engine loads no data"
            ));
        }
        _ => return None,
    };
    let only = known.replace(' ', ", ");
    (!is_among(known, field.as_bytes()))
        .then(|| format!("{parent} has no field {field}, only {only}"))
}

fn unknown_value(expr: &Expr) -> Option<String> {
    let (left, right) = match (syntax::operator(expr), &operands(expr)[..]) {
        ("==" | "!=" | "=", &[left, right]) => match syntax::string(left) {
            Some(_) => (right, vec![left]),
            None => (left, vec![right]),
        },
        ("in" | ", in", &[.., value, collection]) => match **collection {
            Expr::Set { .. } | Expr::Array { .. } => (value, operands(collection)),
            _ => return None,
        },
        _ => return None,
    };
    let (field, known) = match path(left)?[..] {
        ["input", "action"] => ("action", ACTIONS),
        ["input", "risk"] => ("risk", RISKS),
        _ => return None,
    };
    let mut values = right.into_iter().filter_map(|it| syntax::string(it));
    let value = values.find(|value| !is_among(known, value.as_bytes()))?;
    let only = known.replace(' ', ", ");
    Some(format!("input.{field} is never {value:?}, only {only}"))
}
