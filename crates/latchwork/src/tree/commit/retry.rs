//! Telling a commit that is only unlucky from one that a damaged tree turns back for ever.

use crate::Result;
use crate::tree::maintenance::check::expect_sound_shape;
use crate::tree::write::writer::Writer;

/// Even among rivals, a write gets through in far fewer tries. After this many, the tree is suspect.
const SUSPICIOUS_TRIES: u32 = 1000;

/// For a loop that in a sound tree always ends: counts a try, and fails if the tree is to blame.
pub fn count_failed_try(writer: &Writer<'_>, tries: &mut u32) -> Result<()> {
    *tries = tries.saturating_add(1);
    if *tries != SUSPICIOUS_TRIES {
        return Ok(());
    }
    writer.pages.client.region.may_block()?;
    expect_sound_shape(writer)
}
