//! A write that has been accepted and may not be durable yet.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::engine::Engine;
use crate::error::Result;
use crate::log::Ticket;

/// Tells when a submitted write is durable: by blocking, by asking, or as a future on any executor.
///
/// One group's writes complete in the order of their submission, so the newest `Pending` stands
/// for all before it. Dropping it does not cancel the write.
#[derive(Clone)]
pub struct Pending {
    engine: Arc<Engine>,
    ticket: Ticket,
}

impl Pending {
    pub(super) fn new(engine: &Arc<Engine>, ticket: Ticket) -> Self {
        engine.leave(ticket);
        Pending { engine: engine.clone(), ticket }
    }

    /// Blocks until the write is durable, and does the I/O itself if nobody else is at it.
    pub fn wait(&self) -> Result<()> {
        self.engine.wait(self.ticket)
    }

    /// Whether the write is durable yet. An error means that it never will be acknowledged.
    pub fn is_durable(&self) -> Result<bool> {
        Ok(self.engine.poll(self.ticket, None)?.is_ready())
    }
}

impl Future for Pending {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.engine.poll(self.ticket, Some(context.waker()))
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}
