//! Which variable a name in a body stands for, and whether the steps so far have bound it.

use std::collections::HashMap;

use regorus::unstable::{Expr, Literal, LiteralStmt, Ref, Span};

use super::{Lowering, is_print};
use crate::services::engine::{
    error_at,
    rego::{Pattern, Result},
    syntax::{operands, sides, start},
};

#[derive(Default)]
pub(super) struct Scope<'a> {
    /// Each one's slot, and the position from which it can be seen.
    variables: HashMap<&'a str, (usize, usize)>,
    /// Twice the index of the statement at hand, and one more for the variables that it declares.
    pub(super) position: usize,
}

impl<'a> Lowering<'a, '_> {
    pub(super) fn bind(&mut self, name: Option<&Span>) -> Pattern {
        let Some(slot) = name.and_then(|name| self.variable(name.text())) else {
            return Pattern::Any;
        };
        self.bound[slot] = true;
        Pattern::Bind(slot)
    }

    /// Whether matching it would bind a variable.
    pub(super) fn is_open(&self, expr: &Expr) -> bool {
        let own = &self.scopes[self.scopes.len() - 1..];
        let is_unbound = |name| find(own, name).is_some_and(|slot| !self.bound[slot]);
        (targets(expr).iter()).any(|name| name.text() == "_" || is_unbound(name.text()))
    }

    /// A variable belongs to the body that declares it, or else to the outermost one that uses it.
    pub(super) fn name_variables(
        &mut self,
        body: &'a [LiteralStmt],
        head: &[&'a Ref<Expr>],
    ) -> Result<()> {
        let mut used = head.to_vec();
        for (index, statement) in body.iter().enumerate() {
            used.extend(statement.with_mods.iter().map(|with| &with.r#as));
            let (patterns, expr) = sides(&statement.literal);
            let mut declared: Vec<_> = patterns.iter().flat_map(|it| targets(it)).collect();
            match &statement.literal {
                Literal::SomeVars { vars, .. } => declared.extend(vars),
                Literal::Expr { expr, .. } | Literal::NotExpr { expr, .. } => {
                    if is_print(expr) {
                        continue;
                    } else if let ([left], []) = (&patterns[..], &declared[..]) {
                        return Err(error_at(start(left), "only a variable can be assigned"));
                    }
                }
                Literal::SomeIn { .. } | Literal::Every { .. } => {}
            }
            self.declare(declared, 2 * index + 1)?;
            used.extend(expr);
        }
        self.scope().position = usize::MAX;
        while let Some(expr) = used.pop() {
            used.extend(operands(expr));
            if let Expr::Var { span, .. } = &**expr
                && self.variable(span.text()).is_none()
                && self.names.absolute(&[span.text()]).is_none()
            {
                self.declare([span], 0)?;
            }
        }
        Ok(())
    }

    pub(super) fn declare(
        &mut self,
        names: impl IntoIterator<Item = &'a Span>,
        from: usize,
    ) -> Result<()> {
        for name in names.into_iter().filter(|name| name.text() != "_") {
            let slot = self.slot(false);
            let earlier = self.scope().variables.insert(name.text(), (slot, from));
            if earlier.is_some_and(|(_, position)| position != from) {
                let message = format!("`{}` is declared above; use another name", name.text());
                return Err(error_at(name, message));
            }
        }
        Ok(())
    }

    pub(super) fn variable(&self, name: &str) -> Option<usize> {
        find(&self.scopes, name)
    }

    pub(super) fn absolute(&self, names: &[&'a str]) -> Option<Vec<&'a str>> {
        (self.names.absolute(names)).filter(|_| self.variable(names[0]).is_none())
    }

    pub(super) fn slot(&mut self, is_bound: bool) -> usize {
        self.bound.push(is_bound);
        self.bound.len() - 1
    }

    pub(super) fn scope(&mut self) -> &mut Scope<'a> {
        let last = self.scopes.len() - 1;
        &mut self.scopes[last]
    }
}

fn find(scopes: &[Scope], name: &str) -> Option<usize> {
    scopes.iter().rev().find_map(|scope| {
        let &(slot, from) = scope.variables.get(name)?;
        (from <= scope.position).then_some(slot)
    })
}

/// The variables that an expression has in places where a match can bind them.
pub(super) fn targets(expr: &Expr) -> Vec<&Span> {
    match expr {
        Expr::Var { span, .. } => vec![span],
        Expr::Array { items, .. } => items.iter().flat_map(|it| targets(it)).collect(),
        Expr::Object { fields, .. } => fields.iter().flat_map(|it| targets(&it.2)).collect(),
        _ => Vec::new(),
    }
}
