//! The log on its own.

use latchwork::Result;
use latchwork::log::{Log, Lsn, MAX_RECORD_SIZE, Options, Reader, SyncMethod};

use crate::{BRIEF, PATIENCE, scratch};

#[test]
fn positions_are_numbers() {
    const POSITION: Lsn = Lsn::new(40);
    const NUMBER: u64 = POSITION.get();
    assert_eq!((NUMBER, POSITION.to_string(), Lsn::default().get()), (40, "40".into(), 0));
    assert_eq!((POSITION + 2, POSITION - Lsn::new(8), Lsn::new(8) - POSITION), (Lsn::new(42), 32, 0));
}

#[test]
fn a_reader_follows_what_is_synced() -> Result<()> {
    let directory = scratch();
    let log: Log = Log::open(directory.path().join("log"))?;
    let start: Lsn = log.start()?;
    let mut reader: Reader = log.read_from(start)?;
    let first: Lsn = log.append(b"first")?;
    assert!(start <= first && log.durable_end()? <= first && first < log.end()?);
    assert!(reader.next().is_none() && !reader.wait_for(BRIEF)?);

    let () = log.sync_to(first)?;
    let () = reader.wait()?;
    assert_eq!(reader.next().unwrap()?, (first, "first".into()));
    let second = log.clone().append(&[])?;
    let () = log.sync()?;
    assert!(reader.wait_for(PATIENCE)?);
    assert_eq!(reader.next().unwrap()?, (second, vec![]));
    assert_eq!([reader.next_position(), log.durable_end()?], [log.end()?; 2]);

    let () = log.drop_before(second)?;
    assert_eq!(log.start()?, second);
    log.close()
}

#[test]
fn every_sync_method_keeps_records_longer_than_the_ring() -> Result<()> {
    assert_eq!((SyncMethod::default(), MAX_RECORD_SIZE.min(1 << 30)), (SyncMethod::Direct, 1_usize << 30));
    for method in [SyncMethod::Direct, SyncMethod::Fdatasync, SyncMethod::Fsync] {
        let directory = scratch();
        let options: Options = Options::new()
            .ring_size(64_usize << 10)
            .segment_size(64_u64 << 10)
            .sync_method(method)
            .timeout(PATIENCE);
        let log = options.open(directory.path())?;
        let position = log.append(&vec![5; 200_000])?;
        log.close()?;
        let records = Options::default().open(directory.path())?.read_from(position)?;
        assert!(records.map(Result::unwrap).eq([(position, vec![5; 200_000])]), "{method:?}");
    }
    Ok(())
}
