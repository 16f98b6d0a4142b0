use super::*;
use crate::os::sync::AtomicU64;
use crate::pool::Page;
use crate::seeds::for_each_seed;
use crate::tree::page::cell::{Meta, VersionKey};
use crate::tree::page::sample::{LAST_STAMP, Version, leaf_between, leaf_of, random_leaf, versions_in};

/// What a leaf is judged by.
#[derive(Clone, Copy)]
struct Moment<'s> {
    snapshots: &'s [u64],
    /// Whether they are those of transactions.
    validate: bool,
    floor: u64,
    durable: u64,
}

/// After every stamp, with no snapshot open, and all on disk.
const LATER: Moment<'static> =
    Moment { snapshots: &[], validate: true, floor: LAST_STAMP, durable: LAST_STAMP };

fn verdict(page: &Page, moment: Moment<'_>) -> Verdict {
    let positions: Vec<_> = moment.snapshots.iter().map(|&position| AtomicU64::new(position)).collect();
    let oldest =
        moment.snapshots.first().filter(|_| moment.validate).map_or(moment.floor, |&at| at.min(moment.floor));
    let horizon =
        Horizon { floor: Lsn(moment.floor), oldest_transaction: Lsn(oldest), positions: &positions };
    judge(StableNode::new(page), &horizon, &RangeTombstones::NONE, Lsn(moment.durable))
}

fn dead(page: &Page, moment: Moment<'_>) -> Vec<u16> {
    verdict(page, moment).dead.to_vec()
}

/// The version that gives `key` its value at `snapshot`, if it has one.
fn read<'v>(versions: &'v [Version], key: &[u8], snapshot: u64) -> Option<&'v Version> {
    let visible = versions.iter().find(|version| version.key == key && version.stamp <= Lsn(snapshot));
    visible.filter(|version| !version.meta.is_tombstone())
}

#[test]
fn a_superseded_version_stays_only_while_a_snapshot_may_see_it() {
    let page = leaf_of(&[32, 24, 16, 8].map(|stamp| Version::put(b"k", stamp, b"")));
    assert_eq!(dead(&page, LATER), [1, 2, 3]);
    assert_eq!(dead(&page, Moment { snapshots: &[16], ..LATER }), [1, 3]);
    assert_eq!(dead(&page, Moment { floor: 16, ..LATER }), [3]);
    assert!(verdict(&page, Moment { snapshots: &[16], ..LATER }).any_pinned);
    assert!(!verdict(&page, LATER).any_pinned);
}

#[test]
fn a_tombstone_stays_while_a_transaction_is_older_or_a_snapshot_sees_what_it_deleted() {
    let page = leaf_of(&[Version::tombstone(b"k", 24), Version::put(b"k", 16, b"")]);
    assert_eq!(dead(&page, Moment { snapshots: &[24], ..LATER }), [0, 1]);
    // It sees neither, but its commit must still find that the key has changed.
    assert_eq!(dead(&page, Moment { snapshots: &[8], ..LATER }), [1]);
    assert_eq!(dead(&page, Moment { snapshots: &[8], validate: false, ..LATER }), [0, 1]);
    assert_eq!(dead(&page, Moment { snapshots: &[16], validate: false, ..LATER }), [0; 0]);
}

#[test]
fn a_durable_tombstone_stays_until_it_is_on_disk() {
    let relaxed = Version::tombstone(b"a", 24);
    let durable = Version { meta: Meta::TOMBSTONE.durable(), ..Version::tombstone(b"b", 24) };
    let page = leaf_of(&[relaxed, durable]);
    assert_eq!(dead(&page, Moment { durable: 16, ..LATER }), [0]);
    assert_eq!(dead(&page, Moment { durable: 24, ..LATER }), [0, 1]);
}

#[test]
fn a_tombstone_stays_while_older_versions_may_lie_in_the_next_leaf() {
    let upper = VersionKey { key: b"k", stamp: Lsn(23) };
    let tombstones = [Version::tombstone(b"j", 24), Version::tombstone(b"k", 24)];
    assert_eq!(dead(&leaf_between(VersionKey::LOWEST, Some(upper), &tombstones), LATER), [0]);
}

#[test]
fn pruning_changes_no_read_even_if_it_is_cut_short() {
    for_each_seed(100, |rng| {
        let page = random_leaf(rng, 60);
        let snapshots: Vec<u64> = (0..LAST_STAMP).step_by(8).filter(|_| rng.u8(..20) == 0).collect();
        let moment =
            Moment { snapshots: &snapshots, validate: rng.bool(), floor: rng.u64(..=LAST_STAMP), ..LATER };
        let dead = dead(&page, moment);
        let removed = if rng.bool() { &dead[..] } else { &dead[rng.usize(..=dead.len())..] };
        let before = versions_in(&page);
        let mut after = before.clone();
        for &index in removed.iter().rev() {
            after.remove(index.into());
        }
        for snapshot in snapshots.iter().copied().chain(moment.floor..=LAST_STAMP) {
            for Version { key, .. } in &before {
                assert_eq!(read(&after, key, snapshot), read(&before, key, snapshot));
            }
        }
    });
}

#[test]
fn with_no_snapshot_only_the_live_values_stay() {
    for_each_seed(100, |rng| {
        let page = random_leaf(rng, 100);
        let (versions, dead) = (versions_in(&page), dead(&page, LATER));
        for (index, version) in versions.iter().enumerate() {
            let is_live = read(&versions, &version.key, LAST_STAMP) == Some(version);
            assert_eq!(dead.contains(&(index as u16)), !is_live);
        }
    });
}

#[test]
fn vacuum_forgets_a_leaf_only_for_a_tombstone_whose_key_goes_on_past_the_fence() {
    let is_forgotten = |upper_stamp, versions: &[Version]| {
        let upper = VersionKey { key: b"k", stamp: upper_stamp };
        let page = leaf_between(VersionKey::LOWEST, Some(upper), versions);
        leaves_only_a_fence_tombstone(StableNode::new(&page))
    };
    assert!(is_forgotten(Lsn(15), &[Version::put(b"a", 8, b""), Version::tombstone(b"k", 16)]));
    assert!(!is_forgotten(Lsn(15), &[Version::tombstone(b"a", 8), Version::tombstone(b"k", 16)]));
    assert!(!is_forgotten(Lsn(15), &[Version::tombstone(b"a", 8), Version::put(b"k", 16, b"")]));
    assert!(!is_forgotten(NEWEST, &[Version::tombstone(b"a", 8)]));
}
