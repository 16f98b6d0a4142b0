//! How typed values become the bytes that are stored, and come back.

use super::Cause;

/// The format of a [`TypedTable`](super::TypedTable)'s values. `Vec<u8>`, `String` and `i64`, which is stored as a counter is,
/// are each their own. For another, implement this on a type of yours.
pub trait Codec {
    /// What is read.
    type Value;
    /// What is written, which may be a borrowed form of that.
    type Given: ?Sized;

    /// The bytes to store.
    fn encode(value: &Self::Given) -> Result<Vec<u8>, Cause>;

    /// The value that such bytes stand for.
    fn decode(bytes: Vec<u8>) -> Result<Self::Value, Cause>;
}

impl Codec for Vec<u8> {
    type Value = Self;
    type Given = [u8];

    fn encode(value: &[u8]) -> Result<Vec<u8>, Cause> {
        Ok(value.into())
    }

    fn decode(bytes: Vec<u8>) -> Result<Self, Cause> {
        Ok(bytes)
    }
}

impl Codec for String {
    type Value = Self;
    type Given = str;

    fn encode(value: &str) -> Result<Vec<u8>, Cause> {
        Ok(value.into())
    }

    fn decode(bytes: Vec<u8>) -> Result<Self, Cause> {
        Ok(Self::from_utf8(bytes)?)
    }
}

impl Codec for i64 {
    type Value = Self;
    type Given = Self;

    fn encode(value: &Self) -> Result<Vec<u8>, Cause> {
        Ok(value.to_string().into())
    }

    fn decode(bytes: Vec<u8>) -> Result<Self, Cause> {
        Ok(str::from_utf8(bytes.trim_ascii())?.parse()?)
    }
}

/// Values of the type `T` as JSON, which Python reads with `values="json"`.
#[cfg(feature = "serde")]
#[derive(Debug)]
pub struct Json<T>(std::marker::PhantomData<fn() -> T>);

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Codec for Json<T> {
    type Value = T;
    type Given = T;

    fn encode(value: &T) -> Result<Vec<u8>, Cause> {
        Ok(serde_json::to_vec(value)?)
    }

    fn decode(bytes: Vec<u8>) -> Result<T, Cause> {
        Ok(serde_json::from_slice(&bytes)?)
    }
}
