//! Protobuf messages, under the same calls for either library.

pub use library::*;

pub fn to_vec(message: &impl Message) -> Vec<u8> {
    let mut bytes = vec![0; encoded_len(message)];
    encode(message, &mut bytes);
    bytes
}

#[cfg(feature = "protobuf-codec")]
mod library {
    use bytes::Bytes;
    pub use protobuf::Message;
    use protobuf::{CodedInputStream, CodedOutputStream};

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
    pub use prost::Message;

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
