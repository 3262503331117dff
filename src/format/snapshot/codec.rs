//! The messages that `build.rs` generates, under the same names and calls for either library.

pub use generated::{Chunk, Descriptor, Header, Part, Trailer};
pub use library::*;

#[allow(warnings, clippy::all, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/raft_disk.snapshot.rs"));
}

#[cfg(feature = "protobuf-codec")]
mod library {
    use bytes::Bytes;
    use protobuf::{CodedInputStream, CodedOutputStream, Message};

    pub use super::generated::Part_oneof_check::checksum as Checksum;
    pub use super::generated::Part_oneof_kind as Kind;
    pub use Kind::{chunk as ChunkKind, header as HeaderKind, trailer as TrailerKind};

    pub fn encoded_len(message: &impl Message) -> usize {
        message.compute_size() as usize
    }

    /// `out` has the message's [`encoded_len`].
    pub fn encode(message: &impl Message, out: &mut [u8]) {
        message.write_to(&mut CodedOutputStream::bytes(out)).expect("the message fits");
    }

    /// The message's `bytes` fields share the memory of `bytes`.
    pub fn decode<M: Message>(bytes: &Bytes) -> Option<M> {
        let mut input = CodedInputStream::from_carllerche_bytes(bytes);
        // Without a limit, the library believes a length that reaches past the end of the input.
        input.push_limit(bytes.len() as u64).ok()?;
        M::parse_from(&mut input).ok()
    }
}

#[cfg(not(feature = "protobuf-codec"))]
mod library {
    use bytes::Bytes;
    use prost::Message;

    pub use super::generated::part::Check::Checksum;
    pub use super::generated::part::Kind;
    pub use Kind::{Chunk as ChunkKind, Header as HeaderKind, Trailer as TrailerKind};

    pub fn encoded_len(message: &impl Message) -> usize {
        message.encoded_len()
    }

    /// `out` has the message's [`encoded_len`].
    pub fn encode(message: &impl Message, mut out: &mut [u8]) {
        message.encode(&mut out).expect("the message fits");
    }

    /// The message's `bytes` fields share the memory of `bytes`.
    pub fn decode<M: Message + Default>(bytes: &Bytes) -> Option<M> {
        M::decode(bytes.clone()).ok()
    }
}
