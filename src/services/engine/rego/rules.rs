//! Gathers a module's definitions into rules, and says what a name outside of any body stands for.

use std::collections::{BTreeMap, HashMap};

use regorus::unstable::{self as ast, Expr, Module, Ref, RuleAssign, RuleHead, Span};

use super::{
    Clause, Program, Result, Rule, Shape, Term,
    body::{Lowering, Part},
    constants,
};
use crate::{
    policy::engine::wire::Problem,
    services::engine::{
        error_at,
        syntax::{self, PACKAGE, path},
    },
};

const KEYWORDS: [&str; 4] = ["contains", "every", "if", "in"];

impl Program {
    pub(in super::super) fn compile(
        module: &Module,
        entries: &[&'static str],
    ) -> Result<Self, Vec<Problem>> {
        let mut problems = Vec::new();
        let mut names = Names::default();
        for import in &module.imports {
            problems.extend(names.import(import).err());
        }
        let mut heads: Vec<_> = module.policy.iter().map(|rule| Head::of(rule)).collect();
        // `hosts.a := 1` belongs to `hosts[name] := 2`, if there is such a rule.
        heads.sort_by_key(|head| head.names.len());
        let ids: Vec<_> = heads.iter_mut().map(|head| names.declare(head)).collect();
        let mut rules: Vec<_> = names.shapes.iter().map(|&shape| Rule::new(shape)).collect();
        let mut uses = vec![Vec::new(); rules.len()];
        for (head, id) in heads.iter().zip(ids) {
            let defined = id.and_then(|id| rules[id].define(head, &names, &mut uses[id]));
            problems.extend(defined.err());
        }
        let mut visits = vec![Visit::Pending; rules.len()];
        problems.extend((0..rules.len()).find_map(|id| visit(id, &uses, &mut visits).err()));
        if problems.is_empty() {
            problems = constants::check(&rules);
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        let entry = |&name| (name, names.document(&[name], &mut Vec::new()));
        let entries = entries.iter().map(entry).collect();
        Ok(Self { rules, entries })
    }
}

/// A definition's name, with what follows it, whichever syntax it is written in.
struct Head<'a> {
    rule: &'a ast::Rule,
    names: Vec<&'a str>,
    keys: Vec<Part<'a>>,
    parameters: &'a [Ref<Expr>],
    value: Part<'a>,
    is_set: bool,
}

impl<'a> Head<'a> {
    fn of(rule: &'a ast::Rule) -> Self {
        let (mut name, mut keys) = (&**syntax::head(rule), Vec::new());
        let (parameters, value, is_set) = match rule {
            ast::Rule::Default { args, value, .. } => (&args[..], Part::Expr(value), false),
            ast::Rule::Spec { head, .. } => match (head, name) {
                (RuleHead::Compr { assign, .. }, _) => (&[][..], assigned(assign), false),
                (RuleHead::Func { args, assign, .. }, _) => (&args[..], assigned(assign), false),
                (RuleHead::Set { key: Some(key), .. }, _) => (&[][..], Part::Expr(key), true),
                // In the old syntax, `deny.reason { .. }` is `deny["reason"] { .. }`.
                (RuleHead::Set { .. }, Expr::RefDot { refr, field, .. }) => {
                    name = refr;
                    (&[][..], Part::Value(field.1.clone()), true)
                }
                (RuleHead::Set { .. }, _) => (&[][..], assigned(&None), true),
            },
        };
        while let (None, Some((parent, key))) = (path(name), Part::split(name)) {
            keys.insert(0, key);
            name = parent;
        }
        Self {
            rule,
            names: path(name).unwrap_or_default(),
            keys,
            parameters,
            value,
            is_set,
        }
    }
}

fn assigned(assign: &Option<RuleAssign>) -> Part<'_> {
    (assign.as_ref()).map_or(Part::Value(true.into()), |it| Part::Expr(&it.value))
}

impl Rule {
    fn new(shape: Shape) -> Self {
        Self {
            shape,
            definitions: Vec::new(),
            default: None,
            is_settled_by_one: shape.keys == 0 && !shape.is_set,
        }
    }

    fn define<'a>(
        &mut self,
        head: &Head<'a>,
        names: &Names<'a>,
        uses: &mut Uses<'a>,
    ) -> Result<()> {
        let mut lower = |span, query, value: &Part<'a>| {
            let parts = [&head.keys[..], std::slice::from_ref(value)].concat();
            Lowering::new(names, uses).clause(span, head.parameters, query, &parts)
        };
        let (span, bodies) = match head.rule {
            ast::Rule::Spec { span, bodies, .. } => (span, bodies),
            ast::Rule::Default { span, .. } => {
                let clause = lower(span, None, &head.value)?;
                let ([Term::Constant(value)], None) = (&clause.query.head[..], &self.default)
                else {
                    let message = "give a rule one default, and no variable in it";
                    return Err(error_at(span, message));
                };
                self.default = Some(value.clone());
                return Ok(());
            }
        };
        let mut definitions: Vec<Vec<Clause>> = Vec::new();
        if bodies.is_empty() {
            definitions.push(vec![lower(span, None, &head.value)?]);
        }
        for body in bodies {
            let query = Some(&*body.query);
            match definitions.last_mut().filter(|_| body.is_else) {
                Some(_) if !head.keys.is_empty() => {
                    let message = "a rule with a key can't have an `else`; put that in a function";
                    return Err(error_at(&body.span, message));
                }
                Some(chain) => chain.push(lower(&body.span, query, &assigned(&body.assign))?),
                None => definitions.push(vec![lower(span, query, &head.value)?]),
            }
        }
        let first = &self.definitions.first().unwrap_or(&definitions[0])[0];
        self.is_settled_by_one &= definitions.iter().flatten().all(|clause| {
            matches!((&first.query.head[..], &clause.query.head[..]),
                ([Term::Constant(first)], [Term::Constant(this)]) if first == this)
        });
        self.definitions.extend(definitions);
        Ok(())
    }
}

/// The rules that a rule refers to, and where.
pub(super) type Uses<'a> = Vec<(usize, &'a Span)>;

#[derive(Clone, PartialEq)]
enum Visit {
    Pending,
    Open,
    Done,
}

fn visit(id: usize, uses: &[Uses], visits: &mut [Visit]) -> Result<()> {
    if visits[id] == Visit::Pending {
        visits[id] = Visit::Open;
        for &(used, span) in &uses[id] {
            if visits[used] == Visit::Open {
                let message = "this rule depends on itself, and Rego has no recursion";
                return Err(error_at(span, message));
            }
            visit(used, uses, visits)?;
        }
        visits[id] = Visit::Done;
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Names<'a> {
    imports: HashMap<&'a str, Vec<&'a str>>,
    ids: BTreeMap<Vec<&'a str>, usize>,
    shapes: Vec<Shape>,
}

impl<'a> Names<'a> {
    fn import(&mut self, import: &'a ast::Import) -> Result<()> {
        let target = path(&import.refr).unwrap_or_default();
        match target[..] {
            ["rego", "v1"] | ["future", "keywords"] => {}
            ["future", "keywords", keyword] if KEYWORDS.contains(&keyword) => {}
            ["input" | "data", ..] => {
                let alias = (import.r#as.as_ref()).map_or(target[target.len() - 1], Span::text);
                self.imports.insert(alias, target);
            }
            _ => {
                let message =
                    "the embedded engine lacks this import; drop it, or use an OPA server";
                return Err(error_at(&import.span, message));
            }
        }
        Ok(())
    }

    fn declare(&mut self, head: &mut Head<'a>) -> Result<usize> {
        let mut names = head.names.clone();
        if let [parent @ .., last] = &head.names[..]
            && !head.is_set
            && self.ids.contains_key(parent)
        {
            head.keys.insert(0, Part::Value((*last).into()));
            names.pop();
        }
        let shape = Shape {
            parameters: head.parameters.len(),
            keys: head.keys.len(),
            is_set: head.is_set,
        };
        let is_nested = (1..names.len()).any(|end| self.ids.contains_key(&names[..end]));
        let is_taken = ["input", "data"].contains(&names[0]) || self.imports.contains_key(names[0]);
        let id = *self.ids.entry(names).or_insert(self.shapes.len());
        if id == self.shapes.len() {
            self.shapes.push(shape);
        }
        if is_nested || is_taken || self.shapes[id] != shape {
            let name = head.names[0];
            let message =
                format!("`{name}` is also defined in another form; use one, or two names");
            return Err(error_at(head.rule.span(), message));
        }
        Ok(id)
    }

    /// The path from `input` or `data`, unless the first name is that of nothing.
    pub(super) fn absolute(&self, names: &[&'a str]) -> Option<Vec<&'a str>> {
        match self.imports.get(names[0]) {
            Some(target) => Some([target, &names[1..]].concat()),
            None if ["input", "data"].contains(&names[0]) => Some(names.to_vec()),
            None => {
                (self.below(&names[..1]).next()).map(|_| [&["data"], &PACKAGE[..], names].concat())
            }
        }
    }

    /// The function of this name, and how many parameters it has.
    pub(super) fn function(&self, names: &[&'a str]) -> Option<(usize, usize)> {
        let names = self.absolute(names)?;
        let own = names.strip_prefix(&["data"])?.strip_prefix(&PACKAGE)?;
        (self.ids.get(own)).map(|&id| (id, self.shapes[id].parameters))
    }

    pub(super) fn term(
        &self,
        absolute: &[&'a str],
        span: &'a Span,
        uses: &mut Uses<'a>,
    ) -> Result<Term> {
        let (root, names) = (absolute[0], &absolute[1..]);
        if root == "input" {
            return Ok(indexed(Term::Input, names));
        } else if PACKAGE.starts_with(names) {
            let message = "this holds the rule itself, and Rego has no recursion; name one rule";
            return Err(error_at(span, message));
        }
        let mut ids = Vec::new();
        let term = (names.strip_prefix(&PACKAGE)).map(|own| self.document(own, &mut ids));
        if ids.iter().any(|&id| self.shapes[id].parameters > 0) {
            return Err(error_at(span, "this names a function; call it"));
        }
        uses.extend(ids.into_iter().map(|id| (id, span)));
        Ok(term.unwrap_or(Term::Undefined))
    }

    fn document(&self, names: &[&'a str], ids: &mut Vec<usize>) -> Term {
        for end in 1..=names.len() {
            if let Some(&id) = self.ids.get(&names[..end]) {
                ids.push(id);
                return indexed(Term::Rule(id), &names[end..]);
            }
        }
        let mut children: Vec<_> = self.below(names).map(|it| &it[..=names.len()]).collect();
        children.dedup();
        let branch = |child: &&[&'a str]| (child[names.len()].into(), self.document(child, ids));
        match children.is_empty() {
            true => Term::Undefined,
            false => Term::Tree(children.iter().map(branch).collect()),
        }
    }

    fn below(&self, names: &[&'a str]) -> impl Iterator<Item = &Vec<&'a str>> {
        let later = self.ids.range(names.to_vec()..).map(|(it, _)| it);
        later.take_while(move |it| it.starts_with(names))
    }
}

fn indexed(term: Term, names: &[&str]) -> Term {
    let index = |term, &name: &&str| Term::Index(Box::new([term, Term::Constant(name.into())]));
    names.iter().fold(term, index)
}
