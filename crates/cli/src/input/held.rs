//! Rows that have been read and cannot be stored yet: in memory while they are few, and then in a
//! nameless file.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use tempfile::SpooledTempFile;

use super::cells::Cells;
use crate::failure::{Failure, Result};
use crate::{interrupt, output};

const IN_MEMORY: usize = 1 << 20;
// A row is its line number, then its cells. UTF-8 never holds these two bytes.
const CELL_END: u8 = 0xff;
const ROW_END: u8 = 0xfe;

pub struct HeldRows {
    directory: PathBuf,
    spool: BufWriter<SpooledTempFile>,
}

impl HeldRows {
    pub fn new(directory: &Path) -> Self {
        let spool = BufWriter::new(tempfile::spooled_tempfile_in(IN_MEMORY, directory));
        Self { directory: directory.into(), spool }
    }

    pub fn push(&mut self, line: u64, cells: &Cells) -> Result<()> {
        let mut write = || {
            self.spool.write_all(&line.to_ne_bytes())?;
            for cell in cells.iter() {
                self.spool.write_all(cell.as_bytes())?;
                self.spool.write_all(&[CELL_END])?;
            }
            self.spool.write_all(&[ROW_END])
        };
        write().map_err(|error| failure(&self.directory, &error))
    }

    /// Hands each row to `each`, in the order in which they came.
    pub fn release(mut self, mut each: impl FnMut(u64, &Cells) -> Result<()>) -> Result<()> {
        let fail = |error| failure(&self.directory, &error);
        self.spool.rewind().map_err(fail)?;
        let mut reader = BufReader::new(self.spool.get_mut());
        let (mut line, mut row, mut cells) = ([0; 8], Vec::new(), Cells::default());
        while !reader.fill_buf().map_err(fail)?.is_empty() {
            interrupt::check()?;
            row.clear();
            cells.clear();
            reader.read_exact(&mut line).map_err(fail)?;
            reader.read_until(ROW_END, &mut row).map_err(fail)?;
            for cell in row.split(|&byte| byte == CELL_END).take_while(|&cell| cell != [ROW_END]) {
                cells.push(&String::from_utf8_lossy(cell));
            }
            each(u64::from_ne_bytes(line), &cells)?;
        }
        Ok(())
    }
}

fn failure(directory: &Path, error: &io::Error) -> Failure {
    Failure::new(format!(
        "cannot keep rows in {} until the unnamed columns are known: {}; name those columns, or load \
         from a file",
        directory.display(),
        output::describe(error)
    ))
}
