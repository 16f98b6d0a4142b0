//! Typed tables, and the estimate of a table's size.

mod support;

use std::fmt::Debug;

use fastrand::Rng;
use latchwork::typed::{AsKey, Json, Key, tuple};
use latchwork::{Db, Durability, Error, Options, Result};
use uuid::Uuid;

use crate::support::{Site, seeds, sized};

fn open(site: &Site) -> Db {
    Options::new().durability(Durability::Relaxed).open(site.path("db")).unwrap()
}

fn integer(rng: &mut Rng) -> i128 {
    (rng.i128(..) >> rng.u32(..128)).wrapping_add(if rng.bool() { 0 } else { (1 << rng.u32(..127)) - 1 })
}

fn float(rng: &mut Rng) -> f64 {
    let special = [0.0, 1.0, f64::INFINITY, f64::NEG_INFINITY, f64::MIN_POSITIVE];
    Some(f64::from_bits(rng.u64(..)))
        .filter(|it| !it.is_nan() && rng.bool())
        .unwrap_or(special[rng.usize(..5)])
}

fn bytes(rng: &mut Rng) -> Vec<u8> {
    Vec::from_iter((0..rng.u8(..4)).map(|_| [0, 1, 255][rng.usize(..3)]))
}

fn text(rng: &mut Rng) -> String {
    String::from_iter((0..rng.u8(..4)).map(|_| ['\0', 'a', 'é', '\u{10ffff}'][rng.usize(..4)]))
}

fn assert_sorts<K: Key + AsKey<K> + PartialOrd + Debug>(rng: &mut Rng, random: impl Fn(&mut Rng) -> K) {
    let site = Site::new();
    let table = open(&site).table("t").unwrap().typed::<K, String>();
    let mut keys = Vec::from_iter((0..400).map(|_| random(rng)));
    keys.iter().for_each(|key| table.put(key, "").unwrap());
    keys.sort_by(|one, other| one.partial_cmp(other).unwrap());
    keys.dedup();
    assert_eq!(Vec::from_iter(table.iter().map(|entry| entry.unwrap().0)), keys);
    let (from, to) = (rng.usize(..keys.len() / 2), rng.usize(keys.len() / 2..keys.len()));
    assert_eq!(table.range::<K>(&keys[from]..&keys[to]).count(), to - from);
    assert_eq!(table.range::<K>(&keys[from]..=&keys[to]).count(), to - from + 1);
}

#[test]
fn keys_sort_as_their_values_do() {
    for mut rng in seeds(sized(2, 200)).map(Rng::with_seed) {
        let rng = &mut rng;
        assert_sorts(rng, integer);
        assert_sorts(rng, |rng| u64::MAX - rng.u64(..3) * rng.u64(..1 << 62));
        assert_sorts(rng, float);
        assert_sorts(rng, |rng| float(rng) as f32 + 0.0);
        assert_sorts(rng, text);
        assert_sorts(rng, |rng| Uuid::from_u128(rng.u128(..)));
        assert_sorts(rng, |rng| (text(rng), bytes(rng), rng.bool(), integer(rng)));
        assert_sorts(rng, |rng| {
            ((rng.bool().then(|| bytes(rng)), rng.bool().then(|| rng.i8(..))), float(rng))
        });
    }
}

#[test]
fn any_bytes_are_a_tuple_that_packs_to_the_same_value_or_are_refused() {
    for mut rng in seeds(sized(2, 200)).map(Rng::with_seed) {
        for _ in 0..20_000 {
            let codes = [0, 0, 1, 2, 5, 0x0b, 0x13, 0x15, 0x1d, 0x26, 0xfe, 0xff, rng.u8(..0x20)];
            let bytes = Vec::from_iter((0..rng.u8(..12)).map(|_| codes[rng.usize(..codes.len())]));
            if let Ok(elements) = tuple::unpack(&bytes) {
                assert_eq!(tuple::unpack(&tuple::pack(&elements)).unwrap(), elements, "{bytes:x?}");
            }
        }
    }
    assert!(tuple::unpack(&[[5; 1000], [0; 1000]].concat()).is_err());
}

#[test]
fn prefix_and_bounds_of_a_tuple_go_by_whole_parts() {
    let site = Site::new();
    let table = open(&site).table("t").unwrap().typed::<(String, u8), i64>();
    for (value, key) in (0..).zip([("a", 0), ("a", 255), ("a\0", 1), ("ab", 1), ("b", 1)]) {
        table.put(key, &value).unwrap();
    }
    let values =
        |entries: &mut dyn Iterator<Item = Result<(_, i64)>>| Vec::from_iter(entries.map(|it| it.unwrap().1));
    assert_eq!(values(&mut table.prefix(("a",)).rev()), [1, 0]);
    assert_eq!(values(&mut table.range(("a\0",)..=("ab",))), [2, 3]);
    assert_eq!(values(&mut table.range(..("a", 255))), [0]);
}

#[test]
fn entry_that_does_not_decode_names_its_table_and_key_and_hides_no_other() {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct User {
        name: String,
    }
    let site = Site::new();
    let db = open(&site);
    let (users, ada) =
        (db.table("users").unwrap().typed::<(u8, String), Json<User>>(), User { name: "Ada".into() });
    db.transact(|tx| users.put_in(tx, (9, "z"), &ada)).unwrap();
    users.untyped().put(users.encode_key((7, "x")), "{}").unwrap();
    users.untyped().put("plain", "{}").unwrap();
    let error = users.get((7, "x")).unwrap_err();
    assert!(matches!(error, Error::Decode { .. }));
    assert!(error.to_string().contains(r#"(7, "x") of the table "users": missing field `name`"#), "{error}");
    let [bad_value, good, bad_key] =
        Vec::from_iter(users.iter_in(&db.snapshot().unwrap())).try_into().unwrap();
    assert!(bad_value.is_err() && bad_key.unwrap_err().to_string().contains(r#""plain""#));
    assert_eq!(good.unwrap(), ((9, "z".into()), ada));
}

#[test]
fn estimate_is_exact_for_a_small_table_and_close_for_a_large_one() {
    let (site, mut rng) = (Site::new(), Rng::with_seed(1));
    let db = open(&site);
    let (small, large) = (db.table("small").unwrap(), db.table("large").unwrap());
    assert_eq!(small.estimate_size().unwrap().entries, 0);
    for (table, batches) in [(&small, 1), (&large, 100)] {
        for _ in 0..batches {
            db.transact(|tx| (0..1000).try_for_each(|_| tx.put(table, rng.u64(..).to_be_bytes(), [0; 200])))
                .unwrap();
        }
    }
    assert_eq!(small.estimate_size().unwrap(), small.size().unwrap());
    let estimate = large.estimate_size().unwrap();
    assert!(estimate.entries.abs_diff(100_000) < 5000 && estimate != large.size().unwrap(), "{estimate:?}");
    large.delete_range(&[128][..]..).unwrap();
    assert!(large.estimate_size().unwrap().entries.abs_diff(50_000) < 5000);
}
