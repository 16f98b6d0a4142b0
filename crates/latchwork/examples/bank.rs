//! Bank transfers: tellers in several processes move money, while an auditor adds it up.
//!
//! Run it with `cargo run --example bank`.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use latchwork::{Db, Table};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TELLERS: usize = 8;
const TRANSFERS_EACH: usize = 100;
const ACCOUNTS: usize = 10;
const OPENING_BALANCE: u64 = 100;

fn main() -> Result<()> {
    // Each teller is this program again, given the database's path.
    if let Some(path) = std::env::args_os().nth(1) {
        return serve_customers(path.as_ref());
    }
    let directory = tempfile::tempdir()?;
    let db = Db::open(directory.path())?;
    let accounts = db.table("accounts")?;
    db.transact(|tx| {
        (0..ACCOUNTS)
            .try_for_each(|account| tx.put(&accounts, account.to_string(), OPENING_BALANCE.to_string()))
    })?;

    let start = |_| Command::new(std::env::current_exe()?).arg(db.path()).spawn();
    let tellers = (0..TELLERS).map(start).collect::<std::io::Result<Vec<_>>>()?;
    for mut teller in tellers {
        while teller.try_wait()?.is_none() {
            audit(&accounts)?;
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(teller.wait()?.success());
    }
    let (total, conflicts) = (audit(&accounts)?, db.stats()?.conflicts);
    println!(
        "{TELLERS} processes tried {TRANSFERS_EACH} transfers each; {conflicts} ran again after a conflict"
    );
    println!("the accounts hold {total}, as they did at every audit");
    Ok(())
}

fn serve_customers(path: &Path) -> Result<()> {
    let db = Db::open(path)?;
    let accounts = db.table("accounts")?;
    for _ in 0..TRANSFERS_EACH {
        let [from, to] = [(); 2].map(|()| fastrand::usize(..ACCOUNTS).to_string());
        transfer(&db, &accounts, &from, &to, fastrand::u64(1..50))?;
    }
    Ok(())
}

/// Moves the money, unless `from` has too little. It takes no lock: if another process changes
/// either balance meanwhile, the closure runs again.
fn transfer(db: &Db, accounts: &Table, from: &str, to: &str, amount: u64) -> Result<bool> {
    db.transact(|tx| {
        let balance = parse(tx.get(accounts, from)?.ok_or("no such account")?)?;
        let Some(left) = balance.checked_sub(amount) else { return Ok(false) };
        tx.put(accounts, from, left.to_string())?;
        let balance = parse(tx.get(accounts, to)?.ok_or("no such account")?)?;
        tx.put(accounts, to, (balance + amount).to_string())?;
        Ok(true)
    })
}

/// An iterator reads one snapshot, so it never sees half a transfer, and holds no teller up.
fn audit(accounts: &Table) -> Result<u64> {
    let total = accounts.iter().map(|entry| parse(entry?.1)).sum::<Result<u64>>()?;
    assert_eq!(total, ACCOUNTS as u64 * OPENING_BALANCE);
    Ok(total)
}

fn parse(balance: Vec<u8>) -> Result<u64> {
    Ok(String::from_utf8(balance)?.parse()?)
}
