//! The one error type of every crate.

/// The result of anything in Warploom that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: its kind, and one line that gives the offending values and the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Whose fault an [`Error`] is, and so what may cure it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense on any device.
    Invalid,
    /// The request is sound, but this target or plan cannot serve it.
    Unsupported,
    /// The host or the device has too little memory.
    OutOfMemory,
    /// The device or its driver failed, or is absent.
    Device,
    /// A file could not be read or written.
    Io,
    /// The caller asked for a running product to stop.
    Interrupted,
    /// A bug in Warploom.
    Internal,
}

impl Error {
    /// Makes an error, for adapters that report their own failures in Warploom's terms.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Formats an [`Error`] of the named [`ErrorKind`].
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] of the named [`ErrorKind`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error!($kind, $($message)+));
        }
    };
}
