//! Every call against a model, where most need a helper, and beside another process.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use latchwork::{Db, Durability, Result};

use crate::steps::assert_sound;
use crate::support::{Site, seeds, sized};
use crate::{on_tokio, open, open_cramped, poll_once};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Model {
    rows: BTreeMap<Vec<u8>, Vec<u8>>,
    jobs: VecDeque<Vec<u8>>,
    count: i64,
}

fn random_value(rng: &mut Rng) -> Vec<u8> {
    let longest = [100, 100, 1000, 1000, 5000, 100_000][rng.usize(..6)];
    vec![rng.u8(..); if rng.u16(..500) == 0 { 1_500_000 } else { rng.usize(..longest) }]
}

async fn step(db: &Db, model: &mut Model, rng: &mut Rng) -> Result<()> {
    let durability = if rng.u8(..4) == 0 { Durability::Durable } else { Durability::Relaxed };
    let table = db.table("t")?.with_durability(durability);
    let (key, value) = (rng.u16(..600).to_be_bytes().to_vec(), random_value(rng));
    match rng.u8(..12) {
        0..3 => {
            let table = if rng.bool() { table.with_ttl(HOUR)? } else { table };
            table.put_async(&key, &value).await?;
            model.rows.insert(key, value);
        }
        3 => table.delete_async(&key).await.map(|()| _ = model.rows.remove(&key))?,
        4 => assert_eq!(table.get_async(&key).await?.as_ref(), model.rows.get(&key)),
        5 => {
            let (entries, expected) = (table.range(&key[..]..), model.rows.range(key.clone()..));
            let (mut stream, expected) = match rng.bool() {
                true => (entries.into_stream(), Vec::from_iter(expected)),
                false => (entries.into_reversed_stream(), Vec::from_iter(expected.rev())),
            };
            for index in 0..30 {
                // A step that is dropped loses no entry.
                let polled = poll_once(pin!(stream.next()));
                let entry =
                    if let std::task::Poll::Ready(entry) = polled { entry } else { stream.next().await };
                assert_eq!(
                    entry.transpose()?.as_ref().map(|(key, value)| (key, value)),
                    expected.get(index).copied()
                );
            }
        }
        6 | 7 => {
            let (counts, count) = (db.table("counts")?, if rng.u8(..20) == 0 { 300 } else { 3 });
            let keys = Vec::from_iter((0..count).map(|_| rng.u16(..600).to_be_bytes()));
            db.transact_async(async |mut tx| {
                assert_eq!(tx.get_async(&table, &key).await?.as_ref(), model.rows.get(&key));
                keys.iter().try_for_each(|key| tx.put(&table, key, key))?;
                tx.add_blind(&counts, "n", 1)
            })
            .await?;
            model.rows.extend(keys.iter().map(|key| (key.to_vec(), key.to_vec())));
            model.count += 2;
            assert_eq!(counts.add_async("n", 1).await?, model.count);
        }
        8 => db.queue("q")?.push_async(&value).await.map(|_| model.jobs.push_back(value))?,
        9 => {
            let Some(expected) = model.jobs.pop_front() else { return db.sync_async().await };
            let job = db.queue("q")?.claim_async().await?;
            assert_eq!((job.value(), job.attempts()), (&expected[..], 1));
            job.extend_async(HOUR).await?;
            job.ack_async().await?;
        }
        10 => {
            let cache = db.cache("c")?;
            cache.set_async(&key, &value, rng.bool().then_some(HOUR)).await?;
            assert_eq!(cache.get_async(&key).await?, Some(value));
            assert!(rng.bool() || cache.delete_async(&key).await?);
        }
        _ => db.lock("l")?.acquire_async().await?.release_async().await?,
    }
    Ok(())
}

async fn agree_with_model(seed: u64) {
    let (site, mut model, mut rng) = (Site::new(), Model::default(), Rng::with_seed(seed));
    let db = open_cramped(&site);
    db.cache("c").unwrap().set_max_bytes(2 << 20).unwrap();
    let neighbour = site.spawn(0, |site, _| {
        let db = open_cramped(site);
        loop {
            let _held = db.lock("l").unwrap().acquire().unwrap();
            db.table("other").unwrap().put([fastrand::u8(..)], [0; 3000]).unwrap();
        }
    });
    for _ in 0..sized(1200, 10_000) {
        step(&db, &mut model, &mut rng).await.unwrap();
    }
    neighbour.kill();
    assert!(db.table("t").unwrap().iter().map(Result::unwrap).eq(model.rows));
    assert_sound(&db);
    db.close_async().await.unwrap();
}

#[test]
fn calls_agree_with_a_model_on_tokio() {
    seeds(sized(1, 20)).for_each(|seed| on_tokio(agree_with_model(seed)));
}

#[test]
fn calls_agree_with_a_model_on_another_executor() {
    seeds(sized(1, 20)).for_each(|seed| futures_executor::block_on(agree_with_model(!seed)));
}

#[test]
fn cached_read_is_ready_at_once_and_a_durable_put_only_once_it_is_synced() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    table.put("key", "value").unwrap();
    assert!(poll_once(pin!(table.get_async("key"))).is_ready());
    for _ in 0..20 {
        let before = db.stats().unwrap().syncs;
        futures_executor::block_on(table.put_async("key", "new")).unwrap();
        assert!(db.stats().unwrap().syncs > before);
    }
}
