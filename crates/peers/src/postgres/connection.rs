//! A connection to our private server, through libpq.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null;

use anyhow::{Result, ensure};

use super::server::{PORT, USER};

type Handle = *mut c_void;

#[link(name = "pq")]
unsafe extern "C" {
    fn PQconnectdbParams(names: *const *const c_char, values: *const *const c_char, expand: c_int) -> Handle;
    fn PQstatus(connection: Handle) -> c_int;
    fn PQerrorMessage(connection: Handle) -> *const c_char;
    fn PQexec(connection: Handle, sql: *const c_char) -> Handle;
    fn PQresultStatus(result: Handle) -> c_int;
    fn PQntuples(result: Handle) -> c_int;
    fn PQgetvalue(result: Handle, row: c_int, column: c_int) -> *const c_char;
    fn PQclear(result: Handle);
    fn PQfinish(connection: Handle);
}

const COMMAND_OK: c_int = 1;
const TUPLES_OK: c_int = 2;

pub struct Connection(Handle);

impl Connection {
    /// Connects to the socket in `directory`, which is an absolute path.
    pub fn open(directory: &Path) -> Result<Self> {
        let host = CString::new(directory.as_os_str().as_encoded_bytes())?;
        let (port, user) = (CString::new(PORT)?, CString::new(USER)?);
        let names = [c"host".as_ptr(), c"port".as_ptr(), c"user".as_ptr(), c"dbname".as_ptr(), null()];
        let values = [host.as_ptr(), port.as_ptr(), user.as_ptr(), c"postgres".as_ptr(), null()];
        // SAFETY: both arrays hold C strings and end with null. libpq accepts a null connection.
        unsafe {
            let connection = Self(PQconnectdbParams(names.as_ptr(), values.as_ptr(), 0));
            ensure!(PQstatus(connection.0) == 0, connection.error());
            Ok(connection)
        }
    }

    fn error(&self) -> String {
        // SAFETY: libpq returns a C string for any connection.
        let message = unsafe { CStr::from_ptr(PQerrorMessage(self.0)) };
        format!("PostgreSQL: {}", message.to_string_lossy().trim())
    }

    /// Runs `sql`, and returns the first cell of its result, if any.
    pub fn query(&self, sql: &str) -> Result<String> {
        let sql = CString::new(sql)?;
        // SAFETY: the connection is open, and the cell is copied before its result is freed.
        unsafe {
            let result = PQexec(self.0, sql.as_ptr());
            let succeeded = matches!(PQresultStatus(result), COMMAND_OK | TUPLES_OK);
            let cell = (PQntuples(result) > 0)
                .then(|| CStr::from_ptr(PQgetvalue(result, 0, 0)).to_string_lossy().into_owned());
            PQclear(result);
            ensure!(succeeded, self.error());
            Ok(cell.unwrap_or_default())
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection is not used again.
        unsafe { PQfinish(self.0) }
    }
}

/// `path` as an SQL string.
pub fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', "''"))
}
