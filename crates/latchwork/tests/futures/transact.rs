//! `transact_async` always gets through.

use std::time::Duration;

use latchwork::{Db, Durability, Error, Result};

use crate::steps::{self, text};
use crate::support::Site;
use crate::{on_tokio, open};

/// Adds one to a counter, slowly.
async fn add_slowly(db: Db, key: &'static str, pause: Duration) -> Result<()> {
    let table = db.table("t")?;
    db.transact_async(async |mut tx| {
        let old =
            tx.get_async(&table, key).await?.map_or(0, |old| str::from_utf8(&old).unwrap().parse().unwrap());
        tokio::time::sleep(pause).await;
        tx.put(&table, key, (old + 1).to_string())
    })
    .await
}

#[test]
fn tasks_that_await_inside_it_each_commit_once() {
    let site = Site::new();
    let db = open(&site);
    on_tokio(async {
        let tasks = Vec::from_iter(
            (0..100).map(|_| tokio::spawn(add_slowly(db.clone(), "n", Duration::from_millis(1)))),
        );
        for task in tasks {
            task.await.unwrap().unwrap();
        }
    });
    assert_eq!(text(&db.table("t").unwrap(), "n").unwrap(), "100");
}

#[test]
fn it_gets_through_beside_a_process_that_keeps_writing_what_it_reads() {
    let site = Site::new();
    let db = open(&site);
    let mut writer = site.spawn(0, |site, _| {
        let table = open(site).table("t").unwrap().with_durability(Durability::Relaxed);
        loop {
            table.add("n", 1).unwrap();
            steps::reach(site, 1);
        }
    });
    steps::follow(&site, &mut writer, 1);
    for pause in [10, 70].map(Duration::from_millis) {
        on_tokio(add_slowly(db.clone(), "n", pause)).unwrap();
    }
    writer.kill();
}

#[test]
fn work_that_fails_or_writes_past_its_transaction_commits_nothing() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    let outcome = on_tokio(db.transact_async(async |mut tx| {
        tx.put(&table, "key", "value")?;
        table.put_async("other", "value").await
    }));
    assert!(matches!(outcome, Err(Error::Invalid { .. })));
    assert_eq!(table.first().unwrap(), None);
}

#[test]
fn its_work_has_a_helper_to_read_with_while_many_tasks_wait_for_its_turn_to_end() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap().with_durability(Durability::Relaxed);
    table.put("long", vec![0; 2 << 20]).unwrap();
    on_tokio(async {
        for table in vec![table.clone(); 40] {
            tokio::spawn(async move { while table.add_async("n", 1).await.is_ok() {} });
        }
        let work = db.transact_async(async |mut tx| {
            tx.get_async(&table, "n").await?;
            tokio::time::sleep(Duration::from_millis(5)).await;
            tx.get_async(&table, "long").await?;
            tx.put(&table, "n", "0")
        });
        work.await.unwrap();
    });
}
