//! Giving a task a turn. A turn belongs to a thread, so a helper runs the blocking `transact`, and *relays* each of its
//! transactions to the task.
//!
//! Rules:
//! 1. Tasks queue for one *permit* of each database, so that helpers are left for the calls that their work makes.
//! 2. The next relay is started for its task, so a task that is not polled keeps no permit without a timer.
//! 3. Work that takes long may be waiting for a task in the queue. Its relay then gives the permit up, and runs on as *overdue*.
//!    If too many do, it has the queue go on without turns.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::mem::{replace, take};
use std::pin::Pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use crate::os::fork::ProcessLocal;
use crate::os::helpers::{self, Unblocked};
use crate::os::oneshot::Oneshot;
use crate::{Db, Error, Pending, Result, Transaction};

const PATIENCE: Duration = Duration::from_millis(50);
const MOST_OVERDUE: usize = 3;

pub struct Relay {
    lent: Arc<Oneshot<Transaction>>,
    returns: mpsc::Sender<(Transaction, bool)>,
    ended: Unblocked<Result<Pending<Result<()>>>>,
}

impl Relay {
    /// `None` if the task is to try without one.
    pub async fn queue_for(db: &Db) -> Option<Self> {
        let task = Arc::new(Task { db: db.clone(), answer: Oneshot::default() });
        let id = db.original().region.id();
        let is_first = with_queue(id, |queue| {
            let is_first = !replace(&mut queue.is_taken, true);
            queue.tasks.extend((!is_first).then(|| Arc::downgrade(&task)));
            is_first
        });
        if is_first { Some(Self::start(db)) } else { poll_fn(|context| task.answer.poll(context)).await }
    }

    /// The caller has taken the permit.
    fn start(db: &Db) -> Self {
        let (db, lent, (returns, returned)) = (db.clone(), Arc::new(Oneshot::default()), mpsc::channel());
        let (lender, mut permit) =
            (Arc::clone(&lent), Permit { id: db.original().region.id(), is_overdue: false });
        let ended = Unblocked::begin(false, move || {
            if helpers::is_standing_in() {
                return Err(Error::no_thread(db.path()));
            }
            // `None` rolls back without an error of the library's.
            let relay = |transaction: &mut Transaction| -> Result<(), Option<Error>> {
                lender.send(replace(transaction, db.begin()?));
                loop {
                    match returned.recv_timeout(PATIENCE) {
                        Ok((back, keep_writes)) => {
                            *transaction = back;
                            return if keep_writes { Ok(()) } else { Err(None) };
                        }
                        Err(RecvTimeoutError::Timeout) => permit.make_way(),
                        Err(RecvTimeoutError::Disconnected) => return Err(None),
                    }
                }
            };
            db.as_helper(|| db.transact(relay).or_else(|error| error.map_or(Ok(()), Err)))
        });
        Self { lent, returns, ended }
    }

    /// The next transaction, or `None` once the `transact` has ended well.
    pub async fn next(&mut self) -> Result<Option<Transaction>> {
        let next = poll_fn(|context| match self.lent.poll(context) {
            Poll::Ready(transaction) => Poll::Ready(Ok(transaction)),
            Poll::Pending => Poll::Ready(Err(ready!(Pin::new(&mut self.ended).poll(context)))),
        });
        match next.await {
            Ok(transaction) => Ok(Some(transaction)),
            Err(ended) => ended?.await?.map(|()| None),
        }
    }

    /// [`next`](Self::next) must follow.
    pub fn give_back(&self, transaction: Transaction, keep_writes: bool) {
        // If the helper has gone, its outcome says why.
        let _ = self.returns.send((transaction, keep_writes));
    }
}

struct Task {
    db: Db,
    answer: Oneshot<Option<Relay>>,
}

#[derive(Default)]
struct Queue {
    is_taken: bool,
    overdue: usize,
    tasks: VecDeque<Weak<Task>>,
}

/// `id` is that of the attachment that opened the database.
fn with_queue<T>(id: u64, work: impl FnOnce(&mut Queue) -> T) -> T {
    static QUEUES: ProcessLocal<Mutex<BTreeMap<u64, Queue>>> = ProcessLocal::new();
    let mut queues = QUEUES.get_or_make(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner);
    let queue = queues.entry(id).or_default();
    let outcome = work(queue);
    if !queue.is_taken && queue.overdue == 0 {
        queues.remove(&id);
    }
    outcome
}

struct Permit {
    id: u64,
    is_overdue: bool,
}

impl Permit {
    /// Rule 3.
    fn make_way(&mut self) {
        if self.is_overdue {
            return;
        }
        let dismissed = with_queue(self.id, |queue| {
            self.is_overdue = !queue.tasks.is_empty() && queue.overdue < MOST_OVERDUE;
            queue.overdue += usize::from(self.is_overdue);
            if self.is_overdue { VecDeque::new() } else { take(&mut queue.tasks) }
        });
        dismissed.iter().filter_map(Weak::upgrade).for_each(|task| task.answer.send(None));
        if self.is_overdue {
            self.pass_on();
        }
    }

    /// Rule 2.
    fn pass_on(&self) {
        let next = with_queue(self.id, |queue| {
            let next = std::iter::from_fn(|| queue.tasks.pop_front()).find_map(|task| task.upgrade());
            queue.is_taken = next.is_some();
            next
        });
        next.inspect(|task| task.answer.send(Some(Relay::start(&task.db))));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.is_overdue { with_queue(self.id, |queue| queue.overdue -= 1) } else { self.pass_on() }
    }
}
