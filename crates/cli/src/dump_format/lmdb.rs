//! Recognises the records that LMDB keeps of its named databases.
//!
//! They are entries of the unnamed database, under each database's name, and `mdb_dump` writes them
//! with nothing to set them apart from data. So they are known by their shape, LMDB's `MDB_db`:
//!
//! ```text
//! u32 padding, u16 flags, u16 depth, then five words of 32 or 64 bits:
//! branch pages, leaf pages, overflow pages, entries, root page
//! ```

/// From `MDB_REVERSEKEY` to `MDB_REVERSEDUP`.
const DATABASE_FLAGS: u64 = 0x7e;
/// The depth of a cursor's stack.
const MAX_DEPTH: u64 = 32;
const META_PAGES: u64 = 2;

/// Whether an entry is a name and a consistent description of a tree, from a little-endian machine.
pub fn is_database_record(key: &[u8], value: &[u8]) -> bool {
    let word_size = match value.len() {
        28 => 4,
        48 => 8,
        _ => return false,
    };
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    let [padding, flags, depth] = [0..4, 4..6, 6..8].map(|field| number(&value[field]));
    let [branches, leaves, overflow, entries, root] =
        std::array::from_fn(|index| number(&value[8 + index * word_size..][..word_size]));
    let no_page = u64::MAX >> (64 - 8 * word_size);
    let has_root = (META_PAGES..no_page).contains(&root);
    let is_tree = match depth {
        0 => [branches, leaves, overflow, entries] == [0; 4] && root == no_page,
        1 => has_root && branches == 0 && leaves == 1 && entries >= 1,
        2..=MAX_DEPTH => has_root && branches >= depth - 1 && leaves > branches && entries >= leaves,
        _ => false,
    };
    is_tree && padding == 0 && flags & !DATABASE_FLAGS == 0 && !key.contains(&0)
}
