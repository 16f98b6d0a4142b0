//! Processes that are stopped, and processes that signals keep interrupting.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use latchwork::testing::{self, Fate};
use latchwork::{Error, Options};

use crate::crew::{self, Commits, Sizes, Writer, audit, site_with};
use crate::history::PERIOD;
use crate::steps::{assert_sound, open, open_with, text, wait_until_stopped};
use crate::support::{Child, Site, sized, wait_until};

const TIMEOUT: Duration = Duration::from_millis(200);

/// Holding a page, a lane, and the log's write latch.
const STOPS: [&str; 3] = ["mtr.marked", "log.copying", "log.leading"];

fn stop_while_writing(site: &Site, stop: usize) -> Child {
    let mut child = site.spawn(stop as u64, |site, stop| {
        let ((_db, table), point) = (open(site), STOPS[stop as usize]);
        testing::arm(point, 0, Fate::Stop);
        table.put("stopped", ".").unwrap();
    });
    wait_until_stopped(&mut child);
    child
}

/// The holder that a timeout names, and how long it waited.
#[track_caller]
fn timeout_of(error: Error) -> (Option<u32>, Duration) {
    match error {
        Error::Timeout { holder, waited, .. } => (holder, waited),
        Error::OutcomeUnknown { source, .. } => timeout_of(*source),
        other => panic!("{other}"),
    }
}

#[test]
fn a_stopped_holder_is_waited_for_and_named_and_never_robbed() {
    for (stop, point) in STOPS.iter().enumerate() {
        let site = Site::new();
        let (db, table) = open_with(&site, Options::new().timeout(TIMEOUT));
        table.put("first", "").unwrap();
        let stopped = stop_while_writing(&site, stop);
        let error = table.put("impatient", "").unwrap_err();
        assert!(error.to_string().contains(&format!("process {}", stopped.id())), "{point}: {error}");
        assert_eq!(timeout_of(error).0, Some(stopped.id()));

        let mut patient = site.spawn(0, |site, _| open(site).1.put("patient", "done").unwrap());
        wait_until("the patient one waits", || {
            assert_eq!(patient.ended(), None, "{point}");
            db.stats().unwrap().blocked.iter().any(|blocked| blocked.pid == patient.id())
        });
        stopped.signal(libc::SIGCONT);
        [stopped, patient].into_iter().for_each(Child::finish);
        let (db, table) = open(&site);
        assert!(table.contains_key("stopped").unwrap());
        assert_eq!((text(&table, "patient").unwrap().as_str(), db.stats().unwrap().resets), ("done", 0));
        assert_sound(&db);
    }
}

/// Runs `work` while another thread keeps signalling this one, with no `SA_RESTART`.
fn under_signals<T>(work: impl FnOnce() -> T) -> T {
    static CAUGHT: AtomicU64 = AtomicU64::new(0);
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, SeqCst);
    }
    // SAFETY: the action is plain data, and its handler only touches an atomic.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as extern "C" fn(i32) as usize;
        assert_eq!(libc::sigaction(libc::SIGUSR1, &raw const action, std::ptr::null_mut()), 0);
        libc::gettid()
    };
    let sender = std::thread::spawn(move || {
        while !IS_OVER.load(SeqCst) {
            // SAFETY: the call takes no pointer, and reaches only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), target, libc::SIGUSR1) };
            std::thread::sleep(Duration::from_micros(100));
        }
    });
    wait_until("signals arrive", || CAUGHT.load(SeqCst) > 0);
    let outcome = work();
    IS_OVER.store(true, SeqCst);
    sender.join().unwrap();
    outcome
}

#[test]
fn signals_disturb_no_open_commit_or_close() {
    let site = site_with(Sizes::Tiny, Commits::Mixed);
    let work = |site: &Site, number| {
        under_signals(|| {
            for _ in 0..sized(6, 200) {
                let writer = Writer::start(site, number);
                (0..PERIOD).for_each(|_| writer.commit());
                crew::audit_through(site, &writer.history);
            }
        });
    };
    [0, 1, 2].map(|number| site.spawn(number, work)).into_iter().for_each(Child::finish);
    audit(&site);
}

#[test]
fn signals_neither_shorten_a_timeout_nor_put_it_off() {
    let site = Site::new();
    let stopped = stop_while_writing(&site, 0);
    let wait = |site: &Site, _| {
        let db = Options::new().timeout(TIMEOUT).open(site.path("db")).unwrap();
        // The signals stop only when the wait ends, so one that each signal renewed would hang.
        under_signals(|| {
            let began = Instant::now();
            let (_, waited) =
                timeout_of(db.table("main").and_then(|table| table.put("key", "")).unwrap_err());
            assert!(TIMEOUT <= waited && waited <= began.elapsed());
        });
    };
    site.spawn(0, wait).finish();
    stopped.signal(libc::SIGCONT);
    stopped.finish();
}
