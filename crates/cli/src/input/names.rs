//! Matches the column name that the user typed with the names in a file.

use crate::escape;

/// Whether two names differ at most in letter case and surrounding space.
pub fn alike(a: &str, b: &str) -> bool {
    let (a, b) = (a.trim().chars(), b.trim().chars());
    a.flat_map(char::to_lowercase).eq(b.flat_map(char::to_lowercase))
}

/// Finds `wanted` as it is spelled or, failing that, in another case. `noun` is what a name
/// names, and `flag` is where `wanted` came from.
pub fn find<S: AsRef<str>>(names: &[S], wanted: &str, noun: &str, flag: &str) -> Result<usize, String> {
    let names = || names.iter().map(AsRef::as_ref);
    let tests: [fn(&str, &str) -> bool; 2] = [|a, b| a == b, alike];
    for test in tests {
        let mut found = names().enumerate().filter(|(_, name)| test(name, wanted));
        match (found.next(), found.next()) {
            (None, _) => {}
            (Some((index, _)), None) => return Ok(index),
            (Some((_, a)), Some((_, b))) if a == b => {
                return Err(format!("two {noun}s are named {}; rename one", escape::quoted(a)));
            }
            (Some((_, a)), Some((_, b))) => {
                let [a, b] = [a, b].map(escape::quoted);
                return Err(format!("{flag} could mean {a} or {b}; spell it exactly"));
            }
        }
    }
    let (wanted, list) = (escape::quoted(wanted), escape::list(names()));
    Err(format!("no {noun} is named {wanted}; {flag} takes one of: {list}"))
}
