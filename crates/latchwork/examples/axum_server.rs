//! A web service on axum: a request queues a job, a task works it off, and a long poll waits for the result.
//!
//! Run it with `cargo run --example axum_server`. It serves on loopback, and is its own client. It needs the features
//! `async` and `serde`.

use std::error::Error;
use std::net::SocketAddr;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use latchwork::typed::{Json, TypedTable};
use latchwork::{Db, Options, Queue};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(serde::Serialize, serde::Deserialize)]
struct Report {
    words: usize,
}

#[derive(Clone)]
struct App {
    db: Db,
    texts: Queue,
    reports: TypedTable<u64, Json<Report>>,
}

fn failure(error: latchwork::Error) -> StatusCode {
    eprintln!("{error}");
    StatusCode::INTERNAL_SERVER_ERROR
}

async fn submit(State(app): State<App>, text: String) -> Result<String, StatusCode> {
    Ok(app.texts.push_async(text).await.map_err(failure)?.to_string())
}

/// A long poll. Any number may wait at once, and one whose client hangs up is simply dropped.
async fn report(State(app): State<App>, Path(id): Path<u64>) -> Result<axum::Json<Report>, StatusCode> {
    let mut watcher = app.reports.untyped().watch().map_err(failure)?;
    loop {
        match app.reports.get_async(id).await.map_err(failure)? {
            Some(report) => return Ok(axum::Json(report)),
            None => watcher.wait_async().await.map_err(failure)?,
        }
    }
}

/// It could as well run in other processes.
async fn work(app: App) -> latchwork::Result<()> {
    loop {
        let job = app.texts.claim_async().await?;
        let report = Report { words: String::from_utf8_lossy(job.value()).split_whitespace().count() };
        app.db
            .transact_async(async |mut tx| {
                app.reports.put_in(&mut tx, job.id(), &report)?;
                job.ack_in(&mut tx)
            })
            .await?;
    }
}

async fn request(server: SocketAddr, line: String, body: String) -> std::io::Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(server).await?, String::new());
    stream
        .write_all(format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?;
    stream.read_to_string(&mut response).await?;
    Ok(response.split_once("\r\n\r\n").unwrap_or_default().1.into())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let db = Options::new().open_async(directory.path()).await?;
    let app = App { texts: db.queue("texts")?, reports: db.table("reports")?.typed(), db };
    let routes = axum::Router::new().route("/texts", post(submit)).route("/reports/{id}", get(report));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let server = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, routes.with_state(app.clone())).into_future());

    let mut polls = Vec::new();
    for words in 0..100 {
        let id = request(server, "POST /texts".into(), "word ".repeat(words)).await?;
        polls.push(tokio::spawn(request(server, format!("GET /reports/{id}"), String::new())));
    }
    tokio::spawn(work(app));
    for (words, poll) in polls.into_iter().enumerate() {
        assert_eq!(poll.await??, format!(r#"{{"words":{words}}}"#));
    }
    println!("100 long polls were answered");
    // The worker is still waiting for a job, which does not hold up the runtime's shutdown.
    Ok(())
}
