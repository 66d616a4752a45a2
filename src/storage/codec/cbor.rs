//! CBOR encoding of stored values.

/// Encodes `value` as CBOR. Cannot fail: the output is in memory, and CBOR can represent every
/// value of the stored types.
pub fn encode_cbor(value: &impl minicbor::Encode<()>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    minicbor::encode(value, &mut bytes).expect("every stored value can be encoded");
    bytes
}
