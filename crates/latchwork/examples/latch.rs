//! Four processes move money between two accounts under one latch. A fifth is killed halfway
//! through a transfer, and the next writer mends what it left.
//!
//! Run it with `cargo run --example latch`.

use std::error::Error;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, io};

use latchwork::latch::{Shared, WriteGuard};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A new file is all zeros, and every whole transfer keeps the sum at zero.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Accounts {
    payer: i64,
    payee: i64,
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, role, path] = &env::args().collect::<Vec<_>>()[..] {
        return work(role, &Shared::open(path)?);
    }
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("accounts.shm");
    let accounts = Shared::<Accounts>::open(&path)?;

    let mut stuck = start("stall", &path)?;
    while accounts.wait_for_progress(0)?.is_none() {
        assert!(stuck.try_wait()?.is_none());
        std::thread::yield_now();
    }
    let workers = (0..4).map(|_| start("transfer", &path)).collect::<io::Result<Vec<_>>>()?;
    stuck.kill()?;
    stuck.wait()?;
    for mut worker in workers {
        assert!(worker.wait()?.success());
    }

    let result = accounts.read()?;
    println!("{result:?} after {} waits", accounts.stats()?.waits);
    assert_eq!((result.payer, result.payee), (-40_000, 40_000));
    Ok(())
}

fn start(role: &str, path: &Path) -> io::Result<Child> {
    Command::new(env::current_exe()?).arg(role).arg(path).stdin(Stdio::piped()).spawn()
}

fn work(role: &str, accounts: &Shared<Accounts>) -> Result<(), Box<dyn Error>> {
    for _ in 0..10_000 {
        let mut accounts = accounts.write()?;
        if WriteGuard::is_poisoned(&accounts) {
            println!("a writer died, leaving {accounts:?}");
            accounts.payer = -accounts.payee;
        }
        accounts.payer -= 1;
        if role == "stall" {
            WriteGuard::publish(&accounts, 1);
            io::stdin().read_line(&mut String::new())?;
        }
        accounts.payee += 1;
    }
    Ok(())
}
