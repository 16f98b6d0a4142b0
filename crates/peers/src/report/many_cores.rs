//! The table of the simulated reservation.

use super::{markdown, rate};
use crate::many_cores::{self, CORES, Reservation, TRANSFERS};

pub fn table() -> String {
    let kinds = [
        ("Swap with back-off, as built", Reservation::Swap),
        ("Swap without back-off", Reservation::SwapWithoutBackOff),
        ("Add", Reservation::Add),
    ];
    let mut heading = vec!["Estimated records a second".to_owned(), "A line moves in".to_owned()];
    heading.extend(CORES.map(|cores| format!("{cores} cores")));
    let line = |transfer, (name, kind): (&str, _)| {
        let rates = CORES.map(|cores| rate(many_cores::rate(kind, cores, transfer)));
        [name.into(), format!("{transfer} ns")].into_iter().chain(rates).collect()
    };
    let lines = TRANSFERS.into_iter().flat_map(|transfer| kinds.map(|kind| line(transfer, kind)));
    markdown(&heading, &Vec::from_iter(lines))
}
