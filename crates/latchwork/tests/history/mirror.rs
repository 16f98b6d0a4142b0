//! What a consumer would build from a feed.

use std::collections::BTreeMap;

use latchwork::changes::{Change, Commit};
use latchwork::{Db, Result};

/// The tables that exist.
#[derive(Clone, Default, PartialEq)]
pub struct Mirror(pub BTreeMap<String, BTreeMap<Vec<u8>, Vec<u8>>>);

impl Mirror {
    pub fn read(db: &Db) -> Result<Self> {
        let snapshot = db.snapshot()?;
        let read =
            |name: String| Ok((name.clone(), snapshot.iter(&db.table(&name)?).collect::<Result<_>>()?));
        snapshot.tables()?.into_iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn apply(&mut self, commit: Commit<'_>) -> Result<()> {
        if commit.is_snapshot() {
            self.0.clear();
        }
        for change in commit {
            let change = change?;
            let (name, table) = (change.table().to_owned(), self.0.get_mut(change.table()));
            match (change, table) {
                (Change::CreateTable { .. }, _) => _ = self.0.entry(name).or_default(),
                (Change::DropTable { .. }, _) => _ = self.0.remove(&name),
                (Change::Put { key, value, .. }, table) => {
                    table.expect("a table is made before it is put in").insert(key, value);
                }
                (Change::Delete { key, .. } | Change::Expire { key, .. }, Some(table)) => {
                    _ = table.remove(&key)
                }
                (Change::DeleteRange { start, end, .. }, Some(table)) => {
                    table.retain(|key, _| *key < start || end.as_ref().is_some_and(|end| key >= end));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
