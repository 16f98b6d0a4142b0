//! Four processes append to one log and share their syncs, while a fifth follows the log and drops
//! what it has read.
//!
//! Run it with `cargo run --example log`.

use std::env;
use std::error::Error;
use std::process::Command;

use latchwork::log::Log;

const WRITERS: usize = 4;
const RECORDS: usize = 100;

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, name, path] = &env::args().collect::<Vec<_>>()[..] {
        let log = Log::open(path)?;
        for number in 0..RECORDS {
            let at = log.append(format!("writer {name}, event {number}").as_bytes())?;
            log.sync_to(at)?;
        }
        return Ok(log.close()?);
    }
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("events");
    let log = Log::open(&path)?;
    let mut writers = Vec::new();
    for name in 0..WRITERS {
        writers.push(Command::new(env::current_exe()?).arg(name.to_string()).arg(&path).spawn()?);
    }

    let (mut reader, mut count) = (log.read_from(log.start()?)?, 0);
    while count < WRITERS * RECORDS {
        reader.wait()?;
        for record in &mut reader {
            let (at, bytes) = record?;
            count += 1;
            if count % RECORDS == 0 {
                println!("record {count}, at {at}: {}", String::from_utf8_lossy(&bytes));
                log.drop_before(at)?;
            }
        }
    }
    for mut writer in writers {
        assert!(writer.wait()?.success());
    }
    assert_eq!(log.read_from(log.start()?)?.count(), 1);
    Ok(log.close()?)
}
