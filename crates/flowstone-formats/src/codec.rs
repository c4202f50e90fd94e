//! [`Codec`]: Flowstone's values as TensorFlow's protobuf messages.

use flowstone_tensor::{Bytes, Result, error};
use prost::Message;

/// A value that TensorFlow stores as a protobuf message.
///
/// ```
/// # use flowstone_formats::Codec;
/// # use flowstone_tensor::Tensor;
/// let bytes = Tensor::from([1, 2]).encode().unwrap();
/// assert_eq!(Tensor::decode(bytes.into()).unwrap(), Tensor::from([1, 2]));
/// ```
pub trait Codec: Sized {
    /// The message.
    type Proto: Message + Default;

    /// The value that a message describes.
    fn from_proto(proto: Self::Proto) -> Result<Self>;

    /// The message that describes this value.
    fn to_proto(&self) -> Result<Self::Proto>;

    /// Reads the binary form. The value keeps no reference to `bytes`.
    fn decode(bytes: Bytes) -> Result<Self> {
        Self::from_proto(decode_message(bytes)?)
    }

    /// Writes the binary form.
    fn encode(&self) -> Result<Vec<u8>> {
        Ok(self.to_proto()?.encode_to_vec())
    }
}

/// Reads a message's binary form; `INVALID_ARGUMENT` if it is malformed.
pub fn decode_message<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|cause| {
        let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
        error!(InvalidArgument, "Invalid {name}, truncated or damaged: {cause}")
    })
}
