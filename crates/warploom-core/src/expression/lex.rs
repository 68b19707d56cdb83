//! Cuts an epilogue's text into tokens.

use crate::{Error, Result, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Name,
    Number,
    Symbol,
    /// A line break outside all parentheses and brackets.
    LineBreak,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// The offset of its first byte in the source.
    pub start: usize,
}

/// The operators and punctuation, each before any that is a prefix of it.
const SYMBOLS: [&str; 20] = [
    "**", "//", "<=", ">=", "==", "!=", "+", "-", "*", "/", "%", "<", ">", "=", "(", ")", "[", "]", ",", ";",
];

/// The tokens of `source`, of which the last is [`Kind::End`].
pub(super) fn tokens(source: &str) -> Result<Vec<Token<'_>>> {
    let (mut tokens, mut start, mut open) = (Vec::new(), 0, 0_usize);
    while let Some(first) = source[start..].chars().next() {
        let rest = &source[start..];
        let (kind, length) = match first {
            '\n' | '\r' if open == 0 => (Some(Kind::LineBreak), 1),
            '#' => (None, rest.find(['\n', '\r']).unwrap_or(rest.len())),
            _ if first.is_whitespace() || first == '\u{feff}' => (None, first.len_utf8()),
            '0'..='9' | '.' => (Some(Kind::Number), number_length(rest)),
            _ if is_in_name(first) => (Some(Kind::Name), rest.find(|c| !is_in_name(c)).unwrap_or(rest.len())),
            _ => match SYMBOLS.iter().find(|&symbol| rest.starts_with(symbol)) {
                Some(symbol) => (Some(Kind::Symbol), symbol.len()),
                None => return Err(mistake(source, start, &stray(first))),
            },
        };
        open = (open + usize::from(matches!(first, '(' | '[')))
            .saturating_sub(usize::from(matches!(first, ')' | ']')));
        tokens.extend(kind.map(|kind| Token { kind, text: &rest[..length], start }));
        start += length;
    }
    tokens.push(Token { kind: Kind::End, text: "", start });
    Ok(tokens)
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The length of the number that starts `text`. It includes any letters and points that follow, so that `2x` and
/// `1.2.3` are each one bad number.
fn number_length(text: &str) -> usize {
    let ends = |&(at, character): &(usize, char)| match character {
        '+' | '-' => !text[..at].ends_with(['e', 'E']),
        _ => character != '.' && !is_in_name(character),
    };
    text.char_indices().find(ends).map_or(text.len(), |(at, _)| at)
}

/// The message for a `character` that starts no token.
fn stray(character: char) -> String {
    let hint = match character {
        '&' => "; write and",
        '|' => "; write or",
        '!' | '~' => "; write not",
        '^' => "; a power is written **",
        '?' => "; write where(condition, x, y)",
        ':' => "; an index is one integer, not a slice",
        '−' | '–' | '—' => "; a minus is written -",
        '×' | '·' => "; a product is written *",
        '"' | '\'' | '“' | '‘' => "; an epilogue has no quotes",
        _ => "",
    };
    format!("unexpected {character:?}{hint}")
}

/// The error `what`, which points at the byte `at` of `source` by its line and column counted in characters from 1.
pub(super) fn mistake(source: &str, at: usize, what: &str) -> Error {
    let before = source[..at].trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines: Vec<_> = before.split(['\n', '\r']).collect();
    let column = lines[lines.len() - 1].chars().count() + 1;
    if source.trim_end().contains(['\n', '\r']) {
        return error!(Invalid, "epilogue, line {}, column {column}: {what}", lines.len());
    }
    error!(Invalid, "epilogue, column {column}: {what}")
}
