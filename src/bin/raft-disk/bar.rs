//! The progress bar. It is drawn on standard error, if that is a terminal and the work is long.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use raft_disk::inspect::Progress;

const QUIET_AT_FIRST: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Bar {
    bar: ProgressBar,
    started: Instant,
}

impl Bar {
    /// Output that `streams` to the terminal would be mixed with a bar, and is progress enough.
    pub fn new(streams: bool) -> Self {
        let is_hidden = streams && io::stdout().is_terminal();
        let bar = if is_hidden { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}");
        bar.set_style(style.expect("the template is valid"));
        Bar { bar, started: Instant::now() }
    }

    pub fn show(&self, Progress { stage, done, total, .. }: Progress) {
        if self.bar.is_hidden() || self.started.elapsed() < QUIET_AT_FIRST {
            return;
        }
        if self.bar.length() != Some(total) || self.bar.message() != stage {
            self.bar.set_length(total);
            self.bar.set_message(stage);
        }
        self.bar.set_position(done);
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }
}
