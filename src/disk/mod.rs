//! Files as the three kinds use them: named, aligned, and with errors that say where.

mod aligned;
mod appender;
mod dir;
mod name;
mod scanner;
mod window;

pub use aligned::AlignedBuf;
pub use appender::{Appender, SYNC_INTERVAL};
pub use dir::{Dir, Handle};
pub use name::{Name, SnapshotName, Stage};
pub use scanner::{Found, Scanner};
pub use window::Window;
