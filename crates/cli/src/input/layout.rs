//! Finds, from the top of a table, its delimiter and the row at which it starts.
//!
//! The key column's name is the evidence: the header is the row that holds it, and the delimiter
//! is the one that sets it apart.

use super::cells::{Cells, Dialect, Fault};
use super::text::Text;
use super::{Format, Options, names};
use crate::escape;
use crate::failure::{Failure, Result};

const SAMPLE_ROWS: usize = 100;

pub struct Layout {
    pub dialect: Dialect,
    /// The length of the title, or whatever else is above the table.
    pub preamble: usize,
    /// How many cells the rows below the header have, if they agree.
    pub row_width: Option<usize>,
}

/// The first rows that are not blank, as one delimiter splits them, each with its offset.
struct Reading {
    dialect: Dialect,
    rows: Vec<(usize, Cells)>,
    /// The offset of the first line that could not be split.
    passed_over: Option<usize>,
}

/// Leaves `text` at the preamble, if there is one.
pub fn find(text: &mut Text, format: Format, options: &Options) -> Result<Layout> {
    let declared = take_separator_line(text)?;
    let given = options.delimiter.or(declared);
    let given = given.or(options.format.and((format == Format::Tsv).then_some(b'\t')));
    let likeliest_first = if format == Format::Tsv { b"\t,;|" } else { b",\t;|" };
    let delimiters = given.as_ref().map_or(&likeliest_first[..], std::slice::from_ref);
    // Spaces after a delimiter are passed over until the first row shows whether they matter.
    let read = |&delimiter: &u8| {
        let (quotes, padded) = (!options.no_quotes, delimiter != b' ');
        Reading::new(text, Dialect { delimiter, quotes, padded })
    };
    let readings: Vec<_> = delimiters.iter().map(read).collect();

    if options.no_header {
        let reading = most_regular(&readings, format)?;
        let padded = (0..reading.rows.len()).all(|row| reading.is_padded(row, text));
        return Ok(Layout { dialect: Dialect { padded, ..reading.dialect }, preamble: 0, row_width: None });
    }
    let headed = readings.iter().filter_map(|reading| {
        let header = reading.find_header(options)?;
        Some((reading, header))
    });
    // Reversed, so that the likelier delimiter wins a tie.
    match headed.rev().max_by_key(|(reading, header)| reading.rows[*header].1.len()) {
        Some((reading, header)) => {
            reading.check_preamble(header, text, options)?;
            Ok(reading.layout(header, text))
        }
        // The key names nothing. Whoever reads the likeliest header will say what is there.
        None => {
            text.check_decodable()?;
            let reading = widest(&readings);
            let mut layout = reading.layout(reading.likeliest_header(options), text);
            if reading.passed_over.is_some_and(|offset| offset < layout.preamble) {
                // That line may be the header, and its fault the reason.
                layout.preamble = 0;
            }
            Ok(layout)
        }
    }
}

/// Takes the `sep=;` line that tells Excel the delimiter.
fn take_separator_line(text: &mut Text) -> Result<Option<u8>> {
    match *text.rest().as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] if !b"\"\r\n".contains(&delimiter) => {
            text.skip_lines(1)?;
            Ok(Some(delimiter))
        }
        _ => Ok(None),
    }
}

/// With no header to go by, the delimiter is the one that gives every row the same width.
fn most_regular(readings: &[Reading], format: Format) -> Result<&Reading> {
    let is_regular = |reading: &&Reading| reading.width_from(0).is_some_and(|width| width > 1);
    let regular: Vec<_> = readings.iter().filter(is_regular).collect();
    let is_tabs = |reading: &&&Reading| reading.dialect.delimiter == b'\t';
    if let (Format::Tsv, Some(tabs)) = (format, regular.iter().find(is_tabs)) {
        return Ok(tabs);
    }
    match regular[..] {
        [only] => Ok(only),
        [a, b, ..] => {
            let [a, b] = [a, b].map(|reading| escape::quoted([reading.dialect.delimiter]));
            let cause = format!("cells could be separated by {a} or by {b}; say which with --delimiter");
            Err(Failure::new(cause))
        }
        [] => Ok(widest(readings)),
    }
}

fn widest(readings: &[Reading]) -> &Reading {
    let widest = readings.iter().rev().max_by_key(|r| r.usual_width());
    widest.expect("there is always a delimiter to try")
}

impl Reading {
    fn new(text: &Text, dialect: Dialect) -> Self {
        let mut rows = Vec::new();
        let mut cells = Cells::default();
        let (mut offset, mut passed_over) = (0, None);
        while offset < text.rest().len() && rows.len() < SAMPLE_ROWS {
            let rest = &text.rest()[offset..];
            match cells.split(rest, text.ended(), dialect) {
                Ok(length) => {
                    if !cells.is_blank() {
                        rows.push((offset, cells.clone()));
                    }
                    offset += length;
                }
                // A title need not be valid CSV: `"Spring" price list`.
                Err(Fault::TextAfterQuote { closed, .. }) if !rest[..closed].contains(['\r', '\n']) => {
                    passed_over.get_or_insert(offset);
                    offset += rest.find(['\r', '\n']).unwrap_or(rest.len());
                }
                Err(_) => break,
            }
        }
        Self { dialect, rows, passed_over }
    }

    fn find_header(&self, options: &Options) -> Option<usize> {
        let cells = |index: usize| &self.rows[index].1;
        let searched = if options.skip.is_some() { 1 } else { SAMPLE_ROWS };
        let mut named = (0..self.rows.len().min(searched))
            .filter(|&index| cells(index).iter().any(|cell| names::alike(cell, &options.key)));
        let first = named.next()?;
        // A title may happen to be the key's name, or to hold it: `Name`, or `Sorted by,Name`.
        let is_narrow = cells(first).len() < self.usual_width();
        let is_lone = cells(first).filled() == 1 && !cells(first).get(0).is_empty();
        let fuller = named.find(|&index| cells(index).filled() > cells(first).filled());
        Some(fuller.filter(|_| is_narrow || is_lone).unwrap_or(first))
    }

    fn likeliest_header(&self, options: &Options) -> usize {
        let width = self.usual_width();
        let is_full = |(_, cells): &(usize, Cells)| cells.len() >= width && cells.filled() * 2 > width;
        let found = self.rows.iter().position(is_full);
        found.filter(|_| options.skip.is_none()).unwrap_or(0)
    }

    /// A row above the header that is as full as the header is no title. It may be the real
    /// header, with the key's name turning up by chance in the data.
    fn check_preamble(&self, header: usize, text: &Text, options: &Options) -> Result<()> {
        let (offset, cells) = &self.rows[header];
        let is_rival = |(_, above): &&(usize, Cells)| {
            // A column of row numbers often has no name.
            let unnamed = usize::from(above.get(0).is_empty());
            above.filled() + unnamed >= cells.filled() + usize::from(cells.get(0).is_empty())
        };
        let Some((rival_offset, rival)) = self.rows[..header].iter().find(is_rival) else {
            return Ok(());
        };
        let (line, key) = (text.line_at(*offset), escape::quoted(&options.key));
        let cause = format!(
            "no column is named {key}; --key takes one of: {}; or, if the header is on line {line}, \
             use --skip {}",
            escape::list(rival.iter()),
            line - 1
        );
        Err(Failure::at_line(text.line_at(*rival_offset), cause))
    }

    /// The commonest number of cells in a row.
    fn usual_width(&self) -> usize {
        let widths = || self.rows.iter().map(|(_, cells)| cells.len());
        let rank = |&width: &usize| (widths().filter(|&other| other == width).count(), width);
        widths().max_by_key(rank).unwrap_or(0)
    }

    fn width_from(&self, first: usize) -> Option<usize> {
        let mut widths = self.rows.iter().skip(first).map(|(_, cells)| cells.len());
        widths.next().filter(|&width| widths.all(|other| other == width))
    }

    /// Whether a space follows every delimiter in a row, as in `id, name, price`.
    fn is_padded(&self, row: usize, text: &Text) -> bool {
        let Some((offset, cells)) = self.rows.get(row) else {
            return false;
        };
        let mut exact = Cells::default();
        let dialect = Dialect { padded: false, ..self.dialect };
        self.dialect.padded
            && cells.filled() > 1
            && exact.split(&text.rest()[*offset..], text.ended(), dialect).is_ok()
            && exact.iter().skip(1).all(|cell| cell.starts_with(' '))
    }

    fn layout(&self, header: usize, text: &Text) -> Layout {
        let padded = self.is_padded(header, text);
        Layout {
            dialect: Dialect { padded, ..self.dialect },
            preamble: self.rows.get(header).map_or(0, |&(offset, _)| offset),
            row_width: self.width_from(header + 1),
        }
    }
}
