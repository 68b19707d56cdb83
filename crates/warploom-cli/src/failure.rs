//! How a command ends when it does not succeed.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ContextKind;
use clap::error::ErrorKind::{ArgumentConflict, MissingRequiredArgument};

/// What a command, or a step of one, returns.
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

/// Why a command stopped.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The parser refused the arguments, or they ask for help.
    Arguments(clap::Error),
    /// The arguments parse, but make no sense. The exit status is 2.
    Usage(String),
    /// The work failed. The exit status is 1.
    Failed(String),
    /// Whoever read the output has seen enough, which is no fault.
    ClosedPipe,
}

impl Failure {
    /// Takes an invalid request as wrong usage, for a request that is made of arguments alone.
    pub(crate) fn of_argument(error: warploom::Error) -> Self {
        if error.kind() == warploom::ErrorKind::Invalid {
            Self::Usage(error.to_string())
        } else {
            error.into()
        }
    }

    /// Says what happened, and gives the exit status.
    pub(crate) fn report(self) -> ExitCode {
        let (status, message) = match self {
            // The parser's own message would first repeat the value, however many lines it has.
            Self::Arguments(ref error)
                if let (Some(argument), Some(cause)) =
                    (error.get(ContextKind::InvalidArg), error.source()) =>
            {
                (2, format!("{argument}: {cause}"))
            }
            // These name their cause in the first paragraph. The usage that follows would only bury it.
            Self::Arguments(error) if matches!(error.kind(), ArgumentConflict | MissingRequiredArgument) => {
                let text = error.to_string();
                let words = text.split("\n\n").next().unwrap_or_default().split_whitespace().skip(1);
                (2, words.collect::<Vec<_>>().join(" "))
            }
            Self::Arguments(error) => error.exit(),
            Self::Usage(message) => (2, message),
            Self::Failed(message) => (1, message),
            Self::ClosedPipe => return ExitCode::SUCCESS,
        };
        tell(format_args!("error: {message}"));
        ExitCode::from(status)
    }
}

impl From<warploom::Error> for Failure {
    fn from(error: warploom::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// For writes to standard output. An error about a file should name the file instead.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Failed(format!("cannot write the output: {error}")),
        }
    }
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub(crate) fn tell(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}
