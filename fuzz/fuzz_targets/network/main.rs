//! Snapshots as they come from another node: as a byte stream, and as transfer packets.
//!
//! Whatever happens to them by accident, the receiver gets the sender's state or none. Forgeries
//! have right checksums and may say anything, but must cause no panic, hang or huge allocation.

#![no_main]

mod packets;
mod peer;
mod streams;

use raft_disk_fuzz::Input;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut input = Input::new(data);
    let (as_packets, forged) = (input.any(), input.any());
    if as_packets { packets::run(input, forged) } else { streams::run(input, forged) }
});
