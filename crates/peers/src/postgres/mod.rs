//! The latch, log and pool workloads inside PostgreSQL's backends.
//!
//! Each client of the harness opens a connection and calls one function of `extension.c`. Its
//! backend then runs the whole loop, while the client sleeps.

mod connection;
pub mod pgbench;
pub mod server;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use latchwork_bench::harness::{Board, Client, Workload};
use latchwork_bench::latch::verify_counter;
use latchwork_bench::pool::warm_up_reads;
use latchwork_bench::random::draw;
use latchwork_bench::verify;

use server::{Config, Installation, Server};

#[derive(Clone, Copy)]
pub enum Loop {
    Latch { readers: u64 },
    Log { size: usize, synced: bool },
    Pool { pages: u64 },
}

pub struct Backends<'a> {
    pub postgres: &'a Installation,
    pub data: &'a Path,
    pub config: Config,
    pub work: Loop,
}

/// Makes a cluster whose log segments have all been written once. With `tables`, it also gets the
/// pool's pages and `pgbench`'s rows.
pub fn create(
    postgres: &Installation,
    data: &Path,
    config: Config,
    tables: Option<(u64, u64)>,
) -> Result<()> {
    postgres.create_cluster(data)?;
    let _server = postgres.start(data, Config { growing: true, ..config })?;
    let connection = postgres.connect()?;
    connection.query(&format!("SELECT bench_fill_log({})", config.log_mebibytes))?;
    connection.query("CHECKPOINT")?;
    if let Some((pages, keys)) = tables {
        // Each row is too large to share its page, at this fill factor.
        connection.query(&format!(
            "CREATE TABLE pages WITH (fillfactor = 10) AS
             SELECT repeat('x', 600) FROM generate_series(1, {pages})"
        ))?;
        pgbench::create_tables(postgres, keys)?;
    }
    Ok(())
}

impl Backends<'_> {
    /// The number that the workload makes grow, if any.
    fn odometer(&self) -> Result<u64> {
        let sql = match self.work {
            Loop::Latch { .. } => "SELECT bench_counter()",
            Loop::Log { .. } => "SELECT pg_current_wal_insert_lsn() - '0/0'",
            Loop::Pool { .. } => return Ok(0),
        };
        Ok(self.postgres.connect()?.query(sql)?.parse()?)
    }
}

impl Workload for Backends<'_> {
    type Host = Server;

    fn board_directory(&self) -> Option<&Path> {
        Some(&self.postgres.private)
    }

    fn open(&self) -> Result<Server> {
        let server = self.postgres.start(self.data, self.config)?;
        match self.work {
            Loop::Latch { .. } => {}
            // Touches all of the log's buffers.
            Loop::Log { .. } => _ = self.postgres.connect()?.query("SELECT bench_fill_log(17)")?,
            Loop::Pool { pages } => {
                self.postgres.connect()?.query(&format!("SELECT bench_fill_pool('pages', {pages})"))?;
            }
        }
        Ok(server)
    }

    fn prepare(&self, _: &Server, board: &Board) -> Result<()> {
        if let Loop::Log { .. } = self.work {
            // Recycles the segments of the run before.
            self.postgres.connect()?.query("CHECKPOINT")?;
        }
        board.note(0).store(self.odometer()?, Relaxed);
        Ok(())
    }

    fn client(&self, _: Option<&Server>, client: &Client) -> Result<()> {
        let (function, arguments) = match self.work {
            Loop::Latch { readers } => ("latch", readers.to_string()),
            Loop::Log { size, synced } => ("log", format!("{size}, {}", u8::from(synced))),
            Loop::Pool { pages } => {
                let warm_up = warm_up_reads(client.board.scores().len(), pages);
                ("pool", format!("'pages', {pages}, {warm_up}"))
            }
        };
        let board = connection::quoted(client.board.path().context("the board has no file")?);
        let seed = draw(client.board.stamp(), client.id, 0) >> 2;
        let connection = self.postgres.connect()?;
        let answer = connection.query(&format!("SELECT bench_{function}({board}, {seed}, {arguments})"))?;
        let score = client.score();
        for (field, number) in [&score.done, &score.counted, &score.tally].iter().zip(answer.split(' ')) {
            field.store(number.parse()?, Relaxed);
        }
        client.finish();
        Ok(())
    }

    fn verify(&self, _: &Server, board: &Board) -> Result<()> {
        let grown = self.odometer()? - board.note(0).load(Relaxed);
        match self.work {
            Loop::Latch { .. } => verify_counter(grown, board)?,
            Loop::Log { size, .. } => {
                let done = board.total(|score| &score.done);
                verify!(grown >= done * size as u64, "{done} inserts grew the log by {grown} bytes");
            }
            // Each read was checked as it was made.
            Loop::Pool { .. } => {}
        }
        Ok(())
    }
}
