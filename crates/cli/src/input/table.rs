//! Reads the rows of a CSV or TSV file as JSON objects of strings.

use std::collections::{BTreeSet, HashSet};

use super::cells::{Cells, Dialect, Fault, MAX_COLUMNS};
use super::held::HeldRows;
use super::text::Text;
use super::{Format, Lookahead, Notes, Options, Row, layout, names};
use crate::failure::{Failure, Result};
use crate::{escape, units};

pub fn read(
    text: &mut Text,
    format: Format,
    options: &Options,
    lookahead: &mut Lookahead,
    each: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<Notes> {
    let mut notes = Notes::new();
    let layout = layout::find(text, format, options)?;
    let has_title = !text.rest()[..layout.preamble].trim().is_empty();
    text.consume(layout.preamble);

    let mut cells = Cells::default();
    let Some(first_line) = next_row(text, layout.dialect, &mut cells)? else {
        return Err(Failure::new("every row is empty"));
    };
    let mut columns = Columns::new(&cells, layout.row_width, options)
        .map_err(|cause| Failure::at_line(first_line, cause))?;
    if has_title {
        notes.push(format!("took line {first_line} for the header, and ignored what is above it"));
    }

    let mut next = match options.no_header {
        true => Some(first_line),
        false => next_row(text, layout.dialect, &mut cells)?,
    };
    let mut object = Vec::new();
    let mut emit = |columns: &Columns, line, cells: &Cells| {
        let value = match columns.value {
            Some(index) => cells.get(index).as_bytes(),
            None => columns.write_object(cells, &mut object),
        };
        each(Row { line, key: cells.get(columns.key).as_bytes(), value })
    };
    let mut held = None;
    match lookahead {
        Lookahead::FirstPass(fields) => columns.fields.extend(fields.range(..columns.names.len())),
        Lookahead::HoldRows(directory) => held = Some(HeldRows::new(directory)),
    }
    let (mut repeated_header, mut totals) = (None, None);
    while let Some(line) = next {
        columns.check(&cells).map_err(|cause| Failure::at_line(line, cause))?;
        columns.add_fields_of(&cells);
        if let Some(held) = held.take_if(|_| columns.fields_are_final()) {
            held.release(|line, cells| emit(&columns, line, cells))?;
        }
        match &mut held {
            Some(held) => held.push(line, &cells)?,
            None => emit(&columns, line, &cells)?,
        }
        if columns.is_header(&cells) {
            repeated_header.get_or_insert(line);
        }
        totals = is_totals(&cells).then_some(line);
        next = next_row(text, layout.dialect, &mut cells)?;
    }
    if let Some(held) = held {
        held.release(|line, cells| emit(&columns, line, cells))?;
    }
    if let Lookahead::FirstPass(fields) = lookahead {
        *fields = columns.fields;
    }
    for (line, oddity) in [(repeated_header, "repeats the header"), (totals, "looks like a row of totals")] {
        notes.extend(line.map(|line| format!("line {line} {oddity}, and was stored like any other row")));
    }
    Ok(notes)
}

/// Splits the next row that is not blank, and returns its line.
fn next_row(text: &mut Text, dialect: Dialect, cells: &mut Cells) -> Result<Option<u64>> {
    const SUSPECT: &str = "look for an unclosed quote";
    const REMEDY: &str = "inside quotes, a quote is written twice; if quotes mean nothing in this \
                          file, use --no-quotes";
    while !(text.rest().is_empty() && text.ended()) {
        let line = text.line();
        let (line, cause) = match cells.split(text.rest(), text.ended(), dialect) {
            Ok(length) => {
                text.check_row_size(length, SUSPECT)?;
                text.consume(length);
                if cells.is_blank() {
                    continue;
                }
                return Ok(Some(line));
            }
            Err(Fault::Incomplete) => {
                text.check_row_size(text.rest().len(), SUSPECT)?;
                text.extend()?;
                continue;
            }
            Err(Fault::UnclosedQuote { opened }) => {
                let cause = "unclosed quote: the cell that starts here never ends";
                (text.line_at(opened), format!("{cause}; {REMEDY}"))
            }
            Err(Fault::TextAfterQuote { opened, closed }) => {
                let [opened, closed] = [opened, closed].map(|offset| text.line_at(offset));
                let cause = match opened == closed {
                    true => "text follows a closing quote".into(),
                    false => format!(
                        "unclosed quote: the cell that starts here runs into a quote on line {closed}"
                    ),
                };
                (opened, format!("{cause}; {REMEDY}"))
            }
            Err(Fault::TooManyCells) => {
                let limit = units::grouped(MAX_COLUMNS);
                (line, format!("this row has more cells than the limit of {limit}"))
            }
        };
        return Err(Failure::at_line(line, cause));
    }
    Ok(None)
}

fn is_totals(cells: &Cells) -> bool {
    let label = cells.get(0).trim().trim_end_matches(':');
    let words = ["total", "totals", "grand total", "sum"];
    cells.len() > 1 && words.iter().any(|word| word.eq_ignore_ascii_case(label))
}

struct Columns {
    /// A column that the header leaves unnamed goes by its number.
    names: Vec<String>,
    /// Each name as it opens a member of an object: `"name":`.
    labels: Vec<Vec<u8>>,
    unnamed: Vec<bool>,
    /// The columns that a row's object has: those with a name, and those known to hold data.
    fields: BTreeSet<usize>,
    /// The one other width that rows may have, by a difference of empty columns at the end.
    other_width: Option<usize>,
    has_header: bool,
    key: usize,
    value: Option<usize>,
}

impl Columns {
    fn new(first_row: &Cells, row_width: Option<usize>, options: &Options) -> Result<Self, String> {
        let has_header = !options.no_header;
        let unnamed: Vec<_> = first_row.iter().map(|cell| has_header && cell.trim().is_empty()).collect();
        let name = |(index, cell): (usize, &str)| match has_header && !unnamed[index] {
            true => cell.trim().to_owned(),
            false => (index + 1).to_string(),
        };
        let names: Vec<_> = first_row.iter().enumerate().map(name).collect();
        let key = names::find(&names, &options.key, "column", "--key").map_err(|cause| {
            match has_header && !names.iter().any(|name| names::alike(name, &options.key)) {
                true if names.len() == 1 => {
                    format!("{cause}; --delimiter, --skip or --no-header may be needed")
                }
                true => {
                    format!("{cause}; if this line is not the header, use --skip or --no-header")
                }
                false => cause,
            }
        })?;
        let value = options.value.as_ref().map(|name| names::find(&names, name, "column", "--value"));
        let mut seen = HashSet::new();
        if let (None, Some(name)) = (&value, names.iter().find(|&name| !seen.insert(name))) {
            let name = escape::quoted(name);
            return Err(format!(
                "two columns are named {name}; rename one, or number them with --no-header and --skip"
            ));
        }
        let label = |name: &String| {
            let mut label = Vec::new();
            escape::json_string(name, &mut label);
            label.push(b':');
            label
        };
        Ok(Self {
            labels: names.iter().map(label).collect(),
            other_width: row_width.filter(|&width| unnamed.iter().skip(width).all(|&is| is)),
            value: value.transpose()?,
            fields: (0..names.len()).filter(|&index| !unnamed[index]).collect(),
            names,
            unnamed,
            has_header,
            key,
        })
    }

    fn check(&self, cells: &Cells) -> Result<(), String> {
        let width = self.names.len();
        let fits_otherwise = || {
            self.other_width == Some(cells.len())
                && cells.iter().skip(width).all(|cell| cell.trim().is_empty())
        };
        if cells.len() != width && !fits_otherwise() {
            if cells.get(0).starts_with("```") {
                return Err("this is a Markdown code fence, not a row; remove it".into());
            }
            let found = units::counted(cells.len() as u64, "cell");
            let model = if self.has_header { "the header" } else { "the first row" };
            let remedy = match cells.len() > width {
                true => "put quotes around a cell that holds the delimiter, or check --delimiter",
                false => "complete the row or remove it",
            };
            return Err(format!("this row has {found}, but {model} has {width}; {remedy}"));
        }
        if cells.get(self.key).trim_start().is_empty() {
            let name = escape::quoted(&self.names[self.key]);
            return Err(format!(
                "the key column {name} is empty; fill it in, remove the row if it holds units, \
                 totals or a remark, or choose another --key"
            ));
        }
        Ok(())
    }

    fn add_fields_of(&mut self, cells: &Cells) {
        if !self.fields_are_final() {
            let unnamed = (0..cells.len().min(self.names.len())).filter(|&index| self.unnamed[index]);
            self.fields.extend(unnamed.filter(|&index| !cells.get(index).trim().is_empty()));
        }
    }

    /// Whether no later row can change what is stored for this one.
    fn fields_are_final(&self) -> bool {
        self.value.is_some() || self.fields.len() == self.names.len()
    }

    fn is_header(&self, cells: &Cells) -> bool {
        self.has_header
            && cells.iter().zip(&self.names).all(|(cell, name)| cell.trim_start_matches('\u{feff}') == name)
    }

    fn write_object<'a>(&self, cells: &Cells, object: &'a mut Vec<u8>) -> &'a [u8] {
        object.clear();
        object.push(b'{');
        for &index in &self.fields {
            if object.len() > 1 {
                object.push(b',');
            }
            object.extend_from_slice(&self.labels[index]);
            escape::json_string(cells.get(index), object);
        }
        object.push(b'}');
        object
    }
}
