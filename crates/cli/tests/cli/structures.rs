//! `--ttl`, `push`, `claim` and `lock`, and what `stat` and `dump` say of them.

use std::process::Child;
use std::time::Duration;

use latchwork::Ttl;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{Outcome, Scratch, signal, wait_until};

#[test]
fn put_and_incr_give_a_time_to_live() {
    let scratch = Scratch::new();
    scratch.run("put db soon value --ttl 0.01").ok();
    assert_eq!(
        [scratch.run("incr db n --ttl 600").ok(), scratch.run("incr db n --ttl 9000").ok()],
        ["1\n", "2\n"]
    );
    std::thread::sleep(Duration::from_millis(10));
    scratch.run("get db soon").says(1, &["not found"]);
    let ttl = scratch.open("db").table("main").unwrap().ttl("n").unwrap();
    assert!(matches!(ttl, Ttl::Left(left) if left.as_secs() < 600));
    for bad in ["-1", "nan", "1e30", "soon"] {
        let refused = scratch.run(&format!("put other k v --ttl {bad}"));
        assert!(
            refused.0.status.code() == Some(2) && refused.stderr().contains("positive number of seconds")
        );
    }
    assert!(!scratch.path("other").exists());
}

#[test]
fn jobs_are_claimed_by_priority_and_then_in_order() {
    let scratch = Scratch::new();
    for args in ["first", "later --delay 600", "last --priority -1", "urgent --priority 5"] {
        scratch.run(&format!("push db q {args}")).ok();
    }
    scratch.run_piped("push db q", b"\0\xff").ok();
    let claims = ["", "", "--raw", ""].map(|flag| scratch.run(&format!("claim db q {flag}")).0.stdout);
    assert_eq!(claims, [&b"urgent\n"[..], b"first\n", b"\0\xff", b"last\n"]);
    for patience in ["--no-wait", "--timeout 0.5"] {
        scratch.run(&format!("claim db q {patience}")).says(1, &["no job"]);
    }
    scratch.run("put db k v --table q").says(2, &["in use as a queue"]);
}

#[test]
fn job_is_done_only_if_its_program_succeeds_or_it_is_printed() {
    let scratch = Scratch::new();
    scratch.run("push db q work").ok();
    let failed =
        scratch.shell("latchwork claim db q -- sh -c 'cat; echo \" $LATCHWORK_JOB_ATTEMPTS\"; exit 7'");
    assert_eq!((failed.0.status.code(), failed.stdout()), (Some(7), "work 1\n".into()));
    scratch.run("claim db q -- ./absent").says(2, &["cannot run", "absent"]);
    scratch.shell("latchwork claim db q > /dev/full").says(2, &["standard output"]);
    assert_eq!(scratch.shell("latchwork claim db q -- printenv LATCHWORK_JOB_ATTEMPTS").ok(), "4\n");
    scratch.run("push db q poison").ok();
    assert_eq!(scratch.run("claim db q --max-attempts 1 -- false").0.status.code(), Some(1));
    let expected =
        json!([{"name": "q", "ready": 0, "delayed": 0, "claimed": 0, "failed": 1, "oldest": null}]);
    assert_eq!(scratch.stat()["queues"], expected);
}

#[test]
fn waiting_claim_gets_a_later_job_and_ends_at_ctrl_c() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    let start = || {
        let consumer = scratch.command("claim db q").spawn().unwrap();
        wait_until("it is attached", || db.stats().unwrap().processes.contains(&consumer.id()));
        consumer
    };
    let consumer = start();
    scratch.run("push db q work").ok();
    assert_eq!(Outcome::of(consumer).ok(), "work\n");
    let consumer = start();
    signal(&consumer, Signal::INT);
    assert_eq!(Outcome::of(consumer).0.status.code(), None);
}

#[test]
fn programs_under_one_lock_take_turns_with_growing_fences() {
    let scratch = Scratch::new();
    let script = "for n in 1 2 3 4 5 6; do
        latchwork lock db l -- sh -c 'mkdir inside && echo $LATCHWORK_FENCE && sleep 0.02 && rmdir inside' &
    done; wait";
    let fences = Vec::from_iter(scratch.shell(script).ok().lines().map(|line| line.parse::<u64>().unwrap()));
    assert!(fences.len() == 6 && fences.is_sorted_by(|one, next| one < next), "{fences:?}");
}

/// The program notes a SIGTERM, and goes on until the file `stop` exists.
fn hold(scratch: &Scratch) -> Child {
    let script = "trap 'touch signalled' TERM; touch begun; until [ -e stop ]; do sleep 0.02; done";
    let holder = scratch.command("lock db l -- sh -c").arg(script).spawn().unwrap();
    wait_until("the program runs", || scratch.path("begun").exists());
    holder
}

#[test]
fn lock_is_held_for_as_long_as_the_program_outlasts_a_signal() {
    let scratch = Scratch::new();
    let holder = hold(&scratch);
    assert_eq!(
        scratch.stat()["locks"],
        json!([{"name": "l", "limit": 1, "holders": [holder.id()], "waiters": 0}])
    );
    signal(&holder, Signal::TERM);
    wait_until("the signal is passed on", || scratch.path("signalled").exists());
    scratch.run("lock db l --no-wait -- true").says(1, &[&format!("held by process {}", holder.id())]);
    scratch.write("stop", "");
    Outcome::of(holder);
    scratch.run("lock db l --no-wait -- true").ok();
}

#[test]
fn program_dies_with_the_process_that_holds_its_lock() {
    let scratch = Scratch::new();
    let holder = hold(&scratch);
    signal(&holder, Signal::KILL);
    // Its output ends only when the program has gone too.
    let ended = std::thread::spawn(|| Outcome::of(holder));
    wait_until("the program dies", || ended.is_finished());
    scratch.run("lock db l --no-wait -- true").ok();
}

#[test]
fn stat_shows_the_structures_and_dump_says_what_it_leaves_out() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    let cache = db.cache("pages").unwrap();
    cache.set("key", "value", None).unwrap();
    ["key", "other"].into_iter().for_each(|key| _ = cache.get(key).unwrap());
    db.queue("\x1b[31m").unwrap().push("job").unwrap();
    let _held = db.lock("report").unwrap().acquire().unwrap();
    assert_eq!(scratch.stat()["caches"][0]["hit_rate"], 0.5);
    assert!(scratch.stat()["queues"][0]["oldest"].is_f64());
    let text = scratch.run("stat db").ok();
    let shows = |words: &str| {
        text.lines().any(|line| Vec::from_iter(line.split_whitespace()).join(" ").starts_with(words))
    };
    assert!(shows("pages 1 73 B 64.0 MiB 50.0% 0") && shows("\\x1b[31m 1 0 0 0"), "{text}");
    assert!(shows(&format!("report 1 0 {}", std::process::id())), "{text}");
    scratch.run("put db k v --ttl 600").ok();
    scratch.run("dump db").says(0, &["leaves out 1 deadline, 1 queue, 1 cache"]);
}
