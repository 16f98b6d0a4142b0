//! Values of every size: reading them whole and in parts, and what they take of the file, the log and the cache.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use latchwork::testing::{self, TestOptions};
use latchwork::{Db, Durability, Options, Result};

use crate::support::{Site, seeds, sized};

const PAGE: u64 = 8192;
/// On each side of where a value changes its form, or takes one more granule or page.
const EDGES: [usize; 16] = [
    0, 1, 1100, 1101, 1143, 1144, 8128, 8129, 40_640, 40_641, 40_840, 40_841, 524_287, 524_288, 530_920,
    5_000_000,
];

fn open(site: &Site, options: Options) -> Db {
    options.durability(Durability::Relaxed).open(site.path("db")).unwrap()
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn bytes_in_use(db: &Db) -> u64 {
    db.stats().map(|stats| (stats.pages - stats.free_pages) * PAGE).unwrap()
}

fn assert_sound(db: &Db) {
    assert_eq!(db.check().unwrap().problems, [""; 0]);
}

fn assert_parts(value: &[u8], rng: &mut Rng, get_part: impl Fn(usize, &mut [u8]) -> Result<Option<usize>>) {
    let len = value.len();
    let random = [(); 6].map(|()| (rng.usize(..=len), rng.usize(..=len.min(30_000))));
    for (offset, room) in
        [(0, len), (0, len + 1), (0, 0), (len, 1), (usize::MAX, 1), (8168, 8168)].into_iter().chain(random)
    {
        let mut buffer = vec![0xee; room];
        assert_eq!(get_part(offset, &mut buffer).unwrap(), Some(len));
        let rest = value.get(offset..).unwrap_or_default();
        let (filled, untouched) = buffer.split_at(rest.len().min(room));
        assert!(
            rest.starts_with(filled) && untouched.iter().all(|&byte| byte == 0xee),
            "{room} from {offset} of {len}"
        );
    }
}

#[test]
fn any_part_of_a_value_of_any_size_reads_back_from_the_cache_and_from_the_file() {
    let (site, mut rng) = (Site::new(), Rng::with_seed(0));
    for is_reopened in [false, true] {
        let db = open(&site, Options::new());
        let (table, mut reused) = (db.table("t").unwrap(), vec![1; 100]);
        for len in EDGES {
            let (key, value) = (len.to_string(), noise(len as u64, len));
            if !is_reopened {
                table.put(&key, &value).unwrap();
            }
            let (snapshot, mut tx) = (db.snapshot().unwrap(), db.begin().unwrap());
            tx.put(&table, "own", &value).unwrap();
            let lens = [
                table.value_len(&key),
                snapshot.value_len(&table, &key),
                tx.value_len(&table, &key),
                tx.value_len(&table, "own"),
            ];
            assert_eq!(lens.map(Result::unwrap), [Some(len); 4]);
            assert_parts(&value, &mut rng, |offset, buffer| table.get_part(&key, offset, buffer));
            assert_parts(&value, &mut rng, |offset, buffer| snapshot.get_part(&table, &key, offset, buffer));
            assert_parts(&value, &mut rng, |offset, buffer| tx.get_part(&table, &key, offset, buffer));
            assert_parts(&value, &mut rng, |offset, buffer| tx.get_part(&table, "own", offset, buffer));
            assert!(table.get_into(&key, &mut reused).unwrap() && reused == value);
        }
        assert!(!table.get_into("absent", &mut reused).unwrap() && reused.is_empty());
        assert_eq!(
            (table.value_len("absent").unwrap(), table.get_part("absent", 0, &mut [0]).unwrap()),
            (None, None)
        );
        assert_sound(&db);
    }
}

#[test]
fn a_transaction_that_reads_only_a_length_conflicts_with_a_write() {
    let site = Site::new();
    let db = open(&site, Options::new());
    let (table, mut tx) = (db.table("t").unwrap(), db.begin().unwrap());
    assert_eq!(tx.value_len(&table, "key").unwrap(), None);
    table.put("key", "value").unwrap();
    tx.put(&table, "other", "").unwrap();
    assert!(matches!(tx.commit(), Err(latchwork::Error::Conflict)));
}

#[test]
fn no_size_of_value_wastes_much_space_after_random_inserts() {
    for len in [100, 500, 870, 985, 1100, 1101, 2000, 2049, 3000, 4100, 8200, 33_000, 40_841, 100_000] {
        let (site, mut rng) = (Site::new(), Rng::with_seed(0));
        let db = open(&site, Options::new());
        let (table, value, count) = (db.table("t").unwrap(), noise(0, len), (6 << 20) / len);
        (0..count).for_each(|_| table.put(rng.u128(..).to_be_bytes(), &value).unwrap());
        let ratio = (db.stats().unwrap().pages * PAGE) as f64 / (count * (16 + len)) as f64;
        let most = match len {
            100 => 1.35,
            ..=2048 => 1.45,
            _ => 1.25,
        };
        assert!(ratio <= most, "values of {len} bytes take {ratio:.3} times their size");
        assert_sound(&db);
    }
}

#[test]
fn gaps_are_used_again_as_values_change_their_sizes() {
    for seed in seeds(sized(1, 10)) {
        let (site, mut rng) = (Site::new(), Rng::with_seed(seed));
        let db = open(&site, Options::new().without_threads());
        let (table, mut lens) = (db.table("t").unwrap(), [0; 1000]);
        for _ in 0..12 {
            for _ in 0..100 {
                let mut tx = db.begin().unwrap();
                for key in [(); 10].map(|()| rng.usize(..lens.len())) {
                    lens[key] = rng.usize(1200..12_000);
                    tx.put(&table, key.to_string(), noise(key as u64, lens[key])).unwrap();
                }
                tx.commit().unwrap();
            }
            db.reclaim().unwrap();
        }
        let live = lens.iter().sum::<usize>() as u64;
        assert!(bytes_in_use(&db) < live * 7 / 4, "{} bytes hold {live}", bytes_in_use(&db));
        for (key, &len) in lens.iter().enumerate() {
            assert!(table.get(key.to_string()).unwrap().unwrap_or_default() == noise(key as u64, len));
        }
        assert_sound(&db);
        table.clear().unwrap();
        db.reclaim().unwrap();
        assert!(bytes_in_use(&db) < 10 * PAGE);
    }
}

#[test]
fn a_value_takes_the_place_of_one_that_no_snapshot_sees() {
    let site = Site::new();
    let db = open(&site, Options::new().without_threads());
    let table = db.table("t").unwrap();
    table.put("key", noise(0, 3000)).unwrap();
    let before = bytes_in_use(&db);
    (1..=100).for_each(|seed| table.put("key", noise(seed, 3000)).unwrap());
    assert_eq!(bytes_in_use(&db), before);
    let snapshot = db.snapshot().unwrap();
    table.put("key", noise(101, 3000)).unwrap();
    assert!(snapshot.get(&table, "key").unwrap() == Some(noise(100, 3000)));
}

/// Each value is one byte throughout, which also gives its length.
#[test]
fn readers_never_see_a_mixture_of_values_that_take_each_others_room() {
    const KEYS: u8 = 3;
    fn len_of(byte: u8) -> usize {
        [9000, 9000, 9000, 9001, 2500, 30_000, 70_000, 600_000]
            [usize::from(byte) % if byte < 240 { 6 } else { 8 }]
    }
    let site = Site::new();
    let db = open(&site, Options::new().cache_size(512 << 10));
    let table = db.table("t").unwrap();
    let writers = [0, 1].map(|seed| {
        site.spawn(seed, |site, seed| {
            let (table, mut rng) = (open(site, Options::new()).table("t").unwrap(), Rng::with_seed(seed));
            for _ in 0..sized(3000, 100_000) {
                let byte = rng.u8(..);
                table.put([rng.u8(..KEYS)], vec![byte; len_of(byte)]).unwrap();
            }
            site.counter(0).fetch_add(1, SeqCst);
        })
    });
    let (mut writers, mut value) = (writers, Vec::new());
    while site.counter(0).load(SeqCst) < 2
        && writers.iter_mut().all(|writer| writer.ended().is_none_or(|it| it.success()))
    {
        for key in (0..KEYS).cycle().take(300) {
            if table.get_into([key], &mut value).unwrap() {
                assert!(value.len() == len_of(value[0]) && value[1..] == value[..value.len() - 1]);
            }
        }
        assert_sound(&db);
    }
    writers.into_iter().for_each(|writer| writer.finish());
}

#[test]
fn a_long_value_passes_through_neither_the_log_nor_the_cache() {
    let site = Site::new();
    let db = open(&site, Options::new().without_threads());
    let (table, value) = (db.table("t").unwrap(), noise(0, 20 << 20));
    table.put("long", &value).unwrap();
    assert!(table.get("long").unwrap() == Some(value));
    let stats = db.stats().unwrap();
    assert!(stats.log_since_checkpoint < 4096 && stats.cache_used < 10 * PAGE, "{stats:?}");
}

#[test]
fn overwriting_one_long_value_leaves_the_file_level() {
    let site = Site::new();
    let db = open(&site, Options::new());
    let (table, value) = (db.table("t").unwrap(), noise(0, 2 << 20));
    (0..sized(100, 2000)).for_each(|_| table.put("key", &value).unwrap());
    assert!(fs::metadata(site.path("db/data")).unwrap().size() < 64 << 20);
}

#[test]
fn a_process_keeps_no_memory_for_the_batches_of_pages_that_it_has_written() {
    fn private_kib() -> u64 {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }
    let site = Site::new();
    let writer = site.spawn(0, |site, _| {
        let db = open(site, Options::new().cache_size(32 << 20).without_threads());
        let (table, before) = (db.table("t").unwrap(), private_kib());
        (0..4000u32).for_each(|row| table.put(row.to_be_bytes(), [1; 16_000]).unwrap());
        assert!(testing::pages_written(&db).unwrap() > 3000);
        assert!(private_kib() < before + 1536, "{before} KiB became {}", private_kib());
    });
    writer.finish();
}

#[test]
fn the_double_write_file_grows_with_a_pool_that_evicts_and_is_given_back() {
    let site = Site::new();
    let db = open(&site, Options::new().cache_size(1 << 20).without_threads());
    let (table, mut rng) = (db.table("t").unwrap(), Rng::with_seed(0));
    let double_size = || fs::metadata(site.path("db/data.double")).unwrap().size();
    (0..8000).for_each(|_| table.put(rng.u32(..).to_be_bytes(), [1; 500]).unwrap());
    let stats = db.stats().unwrap();
    // A copy of each page, and not of each write.
    assert!(testing::pages_written(&db).unwrap() > 5 * stats.pages, "{stats:?}");
    assert!((stats.pages * PAGE / 2..stats.pages * PAGE * 4).contains(&double_size()), "{}", double_size());
    db.reclaim().unwrap();
    assert!(double_size() < 512 << 10);
}
