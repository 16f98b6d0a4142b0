//! The names of an archive's objects. Numbers have a fixed width, so names sort as they do.

pub const RUNS: &str = "runs";
pub const RUN_PARTS: &str = "run-parts";
pub const BASES: &str = "bases";
pub const BASE_PARTS: &str = "base-parts";
pub const PROBES: &str = "probes";

/// The object with the runs from `first` to `last`.
pub fn runs(first: u64, last: u64) -> String {
    format!("{RUNS}/{first:012}-{last:012}")
}

pub fn parse_runs(name: &str) -> Option<(u64, u64)> {
    let (first, last) = name.strip_prefix(RUNS)?.strip_prefix('/')?.split_once('-')?;
    let (first, last) = (first.parse().ok()?, last.parse().ok()?);
    (runs(first, last) == name && (1..=last).contains(&first)).then_some((first, last))
}

pub fn is_ours(name: &str) -> bool {
    parse_runs(name).is_some() || BlobId::parse(name).is_some()
}

/// What a base's manifest and its parts, or a run's parts, are named by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlobId {
    /// The run that it belongs to, or the first that follows the base.
    pub number: u64,
    pub random: u64,
}

impl BlobId {
    pub fn manifest(self) -> String {
        format!("{BASES}/{:012}-{:016x}", self.number, self.random)
    }

    pub fn part(self, directory: &str, index: u64) -> String {
        format!("{directory}/{:012}-{:016x}-{index:08}", self.number, self.random)
    }

    /// From the name of a manifest or of a part.
    pub fn parse(name: &str) -> Option<Self> {
        let (directory, rest) = name.split_once('/')?;
        let mut fields = rest.split('-');
        let id = Self {
            number: fields.next()?.parse().ok()?,
            random: u64::from_str_radix(fields.next()?, 16).ok()?,
        };
        let spelled = fields
            .next()
            .map_or(Some(id.manifest()), |index| Some(id.part(directory, index.parse().ok()?)))?;
        (spelled == name).then_some(id)
    }
}
