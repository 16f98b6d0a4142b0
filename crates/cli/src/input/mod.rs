//! Turns a file, as people really save one, into keys and values.
//!
//! Bytes (`source`) become text (`encoding`, `text`), and text becomes rows (`json`, or `cells`
//! laid out as `layout` finds and `table` reads).
//!
//! Rules:
//! 1. What is inferred and could be wrong is said in a note. What is ambiguous is an error that
//!    names the flag which settles it.
//! 2. Memory is bounded by the longest row allowed, whatever the file holds.
//! 3. Every row of a table is stored with the same fields, from a file and from a pipe alike.

mod cells;
mod encoding;
mod held;
mod json;
mod layout;
mod names;
pub mod source;
mod table;
mod text;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;

use crate::failure::{Failure, Result};
use crate::units;
use source::Bytes;
use text::Text;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Csv,
    Tsv,
    Jsonl,
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    /// The column or JSON field that holds each row's key
    #[arg(long, value_name = "COLUMN")]
    key: String,
    /// Store this column alone, in place of the whole row as a JSON object
    #[arg(long, value_name = "COLUMN")]
    value: Option<String>,
    /// The file's format [default: detected]
    #[arg(long)]
    format: Option<Format>,
    /// The file's encoding, such as utf-8, windows-1252 or shift_jis [default: detected]
    #[arg(long, value_name = "NAME", value_parser = encoding::parse_label)]
    encoding: Option<&'static Encoding>,
    /// The character between cells, or "tab" [default: detected]
    #[arg(long, value_name = "CHAR", value_parser = cells::parse_delimiter)]
    delimiter: Option<u8>,
    /// The first row is data, and the columns are named 1, 2, 3 and so on
    #[arg(long)]
    no_header: bool,
    /// Read quotation marks as ordinary characters
    #[arg(long)]
    no_quotes: bool,
    /// Ignore this many lines at the top [default: any title above the header]
    #[arg(long, value_name = "LINES")]
    skip: Option<u64>,
    /// Refuse a row that is longer than this
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = units::parse_size)]
    max_row_size: usize,
}

pub struct Row<'a> {
    /// Where the row starts.
    pub line: u64,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// How the first row of a table can know which unnamed columns hold data in a later one. Those are
/// stored, and the others are a spreadsheet's margins.
pub enum Lookahead {
    /// The input is read twice, and the pass that checks it leaves the columns to store here.
    FirstPass(BTreeSet<usize>),
    /// The input is read once, so rows wait in this directory while any unnamed column is empty.
    HoldRows(PathBuf),
}

/// What the user should know about how a file was read.
pub type Notes = Vec<String>;

/// Hands each row to `each`, in order. `path` only hints at the format.
pub fn read_rows(
    bytes: Bytes,
    path: &Path,
    options: &Options,
    lookahead: &mut Lookahead,
    each: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<Notes> {
    let mut text = Text::new(bytes, options.encoding, options.max_row_size)?;
    text.skip_lines(options.skip.unwrap_or(0))?;
    if text.sample()?.trim().is_empty() && text.ended() {
        return Err(Failure::new(match options.skip {
            Some(1..) => "nothing is left after the lines that --skip ignores",
            _ => "the input is empty",
        }));
    }
    let mut notes = match detect_format(text.rest(), path, options) {
        Format::Json | Format::Jsonl => json::read(&mut text, options, each)?,
        format => table::read(&mut text, format, options, lookahead, each)?,
    };
    notes.extend(text.note());
    Ok(notes)
}

/// The content decides before the name does, since exports are often misnamed.
fn detect_format(sample: &str, path: &Path, options: &Options) -> Format {
    if let Some(format) = options.format {
        return format;
    }
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_table = options.delimiter.is_some() || options.no_header || options.no_quotes;
    let is_preamble = |line: &&str| line.starts_with("//") || line.starts_with("```");
    let lines = sample.lines().skip_while(is_preamble);
    let mut marks = lines.flat_map(str::bytes).filter(|b| !b.is_ascii_whitespace());
    match ([marks.next(), marks.next()], extension.to_str()) {
        ([Some(b'{'), Some(b'"' | b'}')] | [Some(b'['), Some(b'{' | b']')], _)
        | (_, Some("json" | "jsonl" | "ndjson"))
            if !is_table =>
        {
            Format::Json
        }
        (_, Some("tsv" | "tab")) => Format::Tsv,
        _ => Format::Csv,
    }
}
