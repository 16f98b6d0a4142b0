//! One execution of a model: its threads, their clocks, its words, and who sleeps on which.
//!
//! Both checkers run a model's threads as coroutines of the test's own thread, so all of this is
//! thread-local, and nothing else runs between two calls into the checker.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::time::Duration;

use shuttle::rand::Rng;

use super::word::{Operation, Word};
use crate::os::sync::{MILLISECOND, PATIENT_ROUND, SECOND};

/// Thread 0 starts the others. Loom has room for one fewer.
pub const THREADS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Outside,
    /// The fixture is being made, with real atomics.
    SettingUp,
    Loom,
    Shuttle,
}

/// A word's address and, for the mark that a load leaves, the thread.
type Key = (usize, Option<usize>);

#[derive(Default)]
struct State {
    /// The words that the fixture left other than zero.
    initial: BTreeMap<usize, u64>,
    words: BTreeMap<Key, Rc<Word>>,
    /// A bit for each thread that has loaded a word since it was last written.
    loaders: BTreeMap<usize, u8>,
    /// A bit for each thread that has ever used a word, and whether any wrote it.
    usage: BTreeMap<usize, (u8, bool)>,
    /// Zero words. Loom wants a word made before any thread that uses it.
    spare: Vec<Word>,
    most_words: Option<usize>,
    sleepers: Vec<Sleeper>,
    clocks: [u64; THREADS],
    expiries: [usize; THREADS],
    stalls: [Option<Stall>; THREADS],
    steps: Vec<Action>,
}

struct Stall {
    file: &'static str,
    action: Box<dyn FnOnce()>,
}

struct Sleeper {
    thread: usize,
    address: usize,
    unpark: Box<dyn FnOnce()>,
}

struct Action {
    thread: usize,
    address: usize,
    operation: Operation,
    found: u64,
    location: &'static Location<'static>,
}

thread_local! {
    static STAGE: Cell<Stage> = const { Cell::new(Stage::Outside) };
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static STATE: RefCell<State> = RefCell::default();
}

pub(super) fn stage() -> Stage {
    STAGE.get()
}

pub fn is_running() -> bool {
    matches!(stage(), Stage::Loom | Stage::Shuttle)
}

pub fn current_thread() -> usize {
    CURRENT.get()
}

/// Makes a fixture, whose words each execution then starts from.
pub(super) fn set_up<T>(make: impl FnOnce() -> T) -> T {
    // Half a second ahead of the executions, so that a liveness check here takes the lease for all of them.
    STATE.set(State { clocks: [SECOND + SECOND / 2; THREADS], ..State::default() });
    STAGE.set(Stage::SettingUp);
    let fixture = make();
    STAGE.set(Stage::Outside);
    fixture
}

/// Runs `work` as each thread in turn, while setting up.
pub(super) fn as_each_thread(work: impl Fn()) {
    for thread in (0..THREADS).rev() {
        CURRENT.set(thread);
        work();
    }
}

pub fn note_initial(address: usize, value: u64) {
    if stage() == Stage::SettingUp {
        STATE.with_borrow_mut(|state| match value {
            0 => state.initial.remove(&address),
            _ => state.initial.insert(address, value),
        });
    }
}

/// Runs `model` as thread 0 of a new execution.
pub(super) fn run(stage: Stage, model: impl FnOnce()) {
    let word = if stage == Stage::Loom { Word::loom } else { Word::shuttle };
    STATE.with_borrow_mut(|state| {
        state.words =
            state.initial.iter().map(|(&address, &value)| ((address, None), Rc::new(word(value)))).collect();
        let spare = state.most_words.map_or(1000, |most| most - state.words.len() + 120);
        state.spare = (0..spare).map(|_| word(0)).collect();
        state.clocks = std::array::from_fn(|thread| SECOND + thread as u64 * MILLISECOND);
        state.expiries = [0; THREADS];
        state.loaders.clear();
        state.steps.clear();
    });
    STAGE.set(stage);
    model();
    STATE.with_borrow_mut(|state| {
        state.most_words = state.most_words.max(Some(state.words.len()));
        state.words.clear();
        state.spare.clear();
    });
    STAGE.set(Stage::Outside);
}

/// Makes a call into the checker, during which other threads may run.
fn switching<T>(call: impl FnOnce() -> T) -> T {
    let thread = current_thread();
    let result = call();
    CURRENT.set(thread);
    result
}

/// Starts a thread with a larger stack than loom's own, which a few pages would fill.
pub(super) fn spawn_in_loom(work: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(work).unwrap()
}

/// Runs each of `threads` as a new thread of the model and `meanwhile` in this one, to their ends.
pub(super) fn together<F: Fn() + Sync>(threads: impl IntoIterator<Item = F>, meanwhile: impl FnOnce()) {
    let threads: Vec<F> = threads.into_iter().collect();
    let spawn = |(index, work): (usize, &F)| -> Box<dyn FnOnce()> {
        let work: &(dyn Fn() + Sync) = work;
        // SAFETY: the thread is joined below, and a panic ends the process before it unwinds.
        let work: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(work) };
        let work = move || {
            CURRENT.set(index + 1);
            work();
        };
        if stage() == Stage::Loom {
            let thread = spawn_in_loom(work);
            Box::new(|| thread.join().unwrap())
        } else {
            let thread = shuttle::thread::spawn(work);
            Box::new(|| thread.join().unwrap())
        }
    };
    let joins: Vec<_> = switching(|| threads.iter().enumerate().map(spawn).collect());
    meanwhile();
    joins.into_iter().for_each(switching);
}

/// Has this thread run `action` before the next atomic operation that it makes in the source `file`.
/// So a model can begin from a race that takes more preemptions than a checker would try.
pub(super) fn stall_in(file: &'static str, action: impl FnOnce() + 'static) {
    STATE.with_borrow_mut(|state| {
        state.stalls[current_thread()] = Some(Stall { file, action: Box::new(action) })
    });
}

#[track_caller]
pub fn apply(address: usize, operation: Operation, order: Ordering) -> u64 {
    let (thread, location) = (current_thread(), Location::caller());
    let is_due = |stall: &mut Stall| location.file().ends_with(stall.file);
    if let Some(stall) = STATE.with_borrow_mut(|state| state.stalls[thread].take_if(is_due)) {
        (stall.action)();
    }
    if stage() == Stage::Shuttle && is_contested(address, operation) {
        switching(|| shuttle::thread::sleep(Duration::ZERO));
    }
    let found = switching(|| word((address, None)).apply(operation, order));
    if stage() == Stage::Loom {
        show_races(address, operation, found);
    }
    let action = Action { thread, address, operation, found, location };
    STATE.with_borrow_mut(|state| state.steps.push(action));
    found
}

fn word(key: Key) -> Rc<Word> {
    STATE.with_borrow_mut(|State { words, spare, .. }| {
        let fresh = || Rc::new(spare.pop().expect("the execution ran out of spare words"));
        Rc::clone(words.entry(key).or_insert_with(fresh))
    })
}

/// Whether, in the executions so far, the word was written and was used by two threads. Shuttle's
/// few switches would be wasted on the others, which are most.
fn is_contested(address: usize, operation: Operation) -> bool {
    STATE.with_borrow_mut(|state| {
        let (users, written) = state.usage.entry(address).or_default();
        *users |= 1 << current_thread();
        *written |= !matches!(operation, Operation::Load);
        *written && users.count_ones() > 1
    })
}

/// Loom compares a write only with the word's last access, so it misses the race with a load that
/// another load has followed. Here each load leaves a mark of its own, which the next write meets.
fn show_races(address: usize, operation: Operation, found: u64) {
    let thread = current_thread();
    let marks = STATE.with_borrow_mut(|state| match operation {
        Operation::Load => {
            *state.loaders.entry(address).or_default() |= 1 << thread;
            1 << thread
        }
        _ if operation.wrote(found) => state.loaders.remove(&address).unwrap_or(0) & !(1 << thread),
        _ => 0,
    });
    for loader in (0..THREADS).filter(|loader| marks >> loader & 1 != 0) {
        // So loom switches threads before the load, and never between it and its mark.
        loom::stop_exploring();
        word((address, Some(loader))).apply(Operation::Newest, Relaxed);
        loom::explore();
    }
}

pub fn fence(order: Ordering) {
    // To shuttle, every access is `SeqCst` already.
    if stage() == Stage::Loom {
        loom::sync::atomic::fence(order);
    }
}

/// Spinning only repeats a try, so loom does none and shuttle one round.
pub fn spin(round: &mut u32) -> bool {
    let spins = stage() == Stage::Shuttle && round.is_multiple_of(PATIENT_ROUND);
    *round += u32::from(spins);
    spins
}

pub fn give_way() {
    switching(if stage() == Stage::Loom { loom::thread::yield_now } else { shuttle::thread::yield_now });
}

/// This thread's time. It moves only when a sleep expires.
pub fn clock() -> Option<u64> {
    (stage() != Stage::Outside).then(|| STATE.with_borrow(|state| state.clocks[current_thread()]))
}

/// Lets up to `count` of this thread's sleeps run out, each at any moment, but none on a list lock.
pub(super) fn let_sleeps_expire(count: usize) {
    STATE.with_borrow_mut(|state| state.expiries[current_thread()] = count);
}

#[track_caller]
pub fn sleep(address: usize, expected: u64, nanos: u64) {
    if apply(address, Operation::Newest, Relaxed) != expected {
        return;
    }
    let thread = current_thread();
    // Whoever gives up on a list lock takes its holder for stopped, and leaves the queue to its
    // ticks. A model has no ticks to count on, and no stopped thread.
    let on_list_lock = Location::caller().file().ends_with("latch/list.rs");
    let may_expire = !on_list_lock && STATE.with_borrow(|state| state.expiries[thread] > 0);
    let (park, unpark): (fn(), Box<dyn FnOnce()>) = if may_expire {
        (give_way, Box::new(|| ()))
    } else if stage() == Stage::Loom {
        let handle = loom::thread::current();
        (loom::thread::park, Box::new(move || handle.unpark()))
    } else {
        let handle = shuttle::thread::current();
        (shuttle::thread::park, Box::new(move || handle.unpark()))
    };
    STATE.with_borrow_mut(|state| state.sleepers.push(Sleeper { thread, address, unpark }));
    let place = || STATE.with_borrow(|state| state.sleepers.iter().position(|other| other.thread == thread));
    while place().is_some() {
        switching(park);
        if may_expire {
            // Tells loom that the timer races with the waker.
            apply(address, Operation::Newest, Relaxed);
            let Some(place) = place() else { return };
            STATE.with_borrow_mut(|state| {
                state.sleepers.remove(place);
                state.expiries[thread] -= 1;
                state.clocks[thread] += nanos;
            });
        }
    }
}

#[track_caller]
pub fn wake(address: usize, count: usize) -> usize {
    // Tells loom that this races with falling asleep.
    apply(address, Operation::Newest, Relaxed);
    let woken: Vec<_> = STATE.with_borrow_mut(|state| {
        // The kernel promises no order among sleepers.
        if stage() == Stage::Shuttle && shuttle::rand::thread_rng().gen_bool(0.5) {
            state.sleepers.reverse();
        }
        state.sleepers.extract_if(.., |sleeper| sleeper.address == address).take(count).collect()
    });
    let count = woken.len();
    woken.into_iter().for_each(|sleeper| switching(sleeper.unpark));
    count
}

/// The last steps on words that threads share, for the report of a failure.
pub(super) fn history() -> String {
    STATE.with(|state| {
        let Ok(state) = state.try_borrow() else { return String::new() };
        let steps = &state.steps[state.steps.len().saturating_sub(2000)..];
        let is_shared = |action: &&Action| {
            steps.iter().any(|other| other.address == action.address && other.thread != action.thread)
        };
        let mut text = String::from("Values narrower than 64 bits are in the top bits.\n");
        for Action { thread, address, operation, found, location } in steps.iter().filter(is_shared) {
            let word = address & 0xfffff;
            let _ =
                writeln!(text, "thread {thread} {location} word {word:x}: {operation:x?} found {found:x}");
        }
        for Sleeper { thread, address, .. } in &state.sleepers {
            let _ = writeln!(text, "thread {thread} sleeps on word {:x}", address & 0xfffff);
        }
        text
    })
}
