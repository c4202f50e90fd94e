//! RE2's syntax, which TensorFlow uses, in that of the `regex` crate.
//!
//! RE2's `\d`, `\s`, `\w` and `\b` know only ASCII, and it takes as plain text much that the crate
//! gives a meaning or refuses: `[` and `&&` in a class, a stray `{`, `\<`, and `\Q...\E`.

use std::fmt::Write;

use regex::bytes::{Regex, RegexBuilder};

use crate::prelude::*;

/// The most memory that one compiled pattern may take.
const SIZE_LIMIT: usize = 64 << 20;

/// Compiles an RE2 pattern, which has to match the whole text if `whole`.
pub(crate) fn compile(pattern: &[u8], whole: bool) -> Result<Regex> {
    let invalid = |cause: &dyn std::fmt::Display| {
        error!(InvalidArgument, "Invalid pattern: {}, error: {cause}", lossy(pattern))
    };
    let mut translated = translate(str::from_utf8(pattern).map_err(|cause| invalid(&cause))?)
        .map_err(|cause| invalid(&cause))?;
    if whole {
        translated = format!(r"\A(?:{translated})\z");
    }
    RegexBuilder::new(&translated).size_limit(SIZE_LIMIT).build().map_err(|cause| invalid(&cause))
}

/// What is wrong with a pattern.
type Fault = &'static str;

fn translate(mut rest: &str) -> Result<String, Fault> {
    let (mut output, mut depth) = (String::new(), 0usize);
    while let Some(c) = next(&mut rest) {
        match c {
            '\\' if eat(&mut rest, "Q") => {
                let (text, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                text.chars().for_each(|c| literal(c, &mut output));
                rest = after;
            }
            '\\' => escape(&mut rest, &mut output)?,
            '[' => class(&mut rest, &mut output)?,
            '{' if !is_repetition(rest) => literal(c, &mut output),
            _ => {
                depth = (depth + usize::from(c == '('))
                    .checked_sub(usize::from(c == ')'))
                    .ok_or("unexpected )")?;
                output.push(c);
            }
        }
    }
    Ok(output)
}

fn next(rest: &mut &str) -> Option<char> {
    let c = rest.chars().next()?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

fn eat(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

/// Takes the text up to and with `end`, and gives what precedes `end`.
fn until<'a>(rest: &mut &'a str, end: &str) -> Option<&'a str> {
    let (text, after) = rest.split_once(end)?;
    *rest = after;
    Some(text)
}

fn literal(c: char, output: &mut String) {
    _ = write!(output, r"\x{{{:x}}}", u32::from(c));
}

/// Whether what follows a `{` is `n}`, `n,}` or `n,m}`.
fn is_repetition(rest: &str) -> bool {
    let digits = |c: char| c.is_ascii_digit();
    let after = rest.trim_start_matches(digits);
    after.len() < rest.len()
        && after.strip_prefix(',').unwrap_or(after).trim_start_matches(digits).starts_with('}')
}

/// Translates what follows a backslash.
fn escape(rest: &mut &str, output: &mut String) -> Result<(), Fault> {
    const INVALID: Fault = "invalid escape sequence";
    let before = *rest;
    match next(rest).ok_or("trailing \\")? {
        'd' => *output += "[0-9]",
        'D' => *output += "[^0-9]",
        's' => *output += r"[\t\n\f\r ]",
        'S' => *output += r"[^\t\n\f\r ]",
        'w' => *output += "[0-9A-Za-z_]",
        'W' => *output += "[^0-9A-Za-z_]",
        'b' => *output += r"(?-u:\b)",
        'B' => *output += r"(?-u:\B)",
        'C' => *output += "(?s-u:.)",
        c @ ('a' | 'f' | 'n' | 'r' | 't' | 'v' | 'A' | 'z') => output.extend(['\\', c]),
        c @ ('p' | 'P') => {
            let mut name = if eat(rest, "{") {
                until(rest, "}").map(String::from)
            } else {
                next(rest).map(String::from)
            }
            .ok_or(INVALID)?;
            let is_negated = (c == 'P') != name.starts_with('^');
            name.retain(|c| c != '^');
            _ = write!(output, r"\{}{{{name}}}", if is_negated { 'P' } else { 'p' });
        }
        'x' => {
            let digits = if eat(rest, "{") {
                until(rest, "}")
            } else {
                rest.split_at_checked(2).map(|(digits, after)| {
                    *rest = after;
                    digits
                })
            };
            let code = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
            literal(code.and_then(char::from_u32).ok_or(INVALID)?, output);
        }
        c @ '0'..='7' => {
            let count =
                before.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
            // A lone digit would be a back-reference.
            let code =
                u32::from_str_radix(&before[..count], 8).ok().filter(|_| c == '0' || count > 1);
            literal(code.and_then(char::from_u32).ok_or(INVALID)?, output);
            *rest = &before[count..];
        }
        c if c.is_ascii() && !c.is_ascii_alphanumeric() => literal(c, output),
        _ => return Err(INVALID),
    }
    Ok(())
}

/// Translates what follows the `[` that opens a class.
fn class(rest: &mut &str, output: &mut String) -> Result<(), Fault> {
    *output += if eat(rest, "^") { "[^" } else { "[" };
    let member = |rest: &mut &str, output: &mut String| match next(rest).ok_or("missing ]")? {
        '\\' => escape(rest, output),
        c => {
            literal(c, output);
            Ok(())
        }
    };
    loop {
        let is_set = matches!(
            rest.as_bytes(),
            [b'\\', b'd' | b'D' | b's' | b'S' | b'w' | b'W' | b'p' | b'P', ..]
        );
        if rest.starts_with("[:")
            && let Some(name) = until(rest, ":]")
        {
            _ = write!(output, "{name}:]");
        } else {
            member(rest, output)?;
            if !is_set && !rest.starts_with("-]") && eat(rest, "-") {
                output.push('-');
                member(rest, output)?;
            }
        }
        if eat(rest, "]") {
            output.push(']');
            return Ok(());
        }
    }
}
