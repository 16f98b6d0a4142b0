//! A real S3 server on loopback, with one bucket.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::support::wait_until;

pub const KEY_ID: &str = "TESTKEYID4711";
pub const SECRET: &str = "test-secret-0815";
pub const BUCKET: &str = "backups";

pub struct Minio {
    server: Child,
    pub port: u16,
}

impl Minio {
    /// `None`, with a word, if there is no such program. In CI that fails the test.
    #[allow(clippy::explicit_write, reason = "the harness captures `eprintln!`")]
    pub fn start(directory: &Path) -> Option<Self> {
        std::fs::create_dir_all(directory.join("data").join(BUCKET)).unwrap();
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/minio/bin/minio");
        loop {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let mut command = Command::new(if installed.exists() { &installed } else { Path::new("minio") });
            command.args([
                "server",
                "--quiet",
                "--certs-dir",
                "certs",
                "--address",
                &format!("127.0.0.1:{port}"),
                "data",
            ]);
            command.envs([
                ("MINIO_ROOT_USER", KEY_ID),
                ("MINIO_ROOT_PASSWORD", SECRET),
                ("MINIO_UPDATE", "off"),
                ("MINIO_BROWSER", "off"),
            ]);
            let Ok(server) =
                command.current_dir(directory).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
            else {
                assert!(
                    std::env::var_os("CI").is_none_or(|ci| ci != "true"),
                    "CI must run this test, which needs minio"
                );
                let test = std::thread::current();
                writeln!(std::io::stderr(), "SKIPPED {}: it needs minio", test.name().unwrap_or("a test"))
                    .unwrap();
                return None;
            };
            let mut minio = Self { server, port };
            wait_until("minio answers", || minio.server.try_wait().unwrap().is_some() || minio.is_ready());
            if minio.is_ready() {
                return Some(minio);
            }
            assert!(
                TcpListener::bind(("127.0.0.1", port)).is_err(),
                "minio ended, though nobody had taken its port"
            );
        }
    }

    fn is_ready(&self) -> bool {
        let ask = |mut stream: TcpStream| {
            let mut answer = String::new();
            stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nhost: 127.0.0.1\r\n\r\n")?;
            stream.read_to_string(&mut answer).map(|_| answer.starts_with("HTTP/1.0 200"))
        };
        TcpStream::connect(("127.0.0.1", self.port)).and_then(ask).unwrap_or(false)
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
