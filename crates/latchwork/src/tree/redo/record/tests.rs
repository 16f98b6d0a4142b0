use super::*;
use crate::pool::{PAGE_SIZE, PageView};
use crate::seeds::for_each_seed;
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::{self, Allocation};
use crate::tree::page::cell::{META_AT, Meta, NOW, VersionKey};
use crate::tree::page::edit::{self, NodeBuilder};
use crate::tree::page::node::StableNode;
use crate::tree::page::sample::{Version, damaged_leaf, leaf_of, random_leaf, versions_in};
use crate::tree::redo::builder::RedoBuilder;

const END: Lsn = Lsn(800);
const PAGE: PageId = PageId(7);

/// A standalone record with one section.
fn record_of(ops: impl FnOnce(&mut RedoBuilder)) -> Vec<u8> {
    let mut builder = RedoBuilder::new(Vec::new(), RedoKind::Standalone);
    builder.begin_section(PAGE);
    ops(&mut builder);
    builder.take_buffer()
}

/// Where the operations of that section begin.
const OPS_AT: usize = 7;

fn section_of(record: &[u8]) -> Option<Section<'_>> {
    RedoRecord::parse(record, END)?.next()?
}

fn redo(record: &[u8], page: &mut Page) -> Option<Applied> {
    section_of(record)?.apply(page)
}

fn inner_page() -> Page {
    let mut page = [0; PAGE_SIZE];
    NodeBuilder::new(&mut page, 1, VersionKey::LOWEST, None)
        .push_child(VersionKey::LOWEST, PageNo(1))
        .unwrap();
    page
}

fn map() -> Page {
    let mut page = [0; PAGE_SIZE];
    bitmap::format_first(&mut page);
    page
}

const FENCE: VersionKey<'static> = VersionKey { key: b"f", stamp: Lsn(15) };

#[test]
fn records_have_the_documented_bytes() {
    assert_eq!(record_of(|ops| ops.set_map_count(2)), [0, 7, 0, 0, 0, 5, 0, 8, 2, 0, 0, 0]);
    let op = |write: fn(&mut RedoBuilder)| record_of(write).split_off(OPS_AT);
    assert_eq!(op(|ops| ops.empty_image(PageKind::Map)), [1, 1, 0, 0, 0, 3]);
    assert_eq!(op(|ops| ops.overflow_image(b"v")), [1, 9, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, b'v']);
    assert_eq!(op(|ops| ops.insert_version(4, Meta::inline(2), b"k", b"vv")), *b"\x02\x04\0\x02\0\x01\0kvv");
    assert_eq!(op(|ops| ops.replace_version(4, Meta::TOMBSTONE.durable(), b"")), [3, 4, 0, 0, 0x50]);
    assert_eq!(
        op(|ops| ops.insert_link(2, FENCE, PageNo(9))),
        *b"\x04\x02\0\x0f\0\0\0\0\0\0\0\x09\0\0\0\x01\0f"
    );
    assert_eq!(op(|ops| ops.remove(&[1, 3])), [5, 2, 0, 1, 0, 3, 0]);
    assert_eq!(op(|ops| ops.truncate(2, FENCE)), *b"\x06\x02\0\x0f\0\0\0\0\0\0\0\x01\0f");
    assert_eq!(op(|ops| ops.set_bits(4..6, Allocation::InUse)), [7, 1, 4, 0, 2, 0]);
    let bare = |kind| RedoBuilder::new(Vec::new(), kind).take_buffer();
    assert_eq!(bare(RedoKind::GatedPart(Lsn(9))), [1, 9, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(bare(RedoKind::GatedEnd(Lsn(9))), [2, 9, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(bare(RedoKind::Provisional(large_commit())), [3, 0, 1, 0, 0, 0, 0, 0, 0x80]);
}

#[test]
fn redo_does_to_each_page_what_editing_it_would() {
    for_each_seed(100, |rng| {
        let kinds = [
            (RedoKind::Standalone, END),
            (RedoKind::GatedPart(Lsn(9)), Lsn(9)),
            (RedoKind::Provisional(large_commit()), large_commit().stamp()),
        ];
        let (kind, stamp) = rng.choice(kinds).unwrap();
        let mut builder = RedoBuilder::new(Vec::new(), kind);
        let before: Vec<Page> = (0..3).map(|_| random_leaf(rng, 20)).collect();
        let mut after = before.clone();
        for (id, page) in after.iter_mut().enumerate() {
            builder.begin_section(PageId(id as u64));
            for _ in 0..rng.usize(..10) {
                let version = Version { stamp, ..Version::random(rng) };
                let (mut edited, index) = (*page, rng.usize(..=StableNode::new(page).count()));
                match rng.u8(..8) {
                    0 if edit::remove(&mut edited, [index]).is_some() => builder.remove(&[index as u16]),
                    1 if edit::truncate(&mut edited, index, FENCE).is_some() => {
                        builder.truncate(index, FENCE)
                    }
                    2..4 if stamp <= NOW && edit::replace(&mut edited, index, version.body()).is_some() => {
                        builder.replace_version(index, version.meta, &version.value);
                    }
                    4.. if edit::insert(&mut edited, index, &version.key, version.body()).is_some() => {
                        builder.insert_version(index, version.meta, &version.key, &version.value);
                    }
                    _ => continue,
                }
                *page = edited;
            }
        }
        let record = RedoRecord::parse(builder.bytes(), END).unwrap();
        assert_eq!(record.kind, kind);
        let mut redone = before;
        for section in record.map(Option::unwrap) {
            assert!(section.is_well_formed());
            section.apply(&mut redone[section.page.0 as usize]).unwrap();
        }
        assert!(redone == after);
    });
}

#[test]
fn an_image_needs_nothing_of_the_page_that_it_replaces() {
    for_each_seed(50, |rng| {
        let leaf = random_leaf(rng, 100);
        let record = record_of(|ops| ops.node_image(&leaf));
        assert_eq!(section_of(&record).unwrap().image_kind(), Some(PageKind::Node));
        let (mut zeros, mut noise) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
        rng.fill(&mut noise);
        let applied = redo(&record, &mut zeros).unwrap();
        redo(&record, &mut noise).unwrap();
        assert!(zeros == noise);
        assert_eq!(versions_in(&noise), versions_in(&leaf));
        assert_eq!(applied.needs_vacuum, StableNode::new(&leaf).needs_vacuum());
    });
}

#[test]
fn deleting_and_superseding_an_overflow_value_call_for_vacuum() {
    let needs_vacuum = |old: Version, meta| {
        let record = record_of(|ops| ops.insert_version(0, meta, b"k", b""));
        redo(&record, &mut leaf_of(&[old])).unwrap().needs_vacuum
    };
    assert!(needs_vacuum(Version::put(b"k", 8, b""), Meta::TOMBSTONE));
    assert!(needs_vacuum(Version::overflow(b"k", 8), Meta::inline(0)));
    assert!(!needs_vacuum(Version::overflow(b"l", 8), Meta::inline(0)));
    assert!(!needs_vacuum(Version::put(b"k", 8, b""), Meta::inline(0)));
}

#[test]
fn an_operation_applies_only_to_its_kind_of_page() {
    let leaf = leaf_of(&[Version::put(b"a", 8, b"")]);
    let mut unknown = leaf;
    unknown[0] = 4;
    let pages = [("leaf", leaf), ("inner", inner_page()), ("map", map()), ("unknown", unknown)];
    let accepted_by = |write: fn(&mut RedoBuilder)| {
        let accepting = pages.iter().filter(|(_, page)| redo(&record_of(write), &mut page.clone()).is_some());
        accepting.map(|(name, _)| *name).collect::<Vec<_>>()
    };
    assert_eq!(accepted_by(|ops| ops.insert_version(1, Meta::inline(0), b"k", b"")), ["leaf"]);
    assert_eq!(accepted_by(|ops| ops.replace_version(0, Meta::inline(0), b"")), ["leaf"]);
    assert_eq!(accepted_by(|ops| ops.insert_link(1, FENCE, PageNo(2))), ["inner"]);
    assert_eq!(accepted_by(|ops| ops.remove(&[0])), ["leaf", "inner"]);
    assert_eq!(accepted_by(|ops| ops.truncate(1, FENCE)), ["leaf", "inner"]);
    assert_eq!(accepted_by(|ops| ops.set_bits(1..2, Allocation::InUse)), ["map"]);
    assert_eq!(accepted_by(|ops| ops.set_map_count(2)), ["map"]);
}

fn large_commit() -> CommitId {
    CommitId::of(Lsn(1 << 63 | 256)).unwrap()
}

#[test]
fn unknown_codes_are_refused() {
    /// The values of one byte with which `record` is still well formed.
    fn accepted(mut record: Vec<u8>, at: usize) -> Vec<u8> {
        let is_accepted = |&code: &u8| {
            record[at] = code;
            section_of(&record).is_some_and(|section| section.is_well_formed())
        };
        (0..=u8::MAX).filter(is_accepted).collect()
    }
    let kinds_with = |stamp: Lsn| -> Vec<_> {
        let record = |code| [&[code][..], &stamp.0.to_le_bytes()].concat();
        (0..=u8::MAX).filter(|&code| RedoRecord::parse(&record(code), END).is_some()).collect()
    };
    // To kind 4, the stamp's high half is the length of a note, which must fit.
    assert_eq!(kinds_with(Lsn(8)), [0, 4]);
    assert_eq!(kinds_with(Lsn(5 << 32)), [0]);
    assert_eq!(kinds_with(Lsn(9)), [0, 1, 2, 4]);
    assert_eq!(kinds_with(large_commit().stamp()), [0, 3]);

    // Of the operations with four bytes of operands, these have no more to follow.
    assert_eq!(accepted(record_of(|ops| ops.set_map_count(0)), OPS_AT), [3, 8, 14, 15]);
    assert_eq!(accepted(record_of(|ops| ops.empty_image(PageKind::Free)), OPS_AT + 5), [0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(accepted(record_of(|ops| ops.set_bits(0..1, Allocation::Free)), OPS_AT + 1), [0, 1]);
    // The meta word's high byte: a value or a tombstone, each durable or not.
    let flags = [0x00, 0x10, 0x40, 0x50];
    assert_eq!(
        accepted(record_of(|ops| ops.insert_version(0, Meta::inline(0), b"", b"")), OPS_AT + 4),
        flags
    );
    assert_eq!(accepted(record_of(|ops| ops.replace_version(0, Meta::inline(0), b"")), OPS_AT + 4), flags);
}

#[test]
fn an_image_with_an_unknown_cell_is_refused() {
    let leaf = leaf_of(&[Version::put(b"k", 8, b"")]);
    let mut record = record_of(|ops| ops.node_image(&leaf));
    let cell_at = record.len() - StableNode::new(&leaf).used();
    record[cell_at + META_AT + 1] |= 0x80;
    assert_eq!(redo(&record, &mut [0; PAGE_SIZE]), None);
}

#[test]
#[should_panic(expected = "a meta word does not describe its value")]
fn an_unknown_cell_is_never_logged() {
    record_of(|ops| ops.insert_version(0, Meta(1 << 15), b"k", b""));
}

#[test]
fn a_record_that_is_cut_short_is_refused() {
    let record = record_of(|ops| ops.insert_version(0, Meta::inline(5), b"key", b"value"));
    for len in 2..record.len() {
        let sections: Vec<_> = RedoRecord::parse(&record[..len], END).unwrap().collect();
        assert!(matches!(sections[..], [None]), "{len} bytes");
    }
}

#[test]
fn a_damaged_record_never_panics_and_is_applied_only_if_well_formed() {
    for_each_seed(1000, |rng| {
        let version = Version::random(rng);
        let mut record = record_of(|ops| match rng.u8(..6) {
            0 => ops.insert_version(0, version.meta, &version.key, &version.value),
            1 => ops.replace_version(0, version.meta, &version.value),
            2 => ops.node_image(&random_leaf(rng, 3)),
            3 => ops.truncate(1, version.place()),
            4 => ops.remove(&[0, 2]),
            _ => ops.set_bits(65_000..65_200, Allocation::InUse),
        });
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..record.len().min(60));
            record[at] = if rng.bool() { rng.u8(..9) } else { rng.u8(..) };
        }
        let Some(sections) = RedoRecord::parse(&record, END) else { return };
        for section in sections.flatten() {
            for mut page in [damaged_leaf(rng), inner_page(), map()] {
                let was_known = PageKind::of(PageView::of(&page)).is_some();
                if section.apply(&mut page).is_some() {
                    assert!(section.is_well_formed());
                    assert!(!was_known || PageKind::of(PageView::of(&page)).is_some());
                }
            }
        }
    });
}
