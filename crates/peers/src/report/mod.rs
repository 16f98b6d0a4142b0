//! Turns results into Markdown and plots, and puts the Markdown between a page's markers.

mod many_cores;
mod plot;
mod probes;
mod sweep;
mod tables;
mod targets;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result, ensure};

use crate::Output;
use crate::catalog;
use crate::results::Results;

/// The catalog, with each size that has results in its sweeps.
fn rows(results: &Results) -> Vec<catalog::Row> {
    let sizes: BTreeSet<usize> =
        results.records.iter().filter_map(|record| catalog::sweep_size(&record.row)).collect();
    let (mut rows, usual) = (catalog::rows(&Vec::from_iter(sizes)), catalog::rows(&[]));
    rows.retain(|row| {
        usual.iter().any(|usual| usual.name == row.name) || !results.counts(&row.name).is_empty()
    });
    rows
}

/// Prints the targets, the probes and the sweeps that have results.
pub fn print(results: &Results) {
    let rows = rows(results);
    println!("{}", targets::table(results, &rows));
    if let Some(probes) = probes::table(results, &rows) {
        print!("\n{probes}");
    }
    sweep::all(results).iter().for_each(|sweep| print!("\n{}", sweep.table()));
}

pub fn write(results: &Results, output: &Output) -> Result<()> {
    ensure!(!results.records.is_empty(), "{}: no results; `peers run` makes them", output.results.display());
    let readme = output.results.with_file_name("../README.md");
    let has_headline = fs::read_to_string(&readme).is_ok_and(|text| text.contains("<!-- peers:headline"));
    let mut default = vec![output.results.with_file_name("performance.md")];
    default.extend(has_headline.then_some(readme));
    let pages = if output.page.is_empty() { &default[..] } else { &output.page };
    let plots = pages[0].with_file_name("plots");
    let rows = rows(results);
    let of_rows = rows.iter().filter_map(|row| Some((row.name.as_str(), plot::draw(results, row)?)));
    let of_sweeps = sweep::all(results).into_iter().filter_map(|sweep| Some((sweep.name, sweep.plot()?)));
    for (name, svg) in of_rows.chain(of_sweeps) {
        fs::create_dir_all(&plots).with_context(|| plots.display().to_string())?;
        fs::write(plots.join(format!("{name}.svg")), svg)?;
    }

    print(results);
    let blocks = [
        ("machine", "Machine and commands", tables::provenance(results)),
        ("headline", "At a glance", tables::headline(results, &rows)),
        ("targets", "Targets", targets::table(results, &rows)),
        ("probes", "Stalls, memory, growth and recovery", probes::table(results, &rows).unwrap_or_default()),
        ("cores", "Many cores: an estimate", many_cores::table()),
        ("rows", "Every figure", tables::all(results, &rows)),
    ];
    for page in pages {
        let name = || page.display().to_string();
        let mut text = match fs::read_to_string(page) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let section = |(name, title, _): &(_, _, _)| {
                    format!("\n## {title}\n\n<!-- peers:{name} -->\n<!-- /peers:{name} -->\n")
                };
                format!("# Performance\n{}", blocks.iter().map(section).collect::<String>())
            }
            text => text.with_context(name)?,
        };
        ensure!(
            text.contains("<!-- peers:"),
            "{}: no markers; add `<!-- peers:targets -->` and `<!-- /peers:targets -->`",
            name()
        );
        for (block, _, content) in &blocks {
            text = replace_block(&text, block, content).with_context(name)?;
        }
        fs::write(page, text).with_context(name)?;
    }
    Ok(())
}

/// Replaces what lies between a block's markers, if the page has them.
fn replace_block(page: &str, name: &str, content: &str) -> Result<String> {
    let (open, close) = (format!("<!-- peers:{name} -->"), format!("<!-- /peers:{name} -->"));
    let Some((before, rest)) = page.split_once(&open) else {
        return Ok(page.into());
    };
    let (_, after) =
        rest.split_once(&close).with_context(|| format!("`{open}` needs a `{close}` after it"))?;
    Ok(format!("{before}{open}\n\n{}\n\n{close}{after}", content.trim_end()))
}

/// A Markdown table whose first column is text and whose others are figures.
fn markdown(heading: &[impl AsRef<str>], lines: &[Vec<String>]) -> String {
    let heading: Vec<&str> = heading.iter().map(AsRef::as_ref).collect();
    let mut text = format!("| {} |\n|---|{}\n", heading.join(" | "), "--:|".repeat(heading.len() - 1));
    for line in lines {
        text += &format!("| {} |\n", line.join(" | "));
    }
    text
}

/// A rate to three figures.
fn rate(per_second: f64) -> String {
    let (number, unit) = match per_second {
        ..999.5 => return format!("{per_second:.0}"),
        ..999_500.0 => (per_second / 1e3, "k"),
        ..999_500_000.0 => (per_second / 1e6, "M"),
        _ => (per_second / 1e9, "G"),
    };
    format!("{number:.*}{unit}", usize::from(number < 99.95) + usize::from(number < 9.995))
}

/// An engine's name as its makers write it, with how its clients run if they are not processes.
fn label(engine: &str) -> &str {
    match engine {
        "latchwork-optimistic" => "latchwork, optimistic",
        "postgres" => "PostgreSQL",
        "pgbench" => "PostgreSQL server (pgbench)",
        "pthread" => "pthread_rwlock",
        "parking_lot" => "parking_lot (threads)",
        "okaywal" => "okaywal (threads)",
        "sqlite" => "SQLite",
        "lmdb" => "LMDB",
        "berkeleydb" => "Berkeley DB",
        "rocksdb" => "RocksDB (threads)",
        "firebird" => "Firebird",
        "fjall" => "fjall (threads)",
        other => other,
    }
}
