//! Checking that a store gives racing creates exactly one winner. Some accept the condition and ignore it, and on those
//! two writers would overwrite each other's history.

use bytes::Bytes;

use super::Store;
use crate::{Result, names, random};

const RACERS: u8 = 8;

impl Store {
    pub fn expect_one_winner(&self) -> Result<()> {
        let name = format!("{}/{:016x}", names::PROBES, random());
        let entry = |racer: u8| Bytes::from(vec![racer]);
        let race = (0..RACERS).map(|racer| {
            let (name, entry) = (&name, entry(racer));
            async move { self.try_create(name, &entry).await }
        });
        let outcomes = self.block_on(futures_util::future::join_all(race))?;
        let winners: Vec<_> = (0..)
            .zip(&outcomes)
            .filter(|(_, outcome)| matches!(outcome, Ok(true)))
            .map(|(racer, _)| entry(racer))
            .collect();
        // If the race was lost to faults, the first of these wins. The second must lose in any case.
        let [first, second] = [self.create(&name, entry(RACERS))?, self.create(&name, entry(RACERS + 1))?];
        let stored = self.get(&name)?;
        self.delete(&[name])?;
        let is_sound = !second
            && match &winners[..] {
                [] => true,
                [winner] => !first && stored.as_ref() == Some(winner),
                _ => false,
            };
        let reason = "the store lets two clients create the same object, so it could not keep two archivers apart; \
                      use one that honours `If-None-Match` on a PUT";
        if is_sound { Ok(()) } else { Err(self.refused(reason)) }
    }
}
