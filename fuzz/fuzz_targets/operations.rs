//! Sequences of operations, with crashes and faults, against the model of the crash tests.

#![no_main]

#[allow(dead_code, unused_imports, reason = "the tests use more of it")]
#[path = "../../tests/crash/workload/mod.rs"]
mod workload;

// For its limit on allocations.
use raft_disk_fuzz as _;

libfuzzer_sys::fuzz_target!(|data: &[u8]| workload::run_bytes(data));
