//! Snapshots as they come from another node: as a byte stream, and as transfer packets. Also any
//! other message that a node may be given.
//!
//! Whatever happens to them by accident, the receiver gets the sender's state or none. Forgeries
//! have right checksums and may say anything, but must cause no panic, hang or huge allocation.

#![no_main]

mod forgery;
mod packets;
mod peer;
mod streams;

use raft_disk_fuzz::Input;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut input = Input::new(data);
    let (as_packets, forged) = (input.any(), input.any());
    if data.len() % 3 == 0 {
        let steps = 40 + data.len().min(400);
        forgery::run(&mut |most| input.below(most as usize) as u64, steps);
        return;
    }
    if as_packets { packets::run(input, forged) } else { streams::run(input, forged) }
});
