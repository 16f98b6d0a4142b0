//! A scratch directory to run commands in, and ways to judge what they did.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use latchwork::{Db, Options};
use rustix::process::{Pid, Signal, kill_process};

pub const BINARY: &str = env!("CARGO_BIN_EXE_latchwork");

pub type Entries = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Tables = BTreeMap<String, Entries>;

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// What `stat --json` says of the database `db`.
    pub fn stat(&self) -> serde_json::Value {
        serde_json::from_str(&self.run("stat db --json").ok()).unwrap()
    }

    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// `program`, in this directory, with `latchwork` on its path and its output captured.
    pub fn program(&self, program: &str) -> Command {
        let directory = std::path::Path::new(BINARY).parent().unwrap().display();
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .env("PATH", format!("{directory}:{}", std::env::var("PATH").unwrap()));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `latchwork`, with arguments that are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(args.split_whitespace());
        command
    }

    pub fn run(&self, args: &str) -> Outcome {
        Outcome(self.command(args).output().unwrap())
    }

    pub fn run_piped(&self, args: &str, input: impl AsRef<[u8]> + Send) -> Outcome {
        let mut child = self.command(args).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            // The command may stop reading at a fault.
            scope.spawn(move || _ = stdin.write_all(input.as_ref()));
            Outcome::of(child)
        })
    }

    pub fn shell(&self, script: &str) -> Outcome {
        Outcome(self.program("bash").args(["-euo", "pipefail", "-c", script]).output().unwrap())
    }

    pub fn open(&self, db: &str) -> Db {
        Db::open(self.path(db)).unwrap()
    }

    pub fn fill(&self, db: &str, tables: &Tables) {
        let db = self.open(db);
        for (name, entries) in tables {
            let table = db.create_table(name).unwrap();
            let mut tx = db.begin().unwrap();
            entries.iter().for_each(|(key, value)| tx.put(&table, key, value).unwrap());
            tx.commit().unwrap();
        }
        db.close().unwrap();
    }

    /// Everything in a database, read through the library.
    pub fn tables(&self, db: &str) -> Tables {
        let db = Options::new().read_only(true).open(self.path(db)).unwrap();
        let read = |name: String| {
            let entries = db.table(&name).unwrap().iter().map(Result::unwrap).collect();
            (name, entries)
        };
        db.tables().unwrap().into_iter().map(read).collect()
    }

    /// The table `main`, as text.
    pub fn rows(&self, db: &str) -> Vec<(String, String)> {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let entries = self.tables(db).remove("main").unwrap_or_default();
        entries.into_iter().map(|(key, value)| (text(key), text(value))).collect()
    }
}

pub struct Outcome(pub Output);

impl Outcome {
    pub fn of(child: Child) -> Self {
        Self(child.wait_with_output().unwrap())
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into()
    }

    /// Asserts success with nothing on standard error, and returns standard output.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!((self.0.status.code(), self.stderr().as_str()), (Some(0), ""));
        self.stdout()
    }

    /// Asserts this exit status and one line on standard error, which has all of `parts`.
    #[track_caller]
    pub fn says(&self, status: i32, parts: &[&str]) {
        let stderr = self.stderr();
        assert_eq!(self.0.status.code(), Some(status), "{stderr}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        for part in parts {
            assert!(stderr.contains(part), "no {part:?} in: {stderr}");
        }
    }
}

pub fn pairs(rows: &[(&str, &str)]) -> Vec<(String, String)> {
    rows.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

pub fn main_table(entries: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>) -> Tables {
    let entries = entries.into_iter().map(|(key, value)| (key.as_ref().into(), value.as_ref().into()));
    [("main".into(), entries.collect())].into()
}

/// A random generator whose seed is printed, and is taken from `LATCHWORK_SEED` if that is set.
pub fn seeded() -> fastrand::Rng {
    let seed =
        std::env::var("LATCHWORK_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("LATCHWORK_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Polls until `condition` holds. The deadline only turns a hang into a failure.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits for the children to succeed, and returns the most private memory that one was seen with.
pub fn peak_private_memory(mut children: Vec<Child>) -> u64 {
    let private = |child: &Child| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
        Some(kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10)
    };
    let mut peak = 0;
    while children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        peak = children.iter().filter_map(private).fold(peak, u64::max);
        std::thread::sleep(Duration::from_millis(2));
    }
    for child in children {
        Outcome::of(child).ok();
    }
    assert!(peak > 0);
    peak
}
