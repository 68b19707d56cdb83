//! The text form, which has Python's operators and their precedence.
//!
//! ```text
//! epilogue := { name "=" expression (";" | line break) } expression { "," expression }
//! ```

use std::str::FromStr;

use super::functions::{self, Function, WORDS};
use super::lex::{self, Kind, Token};
use super::{Expr, MAX_EXPONENT, MAX_TERMS, suggestion};
use crate::{Error, Result, ensure};

/// The longest text, in bytes.
const MAX_TEXT: usize = 16 << 10;
/// How deeply parentheses and operators may nest, which bounds the parser's stack.
const MAX_DEPTH: usize = 64;

// The precedences of `not`, of the comparisons and of a sign, on the scale of `infix`.
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const SIGN: u8 = 7;

type Infix = fn(Expr, Expr) -> Expr;

/// The precedence and the meaning of the infix operator `text`, if it is one.
fn infix(text: &str) -> Option<(u8, Infix)> {
    Some(match text {
        "or" => (1, Expr::or),
        "and" => (2, Expr::and),
        "<" => (COMPARISON, Expr::lt),
        "<=" => (COMPARISON, Expr::le),
        ">" => (COMPARISON, Expr::gt),
        ">=" => (COMPARISON, Expr::ge),
        "==" => (COMPARISON, Expr::equals),
        "!=" => (COMPARISON, Expr::differs),
        "+" => (5, |x, y| x + y),
        "-" => (5, |x, y| x - y),
        "*" => (6, |x, y| x * y),
        "/" => (6, |x, y| x / y),
        "//" => (6, Expr::floor_div),
        "%" => (6, |x, y| x % y),
        _ => return None,
    })
}

impl FromStr for Expr {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        let bytes = source.len();
        ensure!(
            bytes <= MAX_TEXT,
            Invalid,
            "the epilogue has {bytes} bytes of text; the limit is {MAX_TEXT}"
        );
        let mut tokens = lex::tokens(source)?;
        tokens.reverse();
        Parser { source, tokens, definitions: Vec::new(), depth: 0 }.epilogue()
    }
}

struct Parser<'a> {
    source: &'a str,
    /// The tokens still to be read, the next one last. The end is never taken.
    tokens: Vec<Token<'a>>,
    definitions: Vec<Definition<'a>>,
    depth: usize,
}

struct Definition<'a> {
    name: Token<'a>,
    value: Expr,
    is_used: bool,
}

impl<'a> Parser<'a> {
    fn epilogue(mut self) -> Result<Expr> {
        self.separators();
        while let [.., Token { text: "=", .. }, name @ Token { kind: Kind::Name, .. }] = self.tokens[..] {
            if WORDS.contains(&name.text) {
                return Err(
                    self.mistake(name, &format!("{:?} is built in, and cannot be defined", name.text))
                );
            }
            self.tokens.truncate(self.tokens.len() - 2);
            let value = self.expression(0)?;
            self.definitions.push(Definition { name, value, is_used: false });
            if !self.separators() && self.peek().kind != Kind::End {
                return Err(self.expected("an operator or \";\""));
            }
        }
        if self.peek().kind == Kind::End {
            return Err(self.expected("a result"));
        }
        let mut results = self.expression(0)?;
        while self.peek().text == "," {
            let comma = self.take();
            let (before, after) = self.source.split_at(comma.start);
            if before.ends_with(char::is_numeric) && after[1..].starts_with(char::is_numeric) {
                return Err(self.mistake(comma, "write a point in a number, or a space between two results"));
            }
            let (at, more) = (self.peek(), self.expression(0)?);
            results = self.within_limit(at, results.also(more))?;
        }
        let separated = self.separators();
        match self.peek().kind {
            Kind::End => self.check_definitions().map(|()| results),
            _ if separated => Err(self.expected("nothing after the result")),
            _ => Err(self.expected("an operator")),
        }
    }

    /// Refuses an unused definition. That catches a line which starts with a sign and was meant to continue the last.
    fn check_definitions(&self) -> Result<()> {
        let Some(unused) = self.definitions.iter().find(|definition| !definition.is_used) else {
            return Ok(());
        };
        let hint = "a line goes on only if it ends with an operator";
        Err(self.mistake(unused.name, &format!("{:?} is defined but never used; {hint}", unused.name.text)))
    }

    /// Parses an expression whose operators all have `least_precedence` or more.
    fn expression(&mut self, least_precedence: u8) -> Result<Expr> {
        if self.depth == MAX_DEPTH {
            return Err(self.mistake(self.peek(), &format!("this is nested more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let (first, value) = (self.peek(), self.prefixed()?);
        let (mut value, mut compared) = (self.within_limit(first, value)?, false);
        while let Some((precedence, apply)) =
            infix(self.peek().text).filter(|&(precedence, _)| precedence >= least_precedence)
        {
            let operator = self.take();
            if compared && precedence == COMPARISON {
                return Err(self.mistake(operator, "comparisons do not chain; join two with and"));
            }
            compared = precedence == COMPARISON;
            let right = self.expression(precedence + 1)?;
            value = self.within_limit(operator, apply(value, right))?;
        }
        self.depth -= 1;
        Ok(value)
    }

    fn prefixed(&mut self) -> Result<Expr> {
        // A line that ends with an operator or a comma goes on.
        while self.peek().kind == Kind::LineBreak {
            self.take();
        }
        if self.eat("not") {
            Ok(!self.expression(NOT)?)
        } else if self.eat("-") {
            Ok(-self.expression(SIGN)?)
        } else if self.eat("+") {
            self.expression(SIGN)
        } else {
            self.power()
        }
    }

    fn power(&mut self) -> Result<Expr> {
        let base = self.atom()?;
        if !self.eat("**") {
            return Ok(base);
        }
        let Some(exponent) =
            self.peek().text.parse::<i64>().ok().filter(|it| (1..=MAX_EXPONENT).contains(it))
        else {
            return Err(self.expected(&format!("a whole exponent from 1 to {MAX_EXPONENT} (pow takes any)")));
        };
        self.take();
        Ok(base.pow(exponent))
    }

    fn atom(&mut self) -> Result<Expr> {
        let token = self.peek();
        match token.kind {
            Kind::Number => {
                self.take();
                let digits = token.text.replace('_', "");
                // As a float, a long integer would take an exact epilogue to f32.
                let number = match digits.bytes().all(|digit| digit.is_ascii_digit()) {
                    true => digits
                        .parse::<i64>()
                        .map(Expr::from)
                        .or(Err("does not fit i64; end it with .0 for a float")),
                    false => digits.parse::<f64>().map(Expr::from).or(Err("is not a number")),
                };
                number.map_err(|why| self.mistake(token, &format!("{:?} {why}", token.text)))
            }
            Kind::Name if infix(token.text).is_none() => {
                self.take();
                match () {
                    () if self.eat("(") => self.call(token),
                    () if self.eat("[") => self.element(token),
                    () => self.name(token),
                }
            }
            _ if self.eat("(") => {
                let value = self.expression(0)?;
                self.close("\")\"").map(|()| value)
            }
            _ => Err(self.expected("a value")),
        }
    }

    fn name(&mut self, token: Token) -> Result<Expr> {
        if token.text == "gelu"
            && matches!(self.tokens[..], [.., Token { text: "tanh", .. }, Token { text: "-", .. }])
        {
            return Err(self.mistake(token, "in an epilogue, gelu-tanh is written gelu_tanh"));
        }
        if let Some(definition) = self.definitions.iter_mut().rfind(|it| it.name.text == token.text) {
            definition.is_used = true;
            return Ok(definition.value.clone());
        }
        Ok(functions::value(token.text).unwrap_or_else(|| Expr::named(token.text.to_owned())))
    }

    /// What follows the name in `token` and its opening bracket.
    fn element(&mut self, token: Token) -> Result<Expr> {
        let name = token.text;
        if WORDS.contains(&name) || self.definitions.iter().any(|it| it.name.text == name) {
            let hint = "partner(x, d) reads another column";
            return Err(
                self.mistake(token, &format!("only an operand is indexed, and {name} is none; {hint}"))
            );
        }
        let first = self.expression(0)?;
        let element = match self.eat(",") {
            true => Expr::matrix_element(name.to_owned(), first, self.expression(0)?),
            false => Expr::element(name.to_owned(), first),
        };
        if self.eat("]") { Ok(element) } else { Err(self.expected("\"]\" after one index or two")) }
    }

    /// What follows a function's name and its opening parenthesis.
    fn call(&mut self, token: Token) -> Result<Expr> {
        let name = token.text;
        let Some(function) = Function::named(name) else {
            let names: Vec<_> = Function::all().map(|(name, _)| name).collect();
            let hint = functions::equivalent(name)
                .map(|ours| format!("; write {ours}"))
                .or_else(|| suggestion(name, &names))
                .unwrap_or_else(|| format!("; the functions are {}", names.join(", ")));
            return Err(self.mistake(token, &format!("unknown function {name:?}{hint}")));
        };
        let mut arguments = vec![self.expression(0)?];
        while self.eat(",") {
            arguments.push(self.expression(0)?);
        }
        self.close("\",\" or \")\"")?;
        let wanted = match function.arity().into_inner() {
            (least, most) if (least..=most).contains(&arguments.len()) => {
                let requirement = format!("{name}{}", function.requirement());
                return function.call(arguments).ok_or_else(|| self.mistake(token, &requirement));
            }
            (1, 1) => "1 argument".into(),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} or {most} arguments"),
        };
        Err(self.mistake(token, &format!("{name} takes {wanted}, not {}", arguments.len())))
    }

    fn peek(&self) -> Token<'a> {
        self.tokens[self.tokens.len() - 1]
    }

    fn take(&mut self) -> Token<'a> {
        self.tokens.pop().expect("the end is never taken")
    }

    fn eat(&mut self, text: &str) -> bool {
        self.tokens.pop_if(|token| token.text == text).is_some()
    }

    fn close(&mut self, expected: &str) -> Result<()> {
        if self.eat(")") { Ok(()) } else { Err(self.expected(expected)) }
    }

    /// Skips semicolons and line breaks, and says whether there were any.
    fn separators(&mut self) -> bool {
        let separates = |token: &mut Token| token.kind == Kind::LineBreak || token.text == ";";
        std::iter::from_fn(|| self.tokens.pop_if(separates)).count() > 0
    }

    fn within_limit(&self, at: Token, value: Expr) -> Result<Expr> {
        if value.terms.is_empty() {
            return Err(
                self.mistake(at, &format!("there are more than {MAX_TERMS} names, numbers and operations"))
            );
        }
        Ok(value)
    }

    fn expected(&self, what: &str) -> Error {
        let token = self.peek();
        let found = if token.kind == Kind::End { "the end".into() } else { format!("{:?}", token.text) };
        let hint = match token.text {
            "if" => "; write where(condition, x, y)",
            "[" => "; only an operand is indexed, as in table[i] or table[i, j]",
            text if text.starts_with('.') && text[1..].starts_with(char::is_alphabetic) => {
                "; call a function by its bare name, as in relu(x)"
            }
            _ => "",
        };
        self.mistake(token, &format!("expected {what}, found {found}{hint}"))
    }

    fn mistake(&self, at: Token, what: &str) -> Error {
        lex::mistake(self.source, at.start, what)
    }
}
