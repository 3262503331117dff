//! Three hosts in one process, each with many groups of three voters.

mod busy;
mod documented;
mod idle;
mod ours;

use super::{Row, row};

const HOSTS: [u64; 3] = [1, 2, 3];

pub fn rows() -> Vec<Row> {
    vec![
        row("host/idle", idle::cost),
        row("host/100000-groups", idle::scale),
        row("host/busy", busy::commit),
        row("host/restore", busy::restore),
    ]
}
