//! What a client asks for.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Name;

/// Whether others may hold a lock at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Other shared holders may.
    Shared,
    /// Nobody may.
    Exclusive,
}

/// Who goes first among those that wait. Within a level it is who came first, and
/// [`OVERTAKES`](crate::limits::OVERTAKES) bounds how long a lower level is passed over.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// For work in the background.
    Low,
    /// The default.
    #[default]
    Normal,
    /// For work that someone is waiting for.
    High,
}

impl Priority {
    pub(crate) const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];
}

/// A lock, and how it is wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) name: Name,
    pub(crate) mode: Mode,
    pub(crate) priority: Priority,
    pub(crate) timeout: Option<Duration>,
}

impl Request {
    /// For a lock in either mode, at normal priority, however long that takes.
    #[inline]
    pub fn new(name: impl Into<Name>, mode: Mode) -> Self {
        Self { name: name.into(), mode, priority: Priority::Normal, timeout: None }
    }

    /// For a lock that nobody else holds.
    #[inline]
    pub fn exclusive(name: impl Into<Name>) -> Self {
        Self::new(name, Mode::Exclusive)
    }

    /// For a lock that nobody holds exclusively.
    #[inline]
    pub fn shared(name: impl Into<Name>) -> Self {
        Self::new(name, Mode::Shared)
    }

    /// At another priority.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Gives up after so long. With zero it takes the lock only if it need not queue, and waits just
    /// for the server to say.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    #[inline]
    pub(crate) fn is_try(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }
}
