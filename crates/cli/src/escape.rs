//! Writes stored bytes as text that a terminal or a spreadsheet shows and does not act on.

/// Control codes, and the marks that reorder or break a line of text.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn hex_digits(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
}

pub fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend(bytes.iter().flat_map(|&byte| hex_digits(byte)));
}

pub fn unhex(high: u8, low: u8) -> Option<u8> {
    /// Each byte's worth as a digit, or 16. A table, since branches on random digits are slow.
    const DIGITS: [u8; 256] = {
        let mut digits = [16; 256];
        let mut byte = 0;
        while byte < 256 {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                digits[byte] = digit as u8;
            }
            byte += 1;
        }
        digits
    };
    let (high, low) = (DIGITS[usize::from(high)], DIGITS[usize::from(low)]);
    (high | low < 16).then_some(high << 4 | low)
}

/// Copies `bytes`, with `\xNN` for whatever is unsafe or not UTF-8. `spell` may give another
/// spelling for an ASCII character, from it and what follows it.
fn escape(bytes: &[u8], out: &mut Vec<u8>, spell: impl Fn(char, &str) -> Option<&'static str>) {
    let numeric = |bytes: &[u8], out: &mut Vec<u8>| {
        for &byte in bytes {
            out.extend_from_slice(b"\\x");
            out.extend_from_slice(&hex_digits(byte));
        }
    };
    for chunk in bytes.utf8_chunks() {
        let mut rest = chunk.valid();
        while let Some(c) = copy_plain(&mut rest, out) {
            let mut buffer = [0; 4];
            let encoded = c.encode_utf8(&mut buffer).as_bytes();
            match spell(c, rest) {
                Some(spelling) => out.extend_from_slice(spelling.as_bytes()),
                None if is_unsafe(c) => numeric(encoded, out),
                None => out.extend_from_slice(encoded),
            }
        }
        numeric(chunk.invalid(), out);
    }
}

/// Moves to `out` the leading characters that no format escapes, and takes the one after them.
fn copy_plain(rest: &mut &str, out: &mut Vec<u8>) -> Option<char> {
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
    let (plain, tail) = rest.split_at(rest.bytes().take_while(is_plain).count());
    out.extend_from_slice(plain.as_bytes());
    let mut tail = tail.chars();
    let next = tail.next();
    *rest = tail.as_str();
    next
}

/// One field of a tab-separated line. `printf %b` turns it back.
pub fn reversible(bytes: &[u8], out: &mut Vec<u8>) {
    escape(bytes, out, |c, _| match c {
        '\\' => Some("\\\\"),
        '\t' => Some("\\t"),
        '\n' => Some("\\n"),
        '\r' => Some("\\r"),
        _ => None,
    });
}

/// Text for a person to read: it keeps its lines, tabs and backslashes.
pub fn readable(bytes: &[u8], out: &mut Vec<u8>) {
    escape(bytes, out, layout);
}

fn layout(c: char, after: &str) -> Option<&'static str> {
    match c {
        '\t' => Some("\t"),
        '\n' => Some("\n"),
        '\r' if after.starts_with('\n') => Some("\r"),
        _ => None,
    }
}

pub fn one_line(text: &str) -> String {
    let mut out = Vec::new();
    escape(text.as_bytes(), &mut out, |c, _| (c == '\n').then_some("\\n"));
    String::from_utf8_lossy(&out).into_owned()
}

/// A name or key for a message: in quotes, and cut short if it is long.
pub fn quoted(bytes: impl AsRef<[u8]>) -> String {
    const LONGEST: usize = 60;
    let bytes = bytes.as_ref();
    let mut out = Vec::new();
    reversible(&bytes[..bytes.len().min(4 * LONGEST + 4)], &mut out);
    let text = String::from_utf8_lossy(&out);
    match text.char_indices().nth(LONGEST) {
        Some((cut, _)) => format!("\"{}...\"", &text[..cut]),
        None => format!("\"{text}\""),
    }
}

/// Names for a message: the first twenty, and how many more.
pub fn list(mut names: impl Iterator<Item = impl AsRef<[u8]>>) -> String {
    let mut shown: Vec<_> = names.by_ref().take(20).map(quoted).collect();
    match names.count() {
        0 if shown.is_empty() => shown.push("(there are none)".into()),
        0 => {}
        more => shown.push(format!("and {more} more")),
    }
    shown.join(", ")
}

pub fn json_string(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    let mut rest = text;
    while let Some(c) = copy_plain(&mut rest, out) {
        match c {
            '"' => out.extend_from_slice(b"\\\""),
            '\\' => out.extend_from_slice(b"\\\\"),
            '\t' => out.extend_from_slice(b"\\t"),
            '\n' => out.extend_from_slice(b"\\n"),
            '\r' => out.extend_from_slice(b"\\r"),
            c if is_unsafe(c) => {
                out.extend_from_slice(b"\\u");
                hex(&(c as u16).to_be_bytes(), out);
            }
            c => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    out.push(b'"');
}

/// JSON strings hold only text, so other bytes go in hexadecimal, under another name.
pub fn json_member(opening: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(opening);
    if let Ok(text) = str::from_utf8(bytes) {
        out.extend_from_slice(b"\":");
        json_string(text, out);
    } else {
        out.extend_from_slice(b"_hex\":\"");
        hex(bytes, out);
        out.push(b'"');
    }
}

/// A CSV cell, with an apostrophe in front if a spreadsheet would take it for a formula.
pub fn csv_cell(bytes: &[u8], out: &mut Vec<u8>) {
    // Some spreadsheets split at semicolons and tabs, which would start a cell in mid-text.
    let needs_quotes = bytes.iter().any(|byte| b",;\t\"\r\n".contains(byte));
    if needs_quotes {
        out.push(b'"');
    }
    if is_formula(bytes) {
        out.push(b'\'');
    }
    escape(bytes, out, |c, after| match c {
        '"' => Some("\"\""),
        _ => layout(c, after),
    });
    if needs_quotes {
        out.push(b'"');
    }
}

fn is_formula(cell: &[u8]) -> bool {
    let is_number = || str::from_utf8(cell).is_ok_and(|s| s.parse().is_ok_and(f64::is_finite));
    match cell.trim_ascii_start().first() {
        Some(b'=' | b'@') => true,
        Some(b'+' | b'-') => !is_number(),
        _ => matches!(cell.first(), Some(b'\t' | b'\r')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through(format: fn(&[u8], &mut Vec<u8>), bytes: &[u8]) -> String {
        let mut out = Vec::new();
        format(bytes, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn reversible_form_keeps_text_and_escapes_the_rest() {
        let bytes = b"Zo\xc3\xab \"a\\b\"\t\n\r\x1b[2J\x7f\xff\xc2\x9b\xe2\x80\xae";
        let expected = r#"Zoë "a\\b"\t\n\r\x1b[2J\x7f\xff\xc2\x9b\xe2\x80\xae"#;
        assert_eq!(through(reversible, bytes), expected);
    }

    #[test]
    fn readable_form_keeps_lines_but_not_a_return_that_would_overwrite_one() {
        assert_eq!(through(readable, b"a\r\nb\rc\t\\\x07"), "a\r\nb\\x0dc\t\\\\x07");
    }

    #[test]
    fn json_strings_parse_back_and_hold_nothing_unsafe() {
        let text: String = ('\0'..'\u{2100}').chain(['😀']).collect();
        let mut out = Vec::new();
        json_string(&text, &mut out);
        assert_eq!(serde_json::from_slice::<String>(&out).unwrap(), text);
        assert!(!String::from_utf8(out).unwrap().contains(is_unsafe));
    }

    #[test]
    fn csv_cells_defuse_formulas_and_leave_numbers() {
        for (cell, expected) in [
            ("=1+1", "'=1+1"),
            (" =1+1", "' =1+1"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("-2+3", "'-2+3"),
            ("+A1", "'+A1"),
            ("-inf", "'-inf"),
            ("\tx", "\"'\tx\""),
            ("a;=1", "\"a;=1\""),
            ("=\"a\"", "\"'=\"\"a\"\"\""),
            ("-2.5", "-2.5"),
            ("a=b", "a=b"),
        ] {
            assert_eq!(through(csv_cell, cell.as_bytes()), expected);
        }
    }

    #[test]
    fn long_names_are_cut_between_characters() {
        assert_eq!(quoted("é".repeat(500)), format!("\"{}...\"", "é".repeat(60)));
    }
}
