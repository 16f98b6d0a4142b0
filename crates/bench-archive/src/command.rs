//! Running the `latchwork` command.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::Bench;

/// It is killed when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Cost {
    pub seconds: f64,
    pub private_megabytes: f64,
}

impl Bench<'_> {
    /// `URL` among the arguments stands for the archive's.
    pub fn command(&self, args: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("latchwork"));
        command.args(args.split(' ').map(|arg| arg.replace("URL", &self.url))).current_dir(&self.directory);
        command.stdout(Stdio::null());
        Ok(command)
    }

    pub fn start(&self, args: &str) -> Result<Running> {
        Ok(Running(self.command(args)?.spawn()?))
    }

    pub fn run(&self, args: &str) -> Result<Cost> {
        let (began, mut running, mut most_kilobytes) = (Instant::now(), self.start(args)?, 0);
        loop {
            if let Some(status) = running.0.try_wait()? {
                ensure!(status.success(), "latchwork {args}: {status}");
                return Ok(Cost {
                    seconds: began.elapsed().as_secs_f64(),
                    private_megabytes: most_kilobytes as f64 * 1024e-6,
                });
            }
            let status = std::fs::read_to_string(format!("/proc/{}/status", running.0.id()))?;
            let private =
                |line: &str| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok();
            most_kilobytes = most_kilobytes.max(status.lines().find_map(private).unwrap_or(0));
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
