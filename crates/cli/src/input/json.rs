//! Reads JSON objects, one after another or in an array, and keeps their text.
//!
//! This file only finds where each object ends, within limits of size and depth. `serde_json`
//! judges whether it is valid.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::text::Text;
use super::{Notes, Options, Row, names};
use crate::escape;
use crate::failure::{Failure, Result};

const MAX_DEPTH: usize = 128;
const MAX_FIELDS: usize = 1 << 18;

/// Where the reader is, between rows.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    BeforeElement,
    AfterElement,
}

pub fn read(text: &mut Text, options: &Options, each: &mut dyn FnMut(Row) -> Result<()>) -> Result<Notes> {
    let mut place = Place::Outside;
    let mut compacted = String::new();
    while let Some(next) = skip_space(text)? {
        place = match (next, place) {
            (b'{', Place::Outside | Place::BeforeElement) => {
                let length = read_object(text, options, &mut compacted, each)?;
                text.consume(length);
                if place == Place::BeforeElement {
                    place = Place::AfterElement;
                }
                continue;
            }
            (b'[', Place::Outside) | (b',', Place::AfterElement) => Place::BeforeElement,
            // Lines cut out of an array keep their commas.
            (b',', Place::Outside) | (b']', Place::BeforeElement | Place::AfterElement) => Place::Outside,
            _ => return Err(unexpected(text, place)),
        };
        text.consume(1);
    }
    if place != Place::Outside {
        let cause = "the array has no closing ]; the file may have been cut short";
        return Err(Failure::at_line(text.line(), cause));
    }
    Ok(Notes::new())
}

/// Returns the next byte that matters. Files joined with `cat` have byte-order marks inside.
fn skip_space(text: &mut Text) -> Result<Option<u8>> {
    loop {
        let rest = text.rest().trim_start_matches([' ', '\t', '\r', '\n', '\u{feff}']);
        let next = rest.bytes().next();
        text.consume(text.rest().len() - rest.len());
        if next.is_some() || text.ended() {
            return Ok(next);
        }
        text.extend()?;
    }
}

fn unexpected(text: &Text, place: Place) -> Failure {
    let found = text.rest().lines().next().unwrap_or_default();
    let cause = if found.starts_with("```") {
        "this is a Markdown code fence, not JSON; remove it".into()
    } else if found.starts_with(['/', '#']) {
        "JSON has no comments; remove this one, or pass over it with --skip".into()
    } else if place == Place::AfterElement {
        format!("expected a comma or ] before {}", escape::quoted(found))
    } else {
        let found = escape::quoted(found);
        format!("each row must be a JSON object, but this is {found}; if the file is not JSON, use --format")
    };
    Failure::at_line(text.line(), cause)
}

/// Hands on the object that `text` starts with, and returns its length.
fn read_object(
    text: &mut Text,
    options: &Options,
    compacted: &mut String,
    each: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<usize> {
    let length = frame(text)?;
    let line = text.line();
    let mut object = &text.rest()[..length];
    let mut fields = Fields::parse(object).map_err(|error| invalid(text, object, &error))?;
    if memchr::memchr2(b'\r', b'\n', object.as_bytes()).is_some() {
        compact(object, compacted);
        object = compacted;
        fields = Fields::parse(object).map_err(|error| Failure::at_line(line, error))?;
    }
    let at_line = |cause| Failure::at_line(line, cause);
    let key = fields.key(&options.key).map_err(at_line)?;
    let value = match &options.value {
        Some(name) => unquote(fields.get(name, "--value").map_err(at_line)?).map_err(at_line)?,
        None => object.into(),
    };
    each(Row { line, key: key.as_bytes(), value: value.as_bytes() })?;
    Ok(length)
}

/// Widens the window until it holds the object that it starts with, and returns the length to
/// parse. That is all there is, if the object is cut short.
fn frame(text: &mut Text) -> Result<usize> {
    const SUSPECT: &str = "look for an unclosed brace or quote";
    loop {
        let (length, end) = find_end(text.rest().as_bytes());
        if end != End::Closed {
            // A row that lost its end swallows the next ones. Say that, not what comes of it.
            let start = &text.rest()[..length];
            match Fields::parse(start) {
                Err(error) if error.is_syntax() && is_settled(start, &error) => {
                    return Err(invalid(text, start, &error));
                }
                _ => {}
            }
        }
        text.check_row_size(length, SUSPECT)?;
        match end {
            End::TooDeep => {
                let cause = format!("JSON is nested deeper than the limit of {MAX_DEPTH} levels");
                return Err(Failure::at_line(text.line(), cause));
            }
            End::Open if !text.ended() => text.extend()?,
            _ => return Ok(length),
        }
    }
}

/// Whether more text could not mend the error, as it could a number that was cut in two.
fn is_settled(start: &str, error: &serde_json::Error) -> bool {
    error_offset(start, error) < start.len()
}

#[derive(PartialEq)]
enum End {
    Closed,
    Open,
    TooDeep,
}

fn find_end(bytes: &[u8]) -> (usize, End) {
    let (mut at, mut depth) = (0, 0);
    while let Some(&byte) = bytes.get(at) {
        at += 1;
        match byte {
            b'"' => at = string_end(bytes, at),
            b'{' | b'[' if depth == MAX_DEPTH => return (at, End::TooDeep),
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return (at, End::Closed),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
    (bytes.len(), End::Open)
}

/// The offset just past the closing quote of the string that `at` is inside, or the end.
fn string_end(bytes: &[u8], mut at: usize) -> usize {
    while let Some(found) = bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if bytes[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    bytes.len()
}

/// Drops the space between the tokens of valid JSON.
fn compact(mut json: &str, out: &mut String) {
    out.clear();
    while let Some(quote) = json.find('"') {
        let end = string_end(json.as_bytes(), quote + 1);
        out.extend(json[..quote].split_ascii_whitespace());
        out.push_str(&json[quote..end]);
        json = &json[end..];
    }
    out.extend(json.split_ascii_whitespace());
}

/// The offset just past the byte that `error` is about.
fn error_offset(json: &str, error: &serde_json::Error) -> usize {
    let lines_before = json.split_inclusive('\n').take(error.line().saturating_sub(1));
    (lines_before.map(str::len).sum::<usize>() + error.column()).min(json.len())
}

fn invalid(text: &Text, object: &str, error: &serde_json::Error) -> Failure {
    if error.is_eof() {
        let cause = "this object never ends; the file may have been cut short";
        return Failure::at_line(text.line(), cause);
    }
    let at = error_offset(object, error).saturating_sub(1);
    let from_start = |end| (0..=end).rev().find(|&i| object.is_char_boundary(i)).unwrap_or(0);
    let near = object[from_start(at.saturating_sub(15))..].trim_start();
    let near = escape::quoted(near.lines().next().unwrap_or_default());
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or(&message);
    let cause = match text.line_at(at) {
        _ if error.is_data() => cause.into(),
        _ if [&b"NaN"[..], b"Infinity"].iter().any(|word| object.as_bytes()[at..].starts_with(word)) => {
            format!("JSON has no NaN or Infinity; write null or a string, near {near}")
        }
        line if line == text.line() => format!("invalid JSON: {cause}, near {near}"),
        line => format!("invalid JSON in the object that starts here: {cause} on line {line}"),
    };
    Failure::at_line(text.line(), cause)
}

/// The content of a JSON string, or the text of any other value.
fn unquote(json: &str) -> Result<Cow<'_, str>, String> {
    if !json.starts_with('"') {
        Ok(json.into())
    } else if !json.contains('\\') {
        Ok(json[1..json.len() - 1].into())
    } else {
        let unpaired =
            |_| format!("{} has half of a surrogate pair, so it is not text", escape::quoted(json));
        serde_json::from_str(json).map(Cow::Owned).map_err(unpaired)
    }
}

/// The members of one object, with their values unparsed.
#[derive(Default)]
struct Fields<'a> {
    names: Vec<Cow<'a, str>>,
    values: Vec<&'a str>,
}

impl<'a> Fields<'a> {
    fn parse(object: &'a str) -> serde_json::Result<Self> {
        serde_json::Deserializer::from_str(object).deserialize_map(Self::default())
    }

    fn get(&self, name: &str, flag: &str) -> Result<&'a str, String> {
        Ok(self.values[names::find(&self.names, name, "field", flag)?])
    }

    fn key(&self, name: &str) -> Result<Cow<'a, str>, String> {
        let json = self.get(name, "--key")?;
        let what = match json.as_bytes() {
            b"\"\"" => "empty",
            [b'{', ..] => "an object",
            [b'[', ..] => "an array",
            [b'n' | b't' | b'f', ..] => json,
            _ => return unquote(json),
        };
        let name = escape::quoted(name);
        Err(format!("the key field {name} is {what}; give it a string or a number, or choose another --key"))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        use serde::de::Error;
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if self.names.len() == MAX_FIELDS {
                return Err(Error::custom(format!(
                    "this object has more fields than the limit of {MAX_FIELDS}"
                )));
            }
            self.names.push(unquote(name.get()).map_err(Error::custom)?);
            self.values.push(value.get());
        }
        Ok(self)
    }
}
