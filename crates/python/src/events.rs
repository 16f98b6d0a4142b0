//! Passing the library's events to `logging`.
//!
//! An event may come under a latch, or on a thread that must never wait for the interpreter lock. So a thread of its own logs
//! it. They are rare.

use std::cell::RefCell;
use std::fmt::{Debug, Write};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::{callback, imports};

thread_local! {
    /// Set while this thread will log its own events in a moment.
    static KEPT: RefCell<Option<Vec<Line>>> = const { RefCell::new(None) };
}

struct Line {
    /// As `logging` numbers it.
    level: u8,
    text: String,
}

impl Line {
    fn log(self, py: Python<'_>) {
        if let Err(error) =
            imports::class(py, "log").and_then(|log| callback::call(&log, (self.level, self.text)))
        {
            error.write_unraisable(py, None);
        }
    }
}

pub fn install() {
    // This copy of `tracing` is the module's own, so only a second import finds it set.
    let _ = tracing::subscriber::set_global_default(ToLogging);
}

/// Runs `call`, and logs its events before it returns, since the program may end at once.
pub fn logged_at_once<T>(py: Python<'_>, call: impl FnOnce() -> T) -> T {
    let enclosing = KEPT.replace(Some(Vec::new()));
    let outcome = call();
    KEPT.replace(enclosing).into_iter().flatten().for_each(|line| line.log(py));
    outcome
}

struct ToLogging;

impl Subscriber for ToLogging {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let (mut text, mut details) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(details, " {name}={value:?}"),
            };
        });
        let level = if *event.metadata().level() == Level::INFO { 20 } else { 30 };
        let mut line =
            Some(Line { level, text: if details.is_empty() { text } else { format!("{text}:{details}") } });
        let _ = KEPT.try_with(|kept| kept.borrow_mut().as_mut().map(|lines| lines.extend(line.take())));
        if let Some(line) = line {
            // If there can be no thread, the event is lost.
            let _ = latchwork::Thread::spawn("latchwork-event", || _ = Python::try_attach(|py| line.log(py)));
        }
    }

    // The library has no spans.

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
