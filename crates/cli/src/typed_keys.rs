//! Keys in the tuple encoding, as arguments and as output: an integer in decimal, and a tuple as a JSON array.

use latchwork::typed::tuple::{self, DEEPEST, Element, LONGEST_INTEGER};
use serde_json::value::RawValue;

use crate::escape;

/// The formats of Python's `keys`.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Keys {
    /// As they are
    #[default]
    #[value(alias = "text")]
    Bytes,
    /// Integers that sort, such as -7
    Int,
    /// Tuples that sort, as JSON arrays, such as ["ada",7]
    Tuple,
}

/// What JSON has no form for.
#[derive(serde::Deserialize)]
#[serde(rename_all = "snake_case")]
enum Tagged {
    Hex(String),
    Uuid(String),
    Float(String),
    Float32(String),
    IntHex(String),
}

impl Keys {
    /// The key that `text` stands for.
    pub fn parse(self, text: &[u8]) -> Result<Vec<u8>, String> {
        let json = || str::from_utf8(text).ok().map(str::trim);
        let (elements, expected) = match self {
            Self::Bytes => return Ok(text.into()),
            Self::Int => {
                let decimal = json().and_then(|json| json.parse().ok()).map(Element::Int);
                let integer = decimal.or_else(|| element(json()?, 1)).filter(is_integer);
                (integer.map(|integer| vec![integer]), "an integer of up to 38 digits")
            }
            Self::Tuple => (
                json().and_then(|json| elements(json, 1)),
                r#"a tuple, which is a JSON array such as ["ada",7]"#,
            ),
        };
        let refusal =
            || format!("the key {} is not {expected}; correct it, or leave out --keys", escape::quoted(text));
        elements.map(|elements| tuple::pack(&elements)).ok_or_else(refusal)
    }

    /// Writes as JSON a key of a format other than `Bytes`.
    pub fn print(self, key: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
        match (self, tuple::unpack(key)) {
            (Self::Int, Ok(elements)) if matches!(&elements[..], [only] if is_integer(only)) => {
                print(&elements[0], out)
            }
            (Self::Tuple, Ok(elements)) => print(&Element::Tuple(elements), out),
            _ => {
                return Err(format!(
                    "the key {} is not in the format of --keys; leave that out to see it",
                    escape::quoted(key)
                ));
            }
        }
        Ok(())
    }
}

fn is_integer(element: &Element) -> bool {
    matches!(element, Element::Int(_) | Element::LongInt { .. })
}

fn elements(json: &str, depth: usize) -> Option<Vec<Element>> {
    let parts: Vec<&RawValue> = serde_json::from_str(json).ok().filter(|_| depth <= DEEPEST)?;
    parts.iter().map(|part| element(part.get(), depth)).collect()
}

fn element(json: &str, depth: usize) -> Option<Element> {
    Some(match json.as_bytes().first()? {
        b'[' => Element::Tuple(elements(json, depth + 1)?),
        b'"' => Element::Text(serde_json::from_str(json).ok()?),
        b'{' => match serde_json::from_str(json).ok()? {
            Tagged::Hex(digits) => Element::Bytes(hex::decode(digits).ok()?),
            Tagged::Uuid(digits) => {
                Element::Uuid(hex::decode(digits.replace('-', "")).ok()?.try_into().ok()?)
            }
            Tagged::Float(number) => Element::Double(number.parse().ok()?),
            Tagged::Float32(number) => Element::Float(number.parse().ok()?),
            Tagged::IntHex(number) => {
                let magnitude = hex::decode(number.strip_prefix('-').unwrap_or(&number)).ok();
                let magnitude = magnitude.filter(|magnitude| magnitude.len() <= LONGEST_INTEGER)?;
                Element::LongInt { is_negative: number.starts_with('-'), magnitude }
            }
        },
        _ if json == "null" => Element::Null,
        b't' | b'f' => Element::Bool(json.parse().ok()?),
        _ if json.contains(['.', 'e', 'E']) => Element::Double(json.parse().ok()?),
        _ => Element::Int(json.parse().ok()?),
    })
}

fn print(element: &Element, out: &mut Vec<u8>) {
    let text = match element {
        Element::Text(text) => return escape::json_string(text, out),
        Element::Tuple(parts) => {
            out.push(b'[');
            for (index, part) in parts.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                print(part, out);
            }
            "]".into()
        }
        Element::Null => "null".into(),
        Element::Bool(truth) => truth.to_string(),
        Element::Int(number) => number.to_string(),
        Element::Double(number) if number.is_finite() => format!("{number:?}"),
        Element::Double(number) => {
            format!(r#"{{"float":"{}{}"}}"#, sign(number.is_sign_negative()), number.abs())
        }
        Element::Float(number) => {
            format!(r#"{{"float32":"{}{:?}"}}"#, sign(number.is_sign_negative()), number.abs())
        }
        Element::LongInt { is_negative, magnitude } => {
            format!(r#"{{"int_hex":"{}{}"}}"#, sign(*is_negative), hex::encode(magnitude))
        }
        Element::Bytes(bytes) => format!(r#"{{"hex":"{}"}}"#, hex::encode(bytes)),
        Element::Uuid(bytes) => {
            let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group]));
            format!(r#"{{"uuid":"{}"}}"#, groups.join("-"))
        }
    };
    out.extend_from_slice(text.as_bytes());
}

fn sign(is_negative: bool) -> &'static str {
    if is_negative { "-" } else { "" }
}
