//! The two ends of one request.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use crate::error::{Error, Refusal, Result};

/// The outcome of a request, to be awaited on any executor or [waited](Self::wait) for.
///
/// It always ends, as long as its node is ticked and polled or else dropped, and in one of three ways:
///
/// | outcome | meaning |
/// |---|---|
/// | `Ok` | it was done |
/// | [`Error::OutcomeUnknown`] | it may have taken effect, or may still do so |
/// | [`Error::Refused`], or any other error | it has had no effect, and never will |
///
/// Dropping it does not cancel the request.
#[derive(Debug)]
pub struct Request<T>(Option<oneshot::AsyncReceiver<Result<T>>>);

/// Whoever drops this has given the request up.
#[derive(Debug)]
pub struct Reply<T> {
    sender: Option<oneshot::Sender<Result<T>>>,
    may_take_effect: bool,
    _permit: Option<Permit>,
}

/// The memory that unfinished requests, or messages that have not been looked at, may hold.
#[derive(Debug, Default)]
pub struct Budget(Arc<AtomicU64>);

#[derive(Debug)]
pub struct Permit(Arc<AtomicU64>, u64);

impl Budget {
    const BYTES: u64 = 256 << 20;
    /// What each costs beside its own bytes.
    const OVERHEAD: u64 = 512;

    /// One alone may be of any size.
    pub fn take(&self, bytes: usize) -> Option<Permit> {
        let permit = Permit(self.0.clone(), bytes as u64 + Self::OVERHEAD);
        let before = self.0.fetch_add(permit.1, Relaxed);
        (before == 0 || before + permit.1 <= Self::BYTES).then_some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

pub fn channel<T>(permit: Option<Permit>) -> (Reply<T>, Request<T>) {
    let (sender, receiver) = oneshot::async_channel();
    (
        Reply { sender: Some(sender), may_take_effect: false, _permit: permit },
        Request(Some(receiver)),
    )
}

impl<T> Reply<T> {
    pub fn set_may_take_effect(&mut self, may_take_effect: bool) {
        self.may_take_effect = may_take_effect;
    }

    pub fn send(mut self, outcome: Result<T>) {
        // First, so that whoever hears the outcome finds room for the next request.
        self._permit = None;
        _ = self.sender.take().map(|sender| sender.send(outcome));
    }
}

impl Reply<()> {
    /// Tells all who wait for a shutdown how it has gone.
    pub fn send_all(replies: Vec<Self>, outcome: &Result<()>) {
        let cause = outcome.as_ref().err().map(|error| Arc::<str>::from(error.to_string()));
        for reply in replies {
            reply.send(cause.clone().map_or(Ok(()), |cause| Err(Error::NodeFailed { cause })));
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        let error = || match self.may_take_effect {
            true => Error::OutcomeUnknown,
            false => Error::Refused { reason: Refusal::Stopped, leader: None },
        };
        _ = self.sender.take().map(|sender| sender.send(Err(error())));
    }
}

impl<T> Request<T> {
    pub(super) fn failed(error: Error) -> Self {
        let (reply, request) = channel(None);
        reply.send(Err(error));
        request
    }

    /// Blocks until the request has ended. The thread that drives its node must not call this.
    pub fn wait(self) -> Result<T> {
        pollster::block_on(self)
    }

    /// The outcome if the request has ended, without blocking. It is given once.
    pub fn try_take(&mut self) -> Option<Result<T>> {
        self.0.as_ref()?;
        match Pin::new(self).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        }
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Some(receiver) = &mut self.0 else { return Poll::Ready(Err(Error::OutcomeUnknown)) };
        let outcome = std::task::ready!(Pin::new(receiver).poll(context));
        self.0 = None;
        Poll::Ready(outcome.unwrap_or(Err(Error::OutcomeUnknown)))
    }
}
