//! The list of commands, and the help that goes with each.

use crate::commands::{archive, changes, dump, jobs, keys, load, lock, maintenance, restore, scan, stat};
use crate::database::Database;
use crate::{bench, top};

/// An embedded key-value store that many processes write at once
#[derive(clap::Parser)]
#[command(name = "latchwork", version, max_term_width = 100)]
#[command(after_help = "\
Example:
  latchwork put app.db greeting hello
  latchwork get app.db greeting

Exit status: 0 done, 1 not found or check failed, 2 any other error, 3 outcome unknown")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a value under a key
    #[command(after_help = "\
Examples:
  latchwork put app.db greeting hello
  latchwork put app.db session:42 alice --ttl 3600
  latchwork put app.db logo --table images < logo.png")]
    Put(keys::Put),

    /// Print a key's value
    #[command(after_help = "\
A file or pipe gets the exact bytes. A terminal gets control codes as \\xNN.

Examples:
  latchwork get app.db greeting
  latchwork get app.db logo --table images --raw > logo.png
  latchwork get app.db --escaped 'user\\x00\\xff'")]
    Get(keys::Get),

    /// Delete a key, if it is there
    #[command(after_help = "\
Example:
  latchwork del app.db greeting")]
    Del(keys::Target),

    /// Add to a number atomically, and print the result
    #[command(after_help = "\
The value is decimal text, and a missing key counts as 0.

Examples:
  latchwork incr app.db visits
  latchwork incr app.db stock -5")]
    Incr(keys::Incr),

    /// Print entries in key order
    #[command(after_help = "\
Text is key, tab, value, with the escapes \\\\ \\t \\n \\r and \\xNN, which --escaped reads. \
JSON Lines has \"key\" and \"value\", \
or \"key_hex\" and \"value_hex\" for bytes that are not UTF-8. CSV is for spreadsheets: it puts ' \
before what they would run as a formula.

Examples:
  latchwork scan app.db --prefix user: --limit 10
  latchwork scan app.db --from 2024-01 --to 2024-02 --format csv > january.csv")]
    Scan(scan::Args),

    /// Add a job to a queue
    #[command(after_help = "\
Examples:
  latchwork push app.db photos cat.jpg
  latchwork push app.db mail --delay 60 --priority 5 < message.json")]
    Push(jobs::Push),

    /// Take a job from a queue, and print it or have a program do it
    #[command(after_help = "\
It waits for a job, for as long as --timeout allows, and exits with 1 if none comes. A job that is \
printed is done. A program gets the value as its standard input, and the job is done if it exits \
with 0. Otherwise the job is given back, and the exit status is the program's.

Examples:
  latchwork claim app.db photos --no-wait
  latchwork claim app.db photos --timeout 30 -- xargs -0 ./resize")]
    Claim(jobs::Claim),

    /// Run a program under a lock
    #[command(after_help = "\
It waits for the lock, for as long as --timeout allows, and exits with 1 if it does not get it. \
Otherwise the exit status is the program's, which finds its fencing number in LATCHWORK_FENCE.

Examples:
  latchwork lock app.db nightly --no-wait -- ./report --all
  latchwork lock app.db builds --limit 4 -- make")]
    Lock(lock::Args),

    /// Store the rows of a CSV, TSV, JSON Lines or JSON file
    #[command(after_help = "\
Each row is stored under its key, as a JSON object. A repeated key keeps its last row. A bad file \
stores nothing; from a pipe, the error says how many rows were stored.

Examples:
  latchwork load app.db customers.csv --key id --table customers
  latchwork load app.db prices.tsv --no-header --key 1 --value 2
  zcat events.jsonl.gz | latchwork load app.db - --key event_id")]
    Load(load::Args),

    /// Write every table as text, in the format of mdb_dump and db_dump
    #[command(after_help = "\
The format has no place for deadlines, queues or caches. A backup keeps those.

Examples:
  latchwork dump app.db > app.dump
  latchwork dump app.db | mdb_load -n app.mdb
  latchwork dump app.db --no-mapsize | db_load app.bdb")]
    Dump(dump::Args),

    /// Store the tables of a dump from latchwork, mdb_dump or db_dump
    #[command(after_help = "\
Keys that the dump does not have are left as they are. A bad file stores nothing; from a pipe, the \
error says how many entries were stored.

Examples:
  latchwork restore new.db app.dump
  mdb_dump -a lmdb-directory | latchwork restore new.db -")]
    Restore(restore::Args),

    /// Show what a database holds, and who is using it
    #[command(after_help = "\
Counters run from when the first of the attached processes opened the database.

Examples:
  latchwork stat app.db
  latchwork stat app.db --json --no-tables
  latchwork stat app.db --prometheus --no-tables")]
    Stat(stat::Args),

    /// Watch a database's rates and waits, live
    #[command(after_help = "\
Example:
  latchwork top app.db --interval 0.5")]
    Top(top::Args),

    /// Look for damage in a database
    #[command(after_help = "\
Example:
  latchwork check app.db")]
    Check(Database),

    /// Make a consistent, compact copy while writers run
    #[command(after_help = "\
The copy is a database. It appears whole or not at all.

Example:
  latchwork backup app.db monday.db")]
    Backup(maintenance::Backup),

    /// Print commits as they are made, as JSON Lines
    #[command(after_help = "\
Each change is a line, and a line with \"op\":\"commit\" ends its commit. A named consumer resumes \
after the last commit that it printed, and the database keeps its changes until it is dropped.

Examples:
  latchwork changes app.db
  latchwork changes app.db --consumer indexer --table users --snapshot
  latchwork changes app.db --consumer indexer --no-wait >> users.jsonl
  latchwork changes app.db --consumer indexer --drop")]
    Changes(changes::Args),

    /// Keep a copy of every commit in S3 or in a directory
    #[command(after_help = "\
It runs beside the writers until it is stopped, and may be killed and started again. S3 is set up by \
AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and, for another server, AWS_ENDPOINT_URL.

Examples:
  latchwork archive app.db s3://backups/app
  latchwork archive app.db file:///mnt/backups/app --retention 30d")]
    Archive(archive::Archive),

    /// Rebuild a database from an archive, as of now or of an earlier moment
    #[command(after_help = "\
It never overwrites a database. A time with no zone is local.

Examples:
  latchwork recover s3://backups/app app.db
  latchwork recover s3://backups/app before.db --at '2026-03-01 14:59:30'
  latchwork recover s3://backups/app --list
  latchwork recover s3://backups/app --verify")]
    Recover(archive::Recover),

    /// Keep a read-only replica up to date from an archive
    #[command(after_help = "\
Any number of processes may read the replica meanwhile. Replication is asynchronous: the replica is \
about half a second behind its source.

Example:
  latchwork follow s3://backups/app replica.db")]
    Follow(archive::Follow),

    /// Make a replica the writer, and fence the old writer's archiver
    #[command(after_help = "\
Commits that the old writer had not archived are lost. Stop its programs first, if you can: they are \
not fenced. Afterwards, run `latchwork archive` on the new writer.

Example:
  latchwork promote replica.db")]
    Promote(archive::Promote),

    /// Measure this machine with real processes
    #[command(after_help = "\
Each run works in a new directory, proves that what was acknowledged is there, and cleans up.

Examples:
  latchwork bench put --clients 1,8,64
  latchwork bench log --size 4K --durability relaxed --clients all --json")]
    Bench(bench::Args),

    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "\
Examples:
  latchwork completions bash > ~/.local/share/bash-completion/completions/latchwork
  latchwork completions fish > ~/.config/fish/completions/latchwork.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}
