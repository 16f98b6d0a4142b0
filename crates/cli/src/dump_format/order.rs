//! Keys that the other store sorted in a way of its own. A table sorts by bytes, so such keys keep
//! either their bytes or their order, and only the user can say which matters.

use crate::escape;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Keep {
    /// Rewrite the keys so that they sort as they did: integerkey becomes big-endian, reversekey is
    /// reversed, and record numbers get zeros in front, to 10 digits
    Order,
    /// Store the keys as they are, so that they sort by their bytes
    Bytes,
}

/// An order other than that of bytes, as a dump's header declares it.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// LMDB's `integerkey`: unsigned integers, in the byte order of the machine.
    Integer,
    /// LMDB's `reversekey`: compared from the last byte to the first.
    Reverse,
    /// Berkeley DB's `recno` and `queue`: 32-bit numbers, dumped in decimal.
    RecordNumber,
}

const RECORD_NUMBER_DIGITS: usize = 10;

impl Order {
    /// Refuses a table at its header. Record numbers pass, since the first nine sort the same anyway.
    pub fn check_choice(self, keep: Option<Keep>) -> Result<(), String> {
        let (cause, rewrite) = match (self, keep) {
            (Self::Integer, None) => ("integerkey: these keys sort as numbers", "make them big-endian"),
            (Self::Reverse, None) => ("reversekey: these keys sort from their last byte", "reverse them"),
            _ => return Ok(()),
        };
        Err(ask(cause, rewrite))
    }

    /// Makes `key` the one to store after `previous`, or fails if they would change places unasked.
    pub fn apply(self, keep: Option<Keep>, key: &mut Vec<u8>, previous: Option<&[u8]>) -> Result<(), String> {
        match (keep, self) {
            (Some(Keep::Bytes), _) => return Ok(()),
            (Some(Keep::Order), Self::Integer | Self::Reverse) => key.reverse(),
            (Some(Keep::Order), Self::RecordNumber) => {
                let zeros = RECORD_NUMBER_DIGITS.saturating_sub(key.len());
                key.splice(..0, std::iter::repeat_n(b'0', zeros));
            }
            (None, _) => {}
        }
        let Some(previous) = previous.filter(|&previous| previous > key.as_slice()) else {
            return Ok(());
        };
        let cause = format!("key {} would sort before {}", escape::quoted(&key), escape::quoted(previous));
        Err(match (keep, self) {
            (None, _) => ask(&format!("these keys are record numbers, and {cause}"), "pad them with zeros"),
            (_, Self::Integer) => format!("{cause}; for a dump from a big-endian machine, use --keep bytes"),
            _ => format!("{cause}, so the dump is not in the order that it declares; use --keep bytes"),
        })
    }
}

fn ask(cause: &str, rewrite: &str) -> String {
    format!(
        "{cause}, but a table sorts by bytes; use --keep order to {rewrite}, or --keep bytes to store them \
         as they are"
    )
}
