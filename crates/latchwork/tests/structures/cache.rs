//! Caches: what they hold, what they evict, and computing a value once.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use latchwork::{Cache, Db, Error, Ttl, testing};

use crate::steps::{self, assert_sound};
use crate::support::{Child, Site, seeds, sized, wait_until};
use crate::{HOUR, TICK, assert_invalid, open, open_frozen, pages_used, pass};

fn cache_of(db: &Db, max_bytes: u64) -> Cache {
    let cache = db.cache("c").unwrap();
    cache.set_max_bytes(max_bytes).unwrap();
    cache
}

/// Each key's value, and the ticks that it has left.
type Model = BTreeMap<Vec<u8>, (Vec<u8>, Option<u32>)>;

fn step(db: &Db, cache: &Cache, model: &mut Model, rng: &mut Rng) {
    // Long keys differ only at their ends.
    let key = [vec![b'k'; rng.choice([0, 3000]).unwrap()], vec![rng.u8(..30)]].concat();
    let (ticks, value) =
        (rng.bool().then(|| rng.u32(1..30)), vec![b'x'; rng.choice([0, 100, 1500, 9000]).unwrap()]);
    let (ttl, old) = (ticks.map(|ticks| TICK * ticks), model.get(&key).cloned());
    match rng.u8(..100) {
        0..30 => {
            cache.set(&key, &value, ttl).unwrap();
            model.insert(key.clone(), (value, ticks));
        }
        30..40 => {
            assert_eq!(cache.set_if_absent(&key, &value, ttl).unwrap(), old.is_none());
            model.entry(key.clone()).or_insert((value, ticks));
        }
        40..48 => {
            assert_eq!(cache.touch(&key, ttl).unwrap(), old.is_some());
            model.entry(key.clone()).and_modify(|(_, left)| *left = ticks);
        }
        48..60 => {
            let (number, left) = old.map_or((Some(0), ticks), |(value, left)| {
                (String::from_utf8(value).unwrap().parse::<i64>().ok(), left)
            });
            assert_eq!(cache.add(&key, 3, ttl).ok(), number.map(|number| number + 3));
            number.inspect(|number| _ = model.insert(key.clone(), ((number + 3).to_string().into(), left)));
        }
        60..68 => assert_eq!(cache.delete(&key).unwrap(), model.remove(&key).is_some()),
        68 => cache.clear().map(|()| model.clear()).unwrap(),
        69..71 => return cache.set_max_bytes(rng.choice([10_000, 40_000, u64::MAX]).unwrap()).unwrap(),
        _ => {
            pass(db, TICK);
            model.retain(|_, (_, left)| {
                left.as_mut().is_none_or(|ticks| std::mem::replace(ticks, *ticks - 1) > 1)
            });
        }
    }
    assert_eq!(cache.get(&key).unwrap().as_ref(), model.get(&key).map(|(value, _)| value));
}

#[test]
fn cache_agrees_with_a_model_but_for_what_it_counts_as_evicted() {
    for mut rng in seeds(sized(4, 200)).map(Rng::with_seed) {
        let site = Site::new();
        let db = open_frozen(&site);
        let (cache, mut model, mut evictions) = (cache_of(&db, 40_000), Model::new(), 0);
        for _ in 0..600 {
            step(&db, &cache, &mut model, &mut rng);
            let (stats, before) = (cache.stats().unwrap(), model.len());
            model.retain(|key, (_, left)| match cache.ttl(key).unwrap() {
                Ttl::Missing => false,
                ttl => {
                    assert_eq!(ttl, left.map_or(Ttl::Forever, |ticks| Ttl::Left(TICK * ticks)));
                    true
                }
            });
            assert!((before - model.len()) as u64 <= stats.evictions - evictions);
            evictions = stats.evictions;
            let bytes: usize =
                model.iter().map(|(key, (value, _))| key.len().min(32) + value.len() + 65).sum();
            assert_eq!((stats.entries, stats.bytes), (model.len() as u64, bytes as u64));
            assert!(stats.bytes <= stats.max_bytes);
        }
        assert_sound(&db);
    }
}

fn read_through(cache: &Cache, key: u32) -> bool {
    let is_hit = cache.get(key.to_be_bytes()).unwrap().is_some();
    if !is_hit {
        cache.set(key.to_be_bytes(), [1; 931], None).unwrap();
    }
    is_hit
}

#[test]
fn scan_leaves_the_working_set_and_a_new_working_set_gets_in() {
    let site = Site::new();
    let cache = cache_of(&open(&site), 1000 * 1000);
    let hits = |keys: std::ops::Range<u32>| keys.filter(|&key| read_through(&cache, key)).count();
    assert_eq!([hits(0..500), hits(0..500)], [0, 500]);
    assert_eq!(hits(10_000..15_000), 0);
    assert!(hits(0..500) > 490);
    (0..6).for_each(|_| _ = hits(20_000..20_800));
    assert!(hits(20_000..20_800) > 760);
}

#[test]
fn hit_logs_nothing_and_is_counted_until_the_cache_is_dropped() {
    let site = Site::new();
    let db = open(&site);
    let cache = cache_of(&db, 10_000);
    read_through(&cache, 1);
    let logged = || db.stats().map(|stats| (stats.commits, stats.log_since_checkpoint)).unwrap();
    let before = logged();
    assert!((0..100).all(|_| read_through(&cache, 1)));
    assert_eq!(logged(), before);
    let counts = || cache.stats().map(|stats| (stats.entries, stats.hits, stats.misses)).unwrap();
    assert_eq!(counts(), (1, 100, 1));
    assert!(db.drop_cache("c").unwrap());
    assert_eq!(counts(), (0, 0, 0));
}

#[test]
fn large_value_makes_its_room_and_one_larger_than_the_cache_is_refused() {
    let site = Site::new();
    let db = open(&site);
    let cache = cache_of(&db, 1 << 20);
    (0..2000).for_each(|key| _ = read_through(&cache, key));
    let (before, error) = (cache.stats().unwrap(), cache.set("large", vec![0; 1 << 20], None).unwrap_err());
    assert!(matches!(error, Error::Limit { .. }) && error.to_string().contains("max_bytes"), "{error}");
    assert_eq!(cache.stats().unwrap(), before);
    cache.set("large", vec![3; 1_000_000], None).unwrap();
    assert_eq!(cache.get("large").unwrap().unwrap(), vec![3; 1_000_000]);
    assert_invalid(cache.set_max_bytes(0), "max_bytes");
    assert_invalid(cache.set("key", "", Some(HOUR * 10_000_000)), "100 years");
    assert_sound(&db);
}

#[test]
fn space_of_expired_entries_returns_while_the_cache_is_idle() {
    let site = Site::new();
    let db = open(&site);
    let cache = cache_of(&db, 10 << 20);
    (0..1000u32).for_each(|key| cache.set(key.to_be_bytes(), [1; 1000], Some(100 * TICK)).unwrap());
    wait_until("the space returns", || {
        testing::vacuum(&db).unwrap();
        pages_used(&db) < 10
    });
    assert_sound(&db);
}

#[test]
fn value_is_computed_once_and_another_takes_over_from_one_that_dies() {
    let site = Site::new();
    let ask = |site: &Site, number| {
        let value = open(site).cache("c").unwrap().get_or_compute("key", None, || {
            site.counter(0).fetch_add(1, SeqCst);
            if number == 0 {
                steps::reach(site, 1);
                steps::idle_until_killed();
            }
            std::thread::sleep(5 * TICK);
            Ok::<_, Error>(b"value".into())
        });
        assert_eq!(value.unwrap(), b"value");
    };
    let mut first = site.spawn(0, ask);
    steps::follow(&site, &mut first, 1);
    let (others, cache) =
        (Vec::from_iter((1..6).map(|number| site.spawn(number, ask))), open(&site).cache("c").unwrap());
    wait_until("all have missed", || cache.stats().unwrap().misses == 6);
    first.kill();
    others.into_iter().for_each(Child::finish);
    assert_eq!(site.counter(0).load(SeqCst), 2);
}

#[test]
fn computed_value_does_not_replace_one_that_was_set_meanwhile() {
    let site = Site::new();
    let cache = open(&site).cache("c").unwrap();
    cache.get_or_compute("key", None, || cache.set("key", "newer", None).map(|()| b"older".into())).unwrap();
    assert_eq!(cache.get("key").unwrap().unwrap(), b"newer");
}
