//! Why a command stopped, and the exit status that says so.

use std::fmt::Display;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The answer is no: the key is missing, or the check found problems.
    Negative,
    Error,
    /// A commit may or may not have taken effect.
    OutcomeUnknown,
    Interrupted,
    /// Whoever was reading the output has seen enough.
    ClosedPipe,
    /// The user's program has ended with this status.
    Program(u8),
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: Kind,
    /// One line, or nothing for a quiet end.
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self::of_kind(Kind::Error, message)
    }

    pub fn of_kind(kind: Kind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub fn quiet(kind: Kind) -> Self {
        Self::of_kind(kind, "")
    }

    /// A fault in an input, whose name [`Failure::within`] adds later.
    pub fn at_line(line: u64, cause: impl Display) -> Self {
        Self::new(format!("line {line}: {cause}"))
    }

    /// Names the input that an error is about.
    pub fn within(mut self, name: impl Display) -> Self {
        if self.kind == Kind::Error {
            self.message = format!("{name}: {}", self.message);
        }
        self
    }

    /// Adds what became of the work.
    pub fn leaving(mut self, state: impl Display) -> Self {
        let cause = match self.kind {
            Kind::Interrupted => "interrupted",
            _ => &self.message,
        };
        self.message = format!("{cause} ({state})");
        self
    }

    pub fn exit_status(&self) -> u8 {
        match self.kind {
            Kind::ClosedPipe => 0,
            Kind::Negative => 1,
            Kind::Error => 2,
            Kind::OutcomeUnknown => 3,
            Kind::Interrupted => 130,
            Kind::Program(status) => status,
        }
    }
}

impl From<latchwork_archive::Error> for Failure {
    fn from(error: latchwork_archive::Error) -> Self {
        match error {
            latchwork_archive::Error::Database(error) => error.into(),
            latchwork_archive::Error::Stopped => Self::quiet(Kind::Interrupted),
            _ => Self::new(error.to_string()),
        }
    }
}

impl From<latchwork::Error> for Failure {
    fn from(error: latchwork::Error) -> Self {
        match error {
            latchwork::Error::Interrupted => Self::quiet(Kind::Interrupted),
            latchwork::Error::OutcomeUnknown { .. } => Self::of_kind(Kind::OutcomeUnknown, error.to_string()),
            _ => Self::new(error.to_string()),
        }
    }
}
