//! A proxy in front of the tests' own S3 server, which counts requests and fails them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Pass,
    /// The connection closes, and the server hears nothing.
    Dropped,
    Unavailable,
    /// The answer quotes the request, as S3's does for a bad signature.
    Forbidden,
    Delayed(Duration),
    /// It takes effect, and the connection closes before the answer, or in the middle of it.
    AnswerLost,
    AnswerCut,
    /// It fails at once, and takes effect after so long.
    Late(Duration),
    /// A create is said to have succeeded, though the name was taken.
    Unconditional,
    /// It waits until `is_parking_over`.
    Parked,
}

/// It is given the request's first line.
type Rule = Box<dyn FnMut(&str) -> Fate + Send>;

pub struct State {
    rule: Rule,
    pub requests: u64,
    pub is_parking_over: bool,
    is_over: bool,
}

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State {
            rule: Box::new(|_| Fate::Pass),
            requests: 0,
            is_parking_over: false,
            is_over: false,
        }));
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::clone(&state) };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.lock().unwrap().is_over) {
                let state = Arc::clone(&state);
                // Its client may have been killed.
                std::thread::spawn(move || serve(client, server, &state).ok());
            }
        });
        proxy
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn judge_by(&self, rule: impl FnMut(&str) -> Fate + Send + 'static) {
        self.state().rule = Box::new(rule);
    }

    /// One request in six meets some fault.
    pub fn be_unreliable(&self, mut rng: fastrand::Rng) {
        self.judge_by(move |_| match rng.u8(..48) {
            0 => Fate::Dropped,
            1 => Fate::Unavailable,
            2..4 => Fate::Delayed(Duration::from_millis(rng.u64(..150))),
            4..6 => Fate::AnswerLost,
            6 => Fate::AnswerCut,
            7 => Fate::Late(Duration::from_millis(rng.u64(..3000))),
            _ => Fate::Pass,
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.judge_by(|_| Fate::Dropped);
        self.state().is_parking_over = true;
        self.state().is_over = true;
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// One request for each connection.
fn serve(mut client: TcpStream, server: u16, state: &Mutex<State>) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(client.try_clone()?), String::new());
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length =
        head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    state.lock().unwrap().requests += 1;
    let fate = (state.lock().unwrap().rule)(head.lines().next().unwrap());
    while fate == Fate::Parked && !state.lock().unwrap().is_parking_over {
        std::thread::sleep(Duration::from_millis(10));
    }
    let forward = || {
        let (mut server, mut answer) = (TcpStream::connect(("127.0.0.1", server))?, Vec::new());
        server.write_all(&[head.trim_end().as_bytes(), b"\r\nconnection: close\r\n\r\n", &body].concat())?;
        server.read_to_end(&mut answer).map(|_| answer)
    };
    let made_up = |status: &str, body: &str| {
        format!(
            "HTTP/1.1 {status}\r\netag: \"0\"\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .into_bytes()
    };
    let answer = match fate {
        Fate::Pass | Fate::Parked => forward()?,
        Fate::Dropped => Vec::new(),
        Fate::Unavailable => made_up("503 Service Unavailable", "<Error><Code>SlowDown</Code></Error>"),
        Fate::Forbidden => made_up(
            "403 Forbidden",
            &format!("<Error><Code>SignatureDoesNotMatch</Code><Request>{head}</Request></Error>"),
        ),
        Fate::Delayed(time) => {
            std::thread::sleep(time);
            forward()?
        }
        Fate::AnswerLost => forward().map(|_| Vec::new())?,
        Fate::AnswerCut => forward().map(|answer| answer[..answer.len() * 9 / 10].into())?,
        Fate::Late(time) => {
            client.write_all(&made_up("500 Internal Server Error", ""))?;
            std::thread::sleep(time);
            return forward().map(drop);
        }
        Fate::Unconditional => Some(forward()?)
            .filter(|answer| !answer.starts_with(b"HTTP/1.1 412"))
            .unwrap_or_else(|| made_up("200 OK", "")),
    };
    client.write_all(&answer)
}
