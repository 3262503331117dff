//! The private decoders, for the targets in `fuzz/`. No ordinary build has this module.

pub use crate::disk::Name;
pub use crate::format::*;
