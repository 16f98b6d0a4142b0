//! `archive`, `recover`, `follow` and `promote`, as real processes: on a directory, and on MinIO behind a proxy that can fail.

#[path = "../../../latchwork/tests/durability/disk/mod.rs"]
#[allow(dead_code, reason = "this suite uses a part")]
mod disk;
#[path = "../cli/support.rs"]
#[allow(dead_code, reason = "this suite uses a part")]
mod support;

mod ledger;
mod minio;
mod proxy;
mod site;

mod chaos;
mod damage;
mod power_cuts;
mod recovering;
mod replicas;
mod stores;
mod upkeep;
mod writers;

/// `long` under `LATCHWORK_LONG`, or else `short`.
fn sized<T>(short: T, long: T) -> T {
    if std::env::var_os("LATCHWORK_LONG").is_some() { long } else { short }
}
