//! Rewrites a template's source where minijinja has no hook for Python's behaviour, and finds the variables it reads.
//!
//! For example, `a ~ b` becomes `(a)|__concat__(b)`. Line numbers stay as they are, for error messages.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::ast::{BinOp, BinOpKind, Call, CallArg, Expr, Macro, Spanned, Stmt};
use minijinja::machinery::{Span, Token, WhitespaceConfig, parse, tokenize};
use minijinja::syntax::SyntaxConfig;

const DICT_METHODS: [&str; 5] = ["copy", "get", "items", "keys", "values"];

/// Gives the new source, and the variables that the template reads without having set them.
pub fn rewrite(source: &str, name: &str) -> Result<(String, BTreeSet<String>), Error> {
    // Jinja reads any line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // The parser reports any error in the tokens.
    let tokens = tokenize(&source, false, SyntaxConfig, WhitespaceConfig::default()).map_while(Result::ok);
    let (mut tags, mut walker) = (Vec::new(), Walker { dict_methods: DICT_METHODS.into(), ..Walker::default() });
    for pair in Vec::from_iter(tokens).windows(2) {
        match (&pair[0].0, &pair[1].0) {
            // These tags only mark the assistant's turns for training. A `with` block has the same scope.
            (Token::BlockStart, Token::Ident("generation")) => tags.push((range(pair[1].1), "with".into())),
            (Token::BlockStart, Token::Ident("endgeneration")) => tags.push((range(pair[1].1), "endwith".into())),
            (Token::Pipe, Token::Ident("safe" | "escape" | "e")) => walker.has_safe_strings = true,
            (Token::Dot, Token::Ident("append")) => walker.appends = true,
            (Token::Ident(name), Token::Assign) => walker.dict_methods.retain(|method| method != name),
            _ => {}
        }
    }
    let source = apply(&source, tags);
    let template = parse(&source, name, SyntaxConfig, WhitespaceConfig::default())?;
    walker.source = &source;
    walker.statement(&template);
    Ok((apply(&source, walker.edits), walker.variables))
}

/// A range of the source, and what replaces it.
type Edit = (Range<usize>, String);

fn range(span: Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

/// Edits at the same place are made in the order given.
fn apply(source: &str, mut edits: Vec<Edit>) -> String {
    edits.sort_by_key(|(range, _)| range.start);
    let (mut text, mut done) = (String::new(), 0);
    for (range, replacement) in edits {
        text.extend([&source[done..range.start], &replacement]);
        done = range.end;
    }
    text + &source[done..]
}

#[derive(Default)]
struct Walker<'a> {
    source: &'a str,
    /// Without such strings, minijinja's own `+` is right.
    has_safe_strings: bool,
    appends: bool,
    /// Leaves out names that the template assigns to, because those may be fields of a namespace.
    dict_methods: Vec<&'static str>,
    /// The variables that are certainly set at this point.
    assigned: Vec<&'a str>,
    variables: BTreeSet<String>,
    bracketed_signs: BTreeSet<usize>,
    edits: Vec<Edit>,
}

impl<'a> Walker<'a> {
    /// Gives the variables that the block sets.
    fn block(&mut self, parameters: &[&Expr<'a>], condition: Option<&Expr<'a>>, body: &[Stmt<'a>]) -> Vec<&'a str> {
        let outer = self.assigned.len();
        parameters.iter().for_each(|parameter| self.assign(parameter));
        self.expressions(condition);
        body.iter().for_each(|statement| self.statement(statement));
        self.assigned.split_off(outer)
    }

    fn assign(&mut self, target: &Expr<'a>) {
        match target {
            Expr::Var(variable) => self.assigned.push(variable.id),
            Expr::List(list) => list.items.iter().for_each(|item| self.assign(item)),
            _ => {}
        }
    }

    fn statement(&mut self, statement: &Stmt<'a>) {
        match statement {
            Stmt::Template(template) => _ = self.block(&[], None, &template.children),
            Stmt::EmitExpr(emit) => self.expression(&emit.expr),
            Stmt::ForLoop(each) => {
                self.expression(&each.iter);
                self.block(&[&each.target], each.filter_expr.as_ref(), &each.body);
                self.block(&[], None, &each.else_body);
            }
            Stmt::IfCond(branch) => {
                let if_true = self.block(&[], Some(&branch.expr), &branch.true_body);
                let if_false = BTreeSet::from_iter(self.block(&[], None, &branch.false_body));
                self.assigned.extend(if_true.into_iter().filter(|name| if_false.contains(name)));
            }
            Stmt::WithBlock(with) => {
                self.expressions(with.assignments.iter().map(|(_, value)| value));
                self.block(&Vec::from_iter(with.assignments.iter().map(|(target, _)| target)), None, &with.body);
            }
            Stmt::Set(set) => {
                self.expression(&set.expr);
                self.assign(&set.target);
            }
            Stmt::SetBlock(set) => {
                self.block(&[], set.filter.as_ref(), &set.body);
                self.assign(&set.target);
            }
            Stmt::AutoEscape(escape) => _ = self.block(&[], Some(&escape.enabled), &escape.body),
            Stmt::FilterBlock(filter) => _ = self.block(&[], Some(&filter.filter), &filter.body),
            Stmt::Block(block) => _ = self.block(&[], None, &block.body),
            Stmt::Macro(definition) => self.definition(definition),
            Stmt::CallBlock(block) => {
                self.call(&block.call);
                self.definition(&block.macro_decl);
            }
            Stmt::Do(action) => self.call(&action.call),
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
            // There are no other templates to load.
            Stmt::Import(_) | Stmt::FromImport(_) | Stmt::Extends(_) | Stmt::Include(_) => {}
        }
    }

    fn definition(&mut self, definition: &Macro<'a>) {
        self.assigned.push(definition.name);
        self.expressions(&definition.defaults);
        self.block(&Vec::from_iter(&definition.args), None, &definition.body);
    }

    fn expressions<'e>(&mut self, expressions: impl IntoIterator<Item = &'e Expr<'a>>)
    where
        'a: 'e,
    {
        expressions.into_iter().for_each(|expression| self.expression(expression));
    }

    fn expression(&mut self, expression: &Expr<'a>) {
        // minijinja reads `-a.b` as `(-a).b`, and Jinja as `-(a.b)`. The outermost postfix is the first to get here.
        let sign = self.sign_before_postfix(expression).filter(|sign| self.bracketed_signs.insert(*sign));
        self.edits.extend(sign.map(|sign| (sign + 1..sign + 1, "(".into())));
        self.parts(expression);
        let end = range(expression.span()).end;
        self.edits.extend(sign.map(|_| (end..end, ")".into())));
    }

    /// The place of the minus sign, if the expression is like `-a.b`, `-a[0]` or `-a()`.
    fn sign_before_postfix(&self, expression: &Expr<'a>) -> Option<usize> {
        let operand = match expression {
            Expr::GetAttr(get) => &get.expr,
            Expr::GetItem(get) => &get.expr,
            Expr::Slice(slice) => &slice.expr,
            Expr::Call(call) => &call.expr,
            _ => return None,
        };
        let Range { start, end } = range(operand.span());
        match operand {
            _ if self.source[end..].trim_start().starts_with(')') => None,
            Expr::UnaryOp(_) => Some(start),
            _ => self.sign_before_postfix(operand),
        }
    }

    fn parts(&mut self, expression: &Expr<'a>) {
        let Range { start, end } = range(expression.span());
        match expression {
            Expr::Var(variable) if !self.assigned.contains(&variable.id) => {
                _ = self.variables.insert(variable.id.into())
            }
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(slice) => {
                self.expression(&slice.expr);
                self.expressions([&slice.start, &slice.stop, &slice.step].into_iter().flatten());
            }
            Expr::UnaryOp(operation) => self.expression(&operation.expr),
            Expr::BinOp(operation) => self.binary(operation),
            Expr::Compare(chain) => self.expressions(chain.ops.iter().map(|link| &link.expr).chain([&chain.expr])),
            Expr::IfExpr(choice) => {
                self.expressions([&choice.true_expr, &choice.test_expr].into_iter().chain(&choice.false_expr));
            }
            Expr::Filter(filter) => self.expressions(filter.expr.iter().chain(filter.args.iter().map(argument))),
            Expr::Test(test) => self.expressions(test.args.iter().map(argument).chain([&test.expr])),
            Expr::GetAttr(get) => {
                self.expression(&get.expr);
                if self.dict_methods.contains(&get.name) {
                    self.edits.push((end - get.name.len()..end, format!("__getattr__('{}')", get.name)));
                }
            }
            Expr::GetItem(get) => {
                self.expressions([&get.expr, &get.subscript_expr]);
                if let Expr::Const(key) = &get.subscript_expr
                    && key.value.as_str().is_some_and(|key| self.dict_methods.contains(&key))
                {
                    self.replace_next('[', &get.expr, ".__getitem__(".into());
                    self.edits.push((end - 1..end, ")".into()));
                }
            }
            Expr::Call(call) => self.call(call),
            Expr::List(list) => {
                // The span of a tuple without brackets, as in `set a = 1, 2`, starts after its first item.
                let has_brackets = list.items.first().is_none_or(|first| range(first.span()).end > start);
                if has_brackets && self.source[start..].starts_with('(') {
                    self.edits.push((start..start, " __tuple__".into()));
                } else if self.appends && list.items.is_empty() {
                    self.edits.extend([(start..start + 1, " __list__(".into()), (end - 1..end, ")".into())]);
                }
                self.expressions(&list.items);
            }
            Expr::Map(map) => self.expressions(map.keys.iter().chain(&map.values)),
        }
    }

    fn call(&mut self, call: &Call<'a>) {
        self.expression(if let Expr::GetAttr(method) = &call.expr { &method.expr } else { &call.expr });
        self.expressions(call.args.iter().map(argument));
    }

    /// The operator's sign, and the filter that replaces it.
    fn filter_for(&self, operation: &BinOp) -> Option<(char, &'static str)> {
        match operation.op {
            BinOpKind::Concat => Some(('~', "__concat__")),
            BinOpKind::Rem => Some(('%', "__mod__")),
            BinOpKind::Add if self.has_safe_strings => Some(('+', "__add__")),
            _ => None,
        }
    }

    fn binary(&mut self, operation: &Spanned<BinOp<'a>>) {
        let Some((sign, filter)) = self.filter_for(operation) else {
            self.expression(&operation.left);
            return self.expression(&operation.right);
        };
        let Range { start, end } = range(operation.span());
        // A long chain becomes a chain of filters. Nested brackets would reach the parser's limit on depth.
        let is_chain = matches!(&operation.left, Expr::BinOp(left) if self.filter_for(left).is_some());
        let (open, close) = if is_chain { ("", "") } else { ("(", ")") };
        self.edits.push((start..start, open.into()));
        self.expression(&operation.left);
        self.replace_next(sign, &operation.left, format!("{close}|{filter}("));
        self.expression(&operation.right);
        self.edits.push((end..end, ")".into()));
    }

    /// Only spaces and closing brackets can be between an operand and its operator.
    fn replace_next(&mut self, sign: char, after: &Expr, replacement: String) {
        let from = range(after.span()).end;
        let place = self.source[from..].find(sign).map(|offset| from + offset);
        self.edits.extend(place.map(|place| (place..place + 1, replacement)));
    }
}

fn argument<'e, 'a>(argument: &'e CallArg<'a>) -> &'e Expr<'a> {
    let (CallArg::Pos(value) | CallArg::Kwarg(_, value) | CallArg::PosSplat(value) | CallArg::KwargSplat(value)) =
        argument;
    value
}
