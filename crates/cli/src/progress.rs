//! Progress on standard error: only on a terminal, only once the work has proved long, never
//! in colour, and gone without trace when dropped.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

const FIRST_DRAW: Duration = Duration::from_millis(200);
const REDRAW: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Progress(Option<Shown>);

struct Shown {
    bar: ProgressBar,
    /// Dropping this stops the thread.
    alive: Sender<()>,
    ticker: JoinHandle<()>,
}

impl Progress {
    /// Work that is measured in bytes.
    pub fn bytes(label: &'static str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{prefix} [{wide_bar}] {bytes}/{total_bytes}, {eta} left",
            None => "{prefix} {spinner} {bytes}, {elapsed}",
        };
        Self::start(label, total, template)
    }

    /// Work that cannot tell how far it has come.
    pub fn spinner(label: &'static str) -> Self {
        Self::start(label, None, "{prefix} {spinner} {elapsed}")
    }

    fn start(label: &'static str, total: Option<u64>, template: &str) -> Self {
        if !std::io::stderr().is_terminal() {
            return Self(None);
        }
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> ").tick_chars("-\\|/ "))
            .with_prefix(label);
        let (alive, dropped) = mpsc::channel();
        let drawn = bar.clone();
        let ticker = std::thread::Builder::new().spawn(move || {
            let outlasts = |time| dropped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if outlasts(FIRST_DRAW) {
                drawn.set_draw_target(ProgressDrawTarget::stderr());
                drawn.tick();
                while outlasts(REDRAW) {
                    drawn.tick();
                }
            }
        });
        Self(ticker.ok().map(|ticker| Shown { bar, alive, ticker }))
    }

    /// Has `print` write to the terminal, above the bar.
    pub fn beside(&self, print: impl FnOnce()) {
        match &self.0 {
            Some(shown) => shown.bar.suspend(print),
            None => print(),
        }
    }

    pub fn advance(&self, bytes: usize) {
        if let Some(shown) = &self.0 {
            shown.bar.inc(bytes as u64);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(Shown { bar, alive, ticker }) = self.0.take() {
            drop(alive);
            _ = ticker.join();
            bar.finish_and_clear();
        }
    }
}
