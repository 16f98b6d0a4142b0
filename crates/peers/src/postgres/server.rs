//! A private PostgreSQL: builds the extension, makes clusters, starts and stops the server.
//!
//! The server listens only on a Unix socket in a directory that no other user can enter. It never
//! runs as root, and it is told to quit when the process that started it dies.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use latchwork_bench::harness::Scratch;
use rustix::process::{Pid, Signal, kill_process};

use super::connection::{Connection, quoted};

pub const USER: &str = "bench";
/// Only a part of the socket's name.
pub const PORT: &str = "5432";

const FUNCTIONS: [&str; 6] = [
    "bench_latch(text, int8, int8) RETURNS text",
    "bench_log(text, int8, int8, int8) RETURNS text",
    "bench_pool(text, int8, regclass, int8, int8) RETURNS text",
    "bench_counter() RETURNS int8",
    "bench_fill_log(int8) RETURNS int8",
    "bench_fill_pool(regclass, int8) RETURNS int8",
];

pub struct Installation {
    pub version: String,
    programs: PathBuf,
    extension: PathBuf,
    /// Holds the socket, the server's messages and the boards.
    pub private: PathBuf,
    /// The user and group to become, when we are root.
    identity: Option<(u32, u32)>,
}

/// Runs a program to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", errors.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

impl Installation {
    pub fn new(prefix: &Path, scratch: &Scratch) -> Result<Self> {
        let ask = |what| output(Command::new(prefix.join("bin/pg_config")).arg(what));
        let version =
            ask("--version").context("no PostgreSQL; run crates/peers/setup, or name one with --postgres")?;
        ensure!(
            version.starts_with("PostgreSQL 18"),
            "{} holds {version}; name a PostgreSQL 18 with --postgres",
            prefix.display()
        );

        let (source, extension) = (scratch.disk.join("extension.c"), scratch.disk.join("extension.so"));
        fs::write(&source, include_str!("extension.c"))?;
        // conda-forge's headers ask for this, which glibc has dropped.
        fs::write(scratch.disk.join("xlocale.h"), "#include <locale.h>\n")?;
        output(
            Command::new("cc")
                .args([
                    "-O2",
                    "-Wall",
                    "-shared",
                    "-fPIC",
                    "-fno-plt",
                    "-fno-strict-aliasing",
                    "-fwrapv",
                    "-D_GNU_SOURCE",
                ])
                .args(["-I", &ask("--includedir-server")?, "-idirafter", &ask("--includedir")?, "-idirafter"])
                .args([&scratch.disk, &source, Path::new("-o"), &extension]),
        )?;

        let this = Self {
            version,
            programs: ask("--bindir")?.into(),
            extension,
            private: scratch.memory.join("socket"),
            identity: unprivileged()?,
        };
        this.make_directory(&this.private)?;
        Ok(this)
    }

    fn make_directory(&self, path: &Path) -> Result<()> {
        DirBuilder::new().mode(0o700).create(path).with_context(|| path.display().to_string())?;
        if let Some((user, group)) = self.identity {
            std::os::unix::fs::chown(path, Some(user), Some(group))?;
        }
        Ok(())
    }

    /// One of PostgreSQL's programs, ready to run as the server's user.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.current_dir("/").stdin(Stdio::null()).process_group(0);
        if let Some((user, group)) = self.identity {
            command.uid(user).gid(group);
        }
        // SAFETY: the hook makes only system calls that are safe after a fork. It runs after the
        // change of user, which would clear the request.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGQUIT as libc::c_ulong);
                libc::signal(libc::SIGQUIT, libc::SIG_DFL);
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                Ok(())
            });
        }
        command
    }

    pub fn create_cluster(&self, data: &Path) -> Result<()> {
        self.make_directory(data)?;
        let options = ["--auth=trust", "--no-locale", "--no-sync", "--username", USER];
        output(self.command("initdb").args(options).arg(data))
            .context("every user must be able to reach --dir and --postgres")
            .map(drop)
    }

    pub fn connect(&self) -> Result<Connection> {
        Connection::open(&self.private)
    }

    pub fn start(&self, data: &Path, config: Config) -> Result<Server> {
        let messages = self.private.join("messages");
        let mut command = self.command("postgres");
        command.arg("-D").arg(data).args(["-p", PORT, "-k"]).arg(&self.private);
        for setting in [
            "listen_addresses=".into(),
            format!("shared_preload_libraries={}", self.extension.display()),
            format!("max_connections={}", config.clients + 10),
            format!("shared_buffers={}kB", config.cache_size >> 10),
            format!("min_wal_size={}MB", config.log_mebibytes),
            format!("max_wal_size={}MB", config.log_mebibytes * if config.growing { 8 } else { 1 }),
            "wal_buffers=16MB".into(),
            "wal_level=minimal".into(),
            "max_wal_senders=0".into(),
            "huge_pages=try".into(),
            "autovacuum=off".into(),
            "jit=off".into(),
        ] {
            command.args(["-c", &setting]);
        }
        let process = command.stdout(Stdio::null()).stderr(File::create(&messages)?).spawn();
        let mut server = Server(process.context("cannot start postgres")?);
        let connection = loop {
            if server.0.try_wait()?.is_some() {
                bail!("postgres did not start: {}", fs::read_to_string(&messages)?.trim());
            }
            match self.connect() {
                Ok(connection) => break connection,
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        };
        let library = quoted(&self.extension);
        let define = |function| format!("CREATE OR REPLACE FUNCTION {function} AS {library} LANGUAGE C;");
        connection.query(&FUNCTIONS.map(define).concat())?;
        Ok(server)
    }
}

fn unprivileged() -> Result<Option<(u32, u32)>> {
    // SAFETY: the name is a C string, and the entry is copied before any other such call.
    unsafe {
        if libc::geteuid() != 0 {
            return Ok(None);
        }
        let entry = libc::getpwnam(c"nobody".as_ptr()).as_ref();
        let entry = entry.context("PostgreSQL will not run as root, and there is no user nobody")?;
        Ok(Some((entry.pw_uid, entry.pw_gid)))
    }
}

#[derive(Clone, Copy)]
pub struct Config {
    pub clients: usize,
    pub cache_size: usize,
    /// How much log is kept for recycling.
    pub log_mebibytes: u64,
    /// Whether to put checkpoints off, so that the log grows to that size.
    pub growing: bool,
}

/// A running server, which stops when dropped.
pub struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // The child is not yet reaped, so the id is still its own. SIGINT is a fast, clean stop.
            _ = kill_process(Pid::from_child(&self.0), Signal::INT);
            let _ = self.0.wait();
        }
    }
}
