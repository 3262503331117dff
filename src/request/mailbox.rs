//! A queue from any thread to the one that polls.

use std::task::Waker;

use crate::sync::Mutex;

pub struct Mailbox<T>(Mutex<Mail<T>>);

struct Mail<T> {
    items: Vec<T>,
    /// Taken by the first item, so that a burst wakes once.
    waker: Option<Waker>,
    is_closed: bool,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Mailbox(Mutex::new(Mail { items: Vec::new(), waker: None, is_closed: false }))
    }
}

impl<T> Mailbox<T> {
    pub fn post(&self, item: T) {
        let mut mail = self.0.lock();
        if mail.is_closed {
            // The lock first, because dropping a reply wakes whoever waits for it.
            return drop((mail, item));
        }
        mail.items.push(item);
        let waker = mail.waker.take();
        drop(mail);
        waker.into_iter().for_each(Waker::wake);
    }

    /// `waker` is woken by the next item.
    pub fn take(&self, waker: Option<&Waker>) -> Vec<T> {
        let mut mail = self.0.lock();
        if let Some(waker) =
            waker.filter(|it| mail.waker.as_ref().is_none_or(|old| !old.will_wake(it)))
        {
            mail.waker = Some(waker.clone());
        }
        std::mem::take(&mut mail.items)
    }

    /// Drops all that waits, and all that comes later.
    pub fn close(&self) {
        self.0.lock().is_closed = true;
        self.take(None);
    }
}
