//! The object store, as blocking calls that are retried.
//!
//! Rules:
//! 1. Any request may have taken effect though it failed, and may yet. So each can be repeated, and a create that finds
//!    its name taken compares the bytes.
//! 2. A request that fails twice is reported, again from time to time, and once more when the store is back.

mod location;
mod probe;

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

use self::location::{Location, describe, status_of};
use crate::{Error, Fault, Result, SharedOperator, names};

/// For a command that somebody is waiting for.
pub const SOME_PATIENCE: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_secs(30);
const ASK_TO_STOP_EVERY: Duration = Duration::from_millis(20);
/// A local store writes each object under another name first. One so old was left by a process that died.
const OLDEST_DRAFT: Duration = Duration::from_secs(3600);

struct Shared {
    location: Location,
    runtime: tokio::runtime::Runtime,
    operator: SharedOperator,
    /// When the outage began, and when it was last reported.
    outage: Mutex<Option<(Instant, Instant)>>,
}

#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    /// How long one request is retried.
    pub patience: Duration,
    /// Whether a refusal is retried too, as for credentials that have worked before.
    pub outlasts_refusals: bool,
    should_stop: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Store {
    pub fn open(url: &str, may_create: bool, operator: &SharedOperator) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::no_thread)?;
        let (location, asked) = (Location::open(url, may_create)?, Arc::clone(operator));
        let shared =
            Arc::new(Shared { location, runtime, operator: Arc::clone(operator), outage: Mutex::default() });
        Ok(Self {
            shared,
            patience: SOME_PATIENCE,
            outlasts_refusals: false,
            should_stop: Arc::new(move || asked.wants_stop()),
        })
    }

    /// A handle whose calls end with [`Error::Stopped`] once `should_stop`, whatever the operator wants.
    pub fn stopping_when(&self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { should_stop: Arc::new(should_stop), ..self.clone() }
    }

    pub fn url(&self) -> &str {
        &self.shared.location.url
    }

    pub fn operator(&self) -> &SharedOperator {
        &self.shared.operator
    }

    pub fn remark(&self, message: impl std::fmt::Display) {
        self.operator().remark(&format!("{}: {message}", self.url()));
    }

    pub fn refused(&self, reason: impl std::fmt::Display) -> Error {
        Error::Refused(format!("{}: {reason}", self.url()))
    }

    pub fn fault(&self, name: &str, what: &'static str) -> Fault {
        Fault { object: format!("{}/{name}", self.url()), what }
    }

    /// The error for the object `name`, which is missing or damaged.
    pub fn broken(&self, name: &str, what: &'static str) -> Error {
        Error::Broken { fault: self.fault(name, what), reached: None }
    }

    pub fn expect_no_stop(&self) -> Result<()> {
        if (self.should_stop)() { Err(Error::Stopped) } else { Ok(()) }
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        let began = Instant::now();
        while let Some(left) = time.checked_sub(began.elapsed()) {
            self.expect_no_stop()?;
            std::thread::sleep(left.min(ASK_TO_STOP_EVERY));
        }
        Ok(())
    }

    fn objects(&self) -> &dyn ObjectStore {
        &*self.shared.location.objects
    }

    fn block_on<T>(&self, request: impl Future<Output = T>) -> Result<T> {
        self.shared.runtime.block_on(async {
            let mut request = pin!(request);
            loop {
                self.expect_no_stop()?;
                if let Ok(answer) = tokio::time::timeout(ASK_TO_STOP_EVERY, &mut request).await {
                    return Ok(answer);
                }
            }
        })
    }

    /// Makes `request` until it succeeds. It is to `action` the object `name`.
    fn retrying<T>(
        &self,
        action: &str,
        name: &str,
        request: impl AsyncFn() -> object_store::Result<T>,
    ) -> Result<T> {
        let (began, mut delay) = (Instant::now(), FIRST_RETRY);
        loop {
            let error = match self.block_on(request())? {
                Ok(answer) => {
                    if delay > 2 * FIRST_RETRY {
                        self.note_outage_over();
                    }
                    return Ok(answer);
                }
                Err(error) => error,
            };
            let failure = format!("cannot {action} {name}: {}", describe(&error));
            if is_refusal(&error) && !self.outlasts_refusals {
                let remedy = "check the URL, the credentials and what they allow, and AWS_REGION";
                return Err(Error::Store(format!("{}: {failure}; {remedy}", self.url())));
            } else if began.elapsed() >= self.patience {
                return Err(Error::Store(format!(
                    "{}: {failure}; try again when the store is back",
                    self.url()
                )));
            } else if delay > FIRST_RETRY {
                self.note_outage(began, &failure);
            }
            self.sleep(delay)?;
            delay = (2 * delay).min(LONGEST_RETRY);
        }
    }

    fn note_outage(&self, began: Instant, failure: &str) {
        let mut outage = self.shared.outage.lock().unwrap_or_else(PoisonError::into_inner);
        match *outage {
            None => self.remark(format_args!("{failure}; retrying")),
            Some((_, reported)) if reported.elapsed() < REPORT_EVERY => return,
            Some((began, _)) => {
                self.remark(format_args!("{failure}; still retrying after {:.0?}", began.elapsed()))
            }
        }
        *outage = Some((outage.map_or(began, |(began, _)| began), Instant::now()));
    }

    fn note_outage_over(&self) {
        if let Some((began, _)) = self.shared.outage.lock().unwrap_or_else(PoisonError::into_inner).take() {
            self.remark(format_args!("working again after {:.1?}", began.elapsed()));
        }
    }

    pub fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let found =
            self.retrying("read", name, async || match self.objects().get(&Path::from(name)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                other => other?.bytes().await.map(Some),
            })?;
        Ok(found.inspect(|bytes| self.operator().fetched(bytes.len() as u64)))
    }

    /// For a name that is never given other bytes.
    pub fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.retrying("write", name, async || {
            self.objects().put(&Path::from(name), bytes.clone().into()).await.map(drop)
        })
    }

    /// False if the name was taken already.
    async fn try_create(&self, name: &str, bytes: &Bytes) -> object_store::Result<bool> {
        match self.objects().put_opts(&Path::from(name), bytes.clone().into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// False if the name holds other bytes.
    pub fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        Ok(self.create_or_get(name, bytes)?.is_none())
    }

    /// Returns those other bytes.
    pub fn create_or_get(&self, name: &str, bytes: Bytes) -> Result<Option<Bytes>> {
        let path = Path::from(name);
        self.retrying("write", name, async || {
            if self.try_create(name, &bytes).await? {
                return Ok(None);
            }
            // If it is not found, we conflicted with a request that then failed, or with a delete. That is retried too.
            let found = self.objects().get(&path).await?.bytes().await?;
            Ok(Some(found).filter(|found| *found != bytes))
        })
    }

    pub fn delete(&self, names: &[String]) -> Result<()> {
        for names in names.chunks(1000) {
            self.retrying("delete", &names[0], async || {
                let paths: Vec<_> = names.iter().map(|name| Ok(Path::from(name.as_str()))).collect();
                let mut outcomes = self.objects().delete_stream(futures_util::stream::iter(paths).boxed());
                while let Some(outcome) = outcomes.next().await {
                    if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                        outcome?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The names and sizes in `directory`, past the name `after` if there is one, in no order. What comes or goes
    /// meanwhile may be missed.
    pub fn list(&self, directory: &str, after: Option<&str>) -> Result<Vec<(String, u64)>> {
        self.retrying("list", directory, async || {
            let prefix = Path::from(directory);
            let found = match after {
                Some(after) => self.objects().list_with_offset(Some(&prefix), &Path::from(after)),
                None => self.objects().list(Some(&prefix)),
            };
            found.map_ok(|object| (object.location.into(), object.size)).try_collect().await
        })
    }

    /// Removes from `directory` of a local store the half-written files of dead processes, which no listing shows.
    pub fn remove_old_drafts(&self, directory: &str) {
        let is_draft = |name: &str| {
            name.split_once('#').is_some_and(|(name, number)| {
                number.parse::<u64>().is_ok() && names::is_ours(&format!("{directory}/{name}"))
            })
        };
        let entries =
            self.shared.location.directory.iter().flat_map(|root| root.join(directory).read_dir()).flatten();
        for entry in entries.flatten().filter(|entry| is_draft(&entry.file_name().to_string_lossy())) {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > OLDEST_DRAFT) {
                // If it stays, it only takes space.
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

/// Whether the same request will fail again until somebody changes something.
fn is_refusal(error: &object_store::Error) -> bool {
    use object_store::Error::{NotImplemented, NotSupported, PermissionDenied, Unauthenticated};
    use std::io::ErrorKind;
    let is_of_object =
        matches!(error, object_store::Error::NotFound { .. }) && !error.to_string().contains("NoSuchBucket");
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let is_lasting = |error: &std::io::Error| {
        matches!(
            error.kind(),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::NotADirectory
        )
    };
    matches!(
        error,
        NotImplemented { .. } | NotSupported { .. } | PermissionDenied { .. } | Unauthenticated { .. }
    ) || matches!(status_of(error), Some(300..408 | 410..429 | 501)) && !is_of_object
        || causes.any(|cause| cause.downcast_ref().is_some_and(is_lasting))
}
