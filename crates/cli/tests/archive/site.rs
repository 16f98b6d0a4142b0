//! A scratch directory with an archive's URL, and the commands that run there.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use latchwork::{Db, Options};
use rustix::process::Signal;
use serde_json::Value;

use crate::minio::{BUCKET, KEY_ID, Minio, SECRET};
use crate::proxy::Proxy;
use crate::support::{BINARY, Outcome, Scratch, signal, wait_until};

pub struct Site {
    pub url: String,
    s3: Option<(Proxy, Minio)>,
    scratch: Scratch,
}

impl Deref for Site {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}

/// Runs `test` on a directory, and on S3.
pub fn on_both(test: impl Fn(&Site)) {
    test(&Site::on_directory());
    Site::on_s3().iter().for_each(test);
}

impl Site {
    pub fn on_directory() -> Self {
        let scratch = Scratch::new();
        Self { url: format!("file://{}", scratch.path("archive").display()), s3: None, scratch }
    }

    pub fn on_s3() -> Option<Self> {
        let scratch = Scratch::new();
        let minio = Minio::start(&scratch.path("minio"))?;
        Some(Self { url: format!("s3://{BUCKET}/app"), s3: Some((Proxy::to(minio.port), minio)), scratch })
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.s3.as_ref().map(|(proxy, _)| proxy)
    }

    /// Whatever the environment has, it gets static credentials and an endpoint on loopback.
    pub fn program(&self, program: &str) -> Command {
        let mut command = self.scratch.program(program);
        for (name, _) in std::env::vars()
            .filter(|(name, _)| name.starts_with("AWS_") || name.to_lowercase().ends_with("_proxy"))
        {
            command.env_remove(name);
        }
        command.envs([
            ("AWS_ACCESS_KEY_ID", KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
            ("AWS_ALLOW_HTTP", "true"),
        ]);
        // A test with no server of its own must be refused before it connects.
        command.env(
            "AWS_ENDPOINT_URL",
            self.proxy().map_or("none".into(), |proxy| format!("http://127.0.0.1:{}", proxy.port)),
        );
        command
    }

    /// `URL` among the arguments stands for the archive's.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(args.split_whitespace().map(|arg| arg.replace("URL", &self.url)));
        command
    }

    pub fn run(&self, args: &str) -> Outcome {
        Outcome(self.command(args).output().unwrap())
    }

    /// Asserts success, whatever is remarked. Returns the remarks.
    #[track_caller]
    pub fn must(&self, args: &str) -> String {
        let outcome = self.run(args);
        assert!(outcome.0.status.success(), "{args}: {}", outcome.stderr());
        outcome.stderr()
    }

    /// What it says goes to the end of a file that is named for the command.
    pub fn start(&self, args: &str) -> Running {
        let log = self.path(&format!("{}.log", args.split(' ').next().unwrap()));
        let file = File::options().create(true).append(true).open(&log).unwrap();
        Running {
            child: self.command(args).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            log,
        }
    }

    /// An archiver of `db` that has a base.
    pub fn archiving(&self, db: &str, flags: &str) -> Running {
        self.must(&format!("archive {db} URL --once"));
        let archiver = self.start(&format!("archive {db} URL --every 10ms {flags}"));
        let db = self.open(db);
        db.table("main").unwrap().put("begun", archiver.child.id().to_string()).unwrap();
        wait_until_archived(&db);
        archiver
    }

    /// A follower whose replica exists.
    pub fn following(&self, db: &str) -> (Running, Db) {
        let follower = self.start(&format!("follow URL {db} --every 10ms"));
        wait_until("the replica is made", || self.path(db).exists());
        (follower, Options::new().create(false).open(self.path(db)).unwrap())
    }

    pub fn listed(&self) -> Value {
        serde_json::from_str(&self.run("recover URL --list --json").stdout()).unwrap()
    }

    /// The objects in one directory of a local archive, in order.
    pub fn objects(&self, directory: &str) -> Vec<PathBuf> {
        let entries = self.path("archive").join(directory).read_dir().into_iter().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths
    }

    /// Asserts that a recovery has just what `db` has.
    #[track_caller]
    pub fn expect_recovery_of(&self, db: &str) {
        self.must("recover URL recovered");
        assert!(self.tables("recovered") == self.tables(db), "the recovery differs from {db}");
        self.run("check recovered").ok();
        self.remove("recovered");
    }

    pub fn remove(&self, name: &str) {
        fs::remove_dir_all(self.path(name)).unwrap();
    }
}

pub fn wait_until_archived(db: &Db) {
    db.sync().unwrap();
    wait_until("all is archived", || {
        db.consumers().unwrap().iter().all(|consumer| consumer.behind_bytes == 0)
    });
}

/// A process, which is killed when this is dropped.
pub struct Running {
    pub child: Child,
    pub log: PathBuf,
}

impl Running {
    pub fn said(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn wait_to_hear(&mut self, words: &str) {
        wait_until(&format!("it says {words:?}"), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            self.said().contains(words) || has_ended && panic_with(&self.said())
        });
    }

    pub fn signal(&self, which: Signal) {
        signal(&self.child, which);
    }

    /// Its exit status, unless a signal ended it.
    #[track_caller]
    pub fn end(&mut self) -> Option<i32> {
        wait_until("it ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    /// Fails the test if it had ended by itself.
    #[track_caller]
    pub fn kill(mut self) {
        self.child.kill().unwrap();
        assert_eq!(self.child.wait().unwrap().signal(), Some(9), "{}", self.said());
    }
}

fn panic_with(said: &str) -> bool {
    panic!("it has ended, saying: {said}")
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
