//! FoundationDB's tuple encoding, in which bytes sort as the values do. `docs/typed.md` has the codes.
//!
//! Where its bindings differ, this writes what its Python package does, and reads what any does.

use std::fmt;

const NULL: u8 = 0x00;
const BYTES: u8 = 0x01;
const TEXT: u8 = 0x02;
const NESTED: u8 = 0x05;
const LONG_NEGATIVE: u8 = 0x0b;
const ZERO: u8 = 0x14;
const LONG_POSITIVE: u8 = 0x1d;
const FLOAT: u8 = 0x20;
const DOUBLE: u8 = 0x21;
const FALSE: u8 = 0x26;
const TRUE: u8 = 0x27;
const UUID: u8 = 0x30;
/// After a zero, says that it ends nothing. No element begins with it, so it also sorts after all that extends a tuple.
pub const ESCAPE: u8 = 0xff;
const SIGN: u8 = 0x80;

/// The most tuples inside each other.
pub const DEEPEST: usize = 64;
/// The most bytes of an integer.
pub const LONGEST_INTEGER: usize = 255;

/// One part of a tuple.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are the encoding's types")]
pub enum Element {
    Null,
    Bytes(Vec<u8>),
    Text(String),
    Tuple(Vec<Element>),
    Int(i128),
    /// One that no `i128` holds. Its magnitude is big-endian.
    LongInt {
        is_negative: bool,
        magnitude: Vec<u8>,
    },
    Float(f32),
    Double(f64),
    Bool(bool),
    Uuid([u8; 16]),
}

/// Bytes that are not a tuple.
#[derive(Debug, thiserror::Error)]
#[error("the key is not a tuple")]
pub struct Malformed;

/// The bytes of a tuple, whose integers are within [`LONGEST_INTEGER`].
pub fn pack(elements: &[Element]) -> Vec<u8> {
    let mut out = Vec::with_capacity(32);
    elements.iter().for_each(|element| element.pack(&mut out));
    out
}

/// Undoes [`pack`].
pub fn unpack(mut bytes: &[u8]) -> Result<Vec<Element>, Malformed> {
    let mut elements = Vec::new();
    while !bytes.is_empty() {
        elements.push(take_element(&mut bytes, 1).ok_or(Malformed)?);
    }
    Ok(elements)
}

impl Element {
    fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.push(NULL),
            Self::Bytes(bytes) => put_string(BYTES, bytes, out),
            Self::Text(text) => put_string(TEXT, text.as_bytes(), out),
            Self::Tuple(elements) => {
                out.push(NESTED);
                for element in elements {
                    element.pack(out);
                    out.extend(matches!(element, Self::Null).then_some(ESCAPE));
                }
                out.push(NULL);
            }
            Self::Int(number) => put_integer(*number < 0, &number.unsigned_abs().to_be_bytes(), out),
            Self::LongInt { is_negative, magnitude } => put_integer(*is_negative, magnitude, out),
            Self::Float(number) => put_float(FLOAT, number.to_be_bytes(), out),
            Self::Double(number) => put_float(DOUBLE, number.to_be_bytes(), out),
            Self::Bool(truth) => out.push(if *truth { TRUE } else { FALSE }),
            Self::Uuid(bytes) => out.extend([UUID].iter().chain(bytes)),
        }
    }
}

fn put_string(code: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(code);
    for &byte in bytes {
        out.push(byte);
        out.extend((byte == NULL).then_some(ESCAPE));
    }
    out.push(NULL);
}

/// What the bytes of a number are XORed with, so that the more negative sorts first.
fn mask_for(is_negative: bool) -> u8 {
    if is_negative { u8::MAX } else { 0 }
}

fn without_leading_zeros(magnitude: &[u8]) -> &[u8] {
    &magnitude[magnitude.iter().take_while(|&&byte| byte == 0).count()..]
}

fn put_integer(is_negative: bool, magnitude: &[u8], out: &mut Vec<u8>) {
    let (magnitude, mask) = (without_leading_zeros(magnitude), mask_for(is_negative));
    let len = u8::try_from(magnitude.len()).expect("an integer's length has been checked");
    if magnitude.len() > size_of::<u64>() || magnitude == u64::MAX.to_be_bytes() {
        out.extend([if is_negative { LONG_NEGATIVE } else { LONG_POSITIVE }, len ^ mask]);
    } else {
        out.push(if is_negative { ZERO - len } else { ZERO + len });
    }
    out.extend(magnitude.iter().map(|byte| byte ^ mask));
}

fn put_float<const N: usize>(code: u8, bytes: [u8; N], out: &mut Vec<u8>) {
    out.push(code);
    out.extend(flip_float(bytes, bytes[0] & SIGN != 0));
}

/// Turns IEEE 754's bytes into ones that sort, and back.
fn flip_float<const N: usize>(bytes: [u8; N], is_negative: bool) -> [u8; N] {
    let mut flipped = bytes.map(|byte| byte ^ mask_for(is_negative));
    flipped[0] ^= if is_negative { 0 } else { SIGN };
    flipped
}

fn take_element(rest: &mut &[u8], depth: usize) -> Option<Element> {
    Some(match *rest.split_off_first()? {
        NULL => Element::Null,
        BYTES => Element::Bytes(take_string(rest)?),
        TEXT => Element::Text(String::from_utf8(take_string(rest)?).ok()?),
        NESTED if depth < DEEPEST => {
            let mut elements = Vec::new();
            while !take_end(rest)? {
                elements.push(take_element(rest, depth + 1)?);
                if elements.last() == Some(&Element::Null) {
                    rest.split_off_first();
                }
            }
            Element::Tuple(elements)
        }
        code @ LONG_NEGATIVE..=LONG_POSITIVE => {
            let (is_negative, is_long) = (code < ZERO, matches!(code, LONG_NEGATIVE | LONG_POSITIVE));
            let len =
                if is_long { rest.split_off_first()? ^ mask_for(is_negative) } else { code.abs_diff(ZERO) };
            integer(is_negative, rest.split_off(..usize::from(len))?)
        }
        FLOAT => Element::Float(f32::from_be_bytes(take_float(rest)?)),
        DOUBLE => Element::Double(f64::from_be_bytes(take_float(rest)?)),
        FALSE => Element::Bool(false),
        TRUE => Element::Bool(true),
        UUID => Element::Uuid(take_array(rest)?),
        _ => return None,
    })
}

/// Takes the zero that ends a string or a nested tuple, if that comes next.
fn take_end(rest: &mut &[u8]) -> Option<bool> {
    let is_end = *rest.first()? == NULL && rest.get(1) != Some(&ESCAPE);
    *rest = &rest[is_end.into()..];
    Some(is_end)
}

fn take_string(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while !take_end(rest)? {
        bytes.push(rest[0]);
        *rest = &rest[if rest[0] == NULL { 2 } else { 1 }..];
    }
    Some(bytes)
}

fn take_array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn take_float<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    take_array::<N>(rest).map(|bytes| flip_float(bytes, bytes[0] & SIGN == 0))
}

fn integer(is_negative: bool, stored: &[u8]) -> Element {
    let bytes = || stored.iter().map(|byte| byte ^ mask_for(is_negative));
    let magnitude = bytes().try_fold(0u128, |high, byte| Some(high.checked_mul(256)? + u128::from(byte)));
    let signed = |magnitude| {
        if is_negative { 0i128.checked_sub_unsigned(magnitude) } else { i128::try_from(magnitude).ok() }
    };
    magnitude
        .and_then(signed)
        .map_or_else(|| Element::LongInt { is_negative, magnitude: bytes().collect() }, Element::Int)
}

/// A stored key, for a message: as a tuple if it is one, and otherwise as text.
pub struct Shown<'k>(pub &'k [u8]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_text = str::from_utf8(self.0).is_ok_and(|text| !text.contains(char::is_control));
        match unpack(self.0) {
            Ok(elements) if !is_text => Element::Tuple(elements).fmt(f),
            _ => write!(f, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Tuple(elements) => {
                write!(f, "({})", Vec::from_iter(elements.iter().map(Self::to_string)).join(", "))
            }
            other => write!(f, "{other:?}"),
        }
    }
}
