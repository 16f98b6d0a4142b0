//! The types that a key may have, and those that may be given for each.

use super::Cause;
use super::tuple::{self, Element};

/// The type of a [`TypedTable`](super::TypedTable)'s keys, which sort as their values do.
///
/// | Type | Stored as | In Python |
/// |---|---|---|
/// | `String`, `Vec<u8>` | Its own bytes | `keys="text"`, `keys="bytes"` |
/// | An integer, a float, `bool`, or with the feature `uuid` a `Uuid` | A tuple of one | `keys="int"`, for an integer |
/// | A tuple of up to six of all those, of `Option`s of them, and of further tuples | FoundationDB's tuple encoding | `keys="tuple"` |
pub trait Key: sealed::Key {}

/// What may be given for the first parts of a key `K`, or all of them. For a `String` or a `Vec<u8>`, that is its first bytes.
pub trait Prefix<K>: sealed::Prefix<K> {}

/// What may be given for a whole key `K`: a `K`, or the same with references for its strings and bytes.
pub trait AsKey<K>: Prefix<K> {}

pub(super) mod sealed {
    use super::{Cause, Element};

    pub trait Key: Sized {
        const IS_TUPLE: bool = true;
        fn decode(bytes: &[u8]) -> Result<Self, Cause>;
    }

    pub trait Prefix<K> {
        fn encode(&self) -> Vec<u8>;
    }

    pub trait Part: Sized {
        fn from_element(element: Element) -> Option<Self>;
    }

    pub trait AsPart<P> {
        fn to_element(&self) -> Element;
    }
}

use sealed::{AsPart, Part};

impl<K: sealed::Key> Key for K {}
impl<K, T: sealed::Prefix<K> + ?Sized> Prefix<K> for T {}
impl<K, T: AsKey<K> + ?Sized> AsKey<K> for &T {}

impl<K, T: sealed::Prefix<K> + ?Sized> sealed::Prefix<K> for &T {
    fn encode(&self) -> Vec<u8> {
        (**self).encode()
    }
}

impl<P, T: AsPart<P> + ?Sized> AsPart<P> for &T {
    fn to_element(&self) -> Element {
        (**self).to_element()
    }
}

/// Reads `bytes` as the tuple `T`. `name` is that of the key's type.
fn decode_tuple<T: Part>(bytes: &[u8], name: &str) -> Result<T, Cause> {
    T::from_element(Element::Tuple(tuple::unpack(bytes)?))
        .ok_or_else(|| format!("the key is not of the type {name}").into())
}

/// For a type that is one element, and as a key a tuple of that.
macro_rules! scalar {
    ($type:ty, $variant:ident, $to:expr, $from:expr) => {
        impl Part for $type {
            fn from_element(element: Element) -> Option<Self> {
                if let Element::$variant(value) = element { $from(value) } else { None }
            }
        }
        impl AsPart<$type> for $type {
            fn to_element(&self) -> Element {
                Element::$variant($to(*self))
            }
        }
        impl sealed::Key for $type {
            fn decode(bytes: &[u8]) -> Result<Self, Cause> {
                decode_tuple(bytes, stringify!($type)).map(|(value,)| value)
            }
        }
        impl sealed::Prefix<$type> for $type {
            fn encode(&self) -> Vec<u8> {
                tuple::pack(&[AsPart::<$type>::to_element(self)])
            }
        }
        impl AsKey<$type> for $type {}
    };
}

macro_rules! integers {
    ($($type:ty)*) => {$(scalar!($type, Int, i128::from, |number| <$type>::try_from(number).ok());)*};
}

integers!(i8 i16 i32 i64 i128 u8 u16 u32 u64);
scalar!(f32, Float, f32::from, Some);
scalar!(f64, Double, f64::from, Some);
scalar!(bool, Bool, bool::from, Some);
#[cfg(feature = "uuid")]
scalar!(uuid::Uuid, Uuid, uuid::Uuid::into_bytes, |bytes| Some(uuid::Uuid::from_bytes(bytes)));

/// For a type that as a key is its own bytes, and those that may be `given` for it.
macro_rules! string {
    ($type:ty, $variant:ident, $decode:expr, $($given:ty $(where $length:ident)?),*) => {
        impl Part for $type {
            fn from_element(element: Element) -> Option<Self> {
                if let Element::$variant(value) = element { Some(value) } else { None }
            }
        }
        impl sealed::Key for $type {
            const IS_TUPLE: bool = false;
            fn decode(bytes: &[u8]) -> Result<Self, Cause> {
                $decode(bytes)
            }
        }
        $(
            impl$(<const $length: usize>)? AsPart<$type> for $given {
                fn to_element(&self) -> Element {
                    Element::$variant(self[..].to_owned())
                }
            }
            impl$(<const $length: usize>)? sealed::Prefix<$type> for $given {
                fn encode(&self) -> Vec<u8> {
                    self[..].into()
                }
            }
            impl$(<const $length: usize>)? AsKey<$type> for $given {}
        )*
    };
}

string!(String, Text, |bytes| Ok(str::from_utf8(bytes)?.into()), String, str);
string!(Vec<u8>, Bytes, |bytes| Ok(Vec::from(bytes)), Vec<u8>, [u8], [u8; N] where N);

impl<P: Part> Part for Option<P> {
    fn from_element(element: Element) -> Option<Self> {
        if element == Element::Null { Some(None) } else { P::from_element(element).map(Some) }
    }
}

impl<P: AsPart<P>> AsPart<Option<P>> for Option<P> {
    fn to_element(&self) -> Element {
        self.as_ref().map_or(Element::Null, P::to_element)
    }
}

/// For the tuple of these parts, each with the type that is given for it and its index.
macro_rules! tuple {
    ($($part:ident $given:ident $index:tt),*) => {
        impl<$($part: Part),*> Part for ($($part,)*) {
            fn from_element(element: Element) -> Option<Self> {
                let Element::Tuple(elements) = element else { return None };
                let mut elements = elements.into_iter();
                let parts = ($($part::from_element(elements.next()?)?,)*);
                elements.next().is_none().then_some(parts)
            }
        }
        impl<$($part, $given: AsPart<$part>),*> AsPart<($($part,)*)> for ($($given,)*) {
            fn to_element(&self) -> Element {
                Element::Tuple(vec![$(self.$index.to_element()),*])
            }
        }
        impl<$($part: Part),*> sealed::Key for ($($part,)*) {
            fn decode(bytes: &[u8]) -> Result<Self, Cause> {
                decode_tuple(bytes, std::any::type_name::<Self>())
            }
        }
        impl<$($part, $given: AsPart<$part>),*> AsKey<($($part,)*)> for ($($given,)*) {}
        prefixes!([$($part)*] [] $($part $given $index,)*);
    };
}

/// For each count of the first parts of the tuple of `all`.
macro_rules! prefixes {
    ([$($all:ident)*] [$($done:tt)*]) => {};
    ([$($all:ident)*] [$($part:ident $given:ident $index:tt,)*] $next:ident $next_given:ident $next_index:tt, $($rest:tt)*) => {
        impl<$($all,)* $($given: AsPart<$part>,)* $next_given: AsPart<$next>> sealed::Prefix<($($all,)*)> for ($($given,)* $next_given,) {
            fn encode(&self) -> Vec<u8> {
                tuple::pack(&[$(self.$index.to_element(),)* self.$next_index.to_element()])
            }
        }
        prefixes!([$($all)*] [$($part $given $index,)* $next $next_given $next_index,] $($rest)*);
    };
}

tuple!(A GivenA 0);
tuple!(A GivenA 0, B GivenB 1);
tuple!(A GivenA 0, B GivenB 1, C GivenC 2);
tuple!(A GivenA 0, B GivenB 1, C GivenC 2, D GivenD 3);
tuple!(A GivenA 0, B GivenB 1, C GivenC 2, D GivenD 3, E GivenE 4);
tuple!(A GivenA 0, B GivenB 1, C GivenC 2, D GivenD 3, E GivenE 4, F GivenF 5);
