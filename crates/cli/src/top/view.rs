//! Lays out one screen of `top`, for a terminal of any size.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::history::{History, Rates, Sample};
use crate::escape;
use crate::units::{self, compact, counted, size};

/// From this width on, the two lower panels stand side by side.
const WIDE: usize = 110;
const LABEL: usize = 14;
const FIGURE: usize = 10;

#[derive(Clone, Copy)]
pub struct Style {
    colour: bool,
    unicode: bool,
}

impl Style {
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable);
        Self {
            colour: variable("NO_COLOR").is_none(),
            unicode: locale.is_some_and(|name| name.to_ascii_lowercase().contains("utf")),
        }
    }

    fn paint(self, code: u8, text: &str) -> String {
        match self.colour && !text.is_empty() {
            true => format!("\x1b[{code}m{text}\x1b[0m"),
            false => text.into(),
        }
    }
}

const BOLD: u8 = 1;
const CYAN: u8 = 36;

/// A line of text, and the graph that follows it.
#[derive(Default)]
struct Line {
    text: String,
    graph: String,
    is_heading: bool,
}

impl Line {
    fn plain(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    fn heading(text: String) -> Self {
        Self { is_heading: true, ..Self::plain(text) }
    }

    /// Cuts or pads the line to `width` columns.
    fn draw(&self, width: usize, style: Style) -> String {
        let text: String = escape::one_line(&self.text).chars().take(width).collect();
        let padding = width.saturating_sub(text.chars().count() + self.graph.chars().count());
        let text = if self.is_heading { style.paint(BOLD, &text) } else { text };
        format!("{text}{}{:padding$}", style.paint(CYAN, &self.graph), "")
    }
}

pub fn render(title: &str, history: &History, columns: usize, rows: usize, style: Style) -> Vec<String> {
    let mut upper = vec![title_line(title, columns)];
    upper.extend(summary(&history.latest, columns));
    upper.push(Line::default());
    upper.extend(rates(history, columns, style));
    upper.push(Line::default());
    upper.extend(structures(&history.latest, rows.saturating_sub(upper.len())));
    let mut lines: Vec<_> = upper.iter().map(|line| line.draw(columns, style)).collect();

    let room = rows.saturating_sub(lines.len());
    if columns >= WIDE {
        let (left, right) = (columns / 2, columns - columns / 2 - 3);
        let groups = fit(waits(history, left, style), room);
        let waiters = fit(waiters(&history.latest, right), room);
        let cell = |panel: &[Line], row, width| {
            let line: Option<&Line> = panel.get(row);
            line.unwrap_or(&Line::default()).draw(width, style)
        };
        let join = |row| format!("{}   {}", cell(&groups, row, left), cell(&waiters, row, right));
        lines.extend((0..groups.len().max(waiters.len())).map(join));
    } else {
        let waiters = waiters(&history.latest, columns);
        let kept_for_waiters = waiters.len().min(room / 2) + 1;
        let mut lower = fit(waits(history, columns, style), room.saturating_sub(kept_for_waiters));
        lower.push(Line::default());
        lower.extend(fit(waiters, room.saturating_sub(lower.len())));
        lines.extend(lower.iter().map(|line| line.draw(columns, style)));
    }
    lines.truncate(rows);
    lines.iter().map(|line| line.trim_end().into()).collect()
}

/// The queues, caches and locks. They share two thirds of the `room`, but each kind gets a heading and a line.
fn structures(sample: &Sample, room: usize) -> Vec<Line> {
    let (panels, mut lines) = (sample.structures.as_panels(), Vec::new());
    let rows = (2 * room / 3 / panels.len().max(1)).saturating_sub(1).max(2);
    for panel in panels {
        let panel = panel
            .into_iter()
            .enumerate()
            .map(|(row, text)| Line { is_heading: row == 0, ..Line::plain(text) });
        lines.extend(fit(panel.collect(), rows));
        lines.push(Line::default());
    }
    lines
}

/// Shortens a panel to `rows`, saying how much is left out if there is room to.
fn fit(mut panel: Vec<Line>, rows: usize) -> Vec<Line> {
    let length = panel.len();
    panel.truncate(rows);
    if length > rows && rows > 2 {
        panel[rows - 1] = Line::plain(format!("and {} more", length - rows + 1));
    }
    panel
}

fn title_line(title: &str, columns: usize) -> Line {
    const HINT: &str = "  q quits";
    let room = columns.saturating_sub(HINT.len());
    // The end of a path says most.
    let title: String = match title.chars().count().checked_sub(room) {
        None | Some(0) => title.into(),
        Some(excess) => "...".chars().chain(title.chars().skip(excess + 3)).collect(),
    };
    Line::heading(format!("{title:<room$}{HINT}"))
}

/// The figures that are not rates, flowed into as many lines as they need.
fn summary(sample: &Sample, columns: usize) -> Vec<Line> {
    let mut facts = vec![
        counted(sample.processes, "process"),
        format!("data {}", size(sample.data_bytes)),
        format!("log {}", size(sample.log_bytes)),
        format!("cache {} of {}", size(sample.cache_used), size(sample.cache_size)),
        counted(sample.checkpoints, "checkpoint"),
        counted(sample.resets, "reset"),
    ];
    let holder = |(pid, behind)| format!("oldest snapshot: {pid}, {} behind", size(behind));
    facts.extend(sample.oldest_snapshot.map(holder));
    let mut lines: Vec<Line> = Vec::new();
    for fact in facts {
        match lines.last_mut() {
            Some(line) if line.text.len() + 3 + fact.len() <= columns => line.text += &format!("   {fact}"),
            _ => lines.push(Line::plain(fact)),
        }
    }
    lines
}

fn rates(history: &History, columns: usize, style: Style) -> [Line; 7] {
    let line = |label: &str, pick: fn(&Rates) -> Option<f64>, show: fn(f64) -> String| {
        let figure = history.rates.back().and_then(pick).map_or("-".into(), show);
        let text = format!("{label:<LABEL$}{figure:>FIGURE$} ");
        let values = history.rates.iter().map(pick).collect();
        Line { graph: graph(values, columns.saturating_sub(text.len()), style), ..Line::plain(text) }
    };
    [
        line("commits/s", |r| Some(r.commits), compact),
        line("conflicts/s", |r| Some(r.conflicts), compact),
        line("syncs/s", |r| Some(r.syncs), compact),
        line("group size", |r| r.group_size, compact),
        line("page reads/s", |r| Some(r.page_reads), compact),
        line("cache hit rate", |r| r.hit_rate, |rate| format!("{:.1}%", 100.0 * rate)),
        line("log to redo", |r| Some(r.log_since_checkpoint), |bytes| size(bytes as u64)),
    ]
}

/// The latest values, scaled to the largest of them. Only zero gets the lowest mark.
fn graph(values: Vec<Option<f64>>, width: usize, style: Style) -> String {
    let marks = match style.unicode {
        true => ['▁', '▂', '▃', '▄', '▅', '▆', '▇'],
        false => ['_', '.', '-', '=', '+', '*', '#'],
    };
    let shown = &values[values.len().saturating_sub(width)..];
    let peak = shown.iter().flatten().fold(f64::MIN_POSITIVE, |a, &b| a.max(b));
    let mark = |value: f64| marks[(value / peak * (marks.len() - 1) as f64).ceil() as usize];
    shown.iter().map(|value| value.map_or(' ', mark)).collect()
}

/// The latch groups, with the one that has cost most time lately at the top.
fn waits(history: &History, width: usize, style: Style) -> Vec<Line> {
    let rates_of = |rates: &Rates, name: &str| {
        let found = rates.waits.iter().find(|(group, ..)| group == name);
        found.map(|&(_, waits, seconds)| (waits, seconds))
    };
    let mut names: Vec<_> = history.latest.groups.iter().map(|group| group.name.as_str()).collect();
    // Over several samples, so that the rows do not jump about.
    names.sort_by_cached_key(|name| {
        let recent = history.rates.iter().rev().take(10).filter_map(|rates| rates_of(rates, name));
        Reverse(Duration::from_secs_f64(recent.map(|(_, seconds)| seconds).fold(0.0, |a, b| a + b)))
    });
    let row = |name: &str, waits: &str, time: &str| {
        format!("{name:<LABEL$.LABEL$}{waits:>FIGURE$}{time:>FIGURE$} ")
    };
    let line = |name: &str| {
        let text = match history.rates.back().and_then(|rates| rates_of(rates, name)) {
            Some((0.0, 0.0)) => row(name, "0", "0"),
            Some((waits, seconds)) => {
                row(name, &compact(waits), &units::time(Duration::from_secs_f64(seconds)))
            }
            None => row(name, "-", "-"),
        };
        let times = history.rates.iter().map(|rates| Some(rates_of(rates, name)?.1)).collect();
        Line { graph: graph(times, width.saturating_sub(text.len()), style), ..Line::plain(text) }
    };
    let heading = Line::heading(row("latch group", "waits/s", "waited/s"));
    [heading].into_iter().chain(names.into_iter().map(line)).collect()
}

/// Who waits for whom: a line for each holder and latch group, the most awaited first.
fn waiters(sample: &Sample, width: usize) -> Vec<Line> {
    let mut queues = BTreeMap::<_, Vec<u32>>::new();
    for waiter in &sample.waiters {
        queues.entry((waiter.holder, &waiter.group)).or_default().push(waiter.pid);
    }
    let mut queues = Vec::from_iter(queues);
    queues.sort_by_key(|(_, pids)| Reverse(pids.len()));
    let row = |holder: &str, group: &str| format!("{holder:<8}{group:<LABEL$.LABEL$} ");
    let mut lines = vec![Line::heading(row("holder", "latch group") + "waiting")];
    for ((holder, group), mut pids) in queues {
        pids.sort_unstable();
        let start = row(&holder.map_or("-".into(), |pid| pid.to_string()), group);
        let list = pid_list(&pids, width.saturating_sub(start.len()));
        lines.push(Line::plain(start + &list));
    }
    if sample.waiters.is_empty() {
        lines.push(Line::plain("nobody is waiting".into()));
    }
    lines
}

/// As many as fit, and the number of the rest.
fn pid_list(pids: &[u32], width: usize) -> String {
    let mut list = String::new();
    for (index, pid) in pids.iter().enumerate() {
        let longer = format!("{list}{pid} ");
        let needed = match pids.len() - index - 1 {
            0 => longer.len() - 1,
            rest => longer.len() + format!("+{rest}").len(),
        };
        if needed > width {
            return format!("{list}+{}", pids.len() - index);
        }
        list = longer;
    }
    list
}

#[cfg(test)]
mod tests {
    use super::super::history::{Group, Waiter};
    use super::*;

    const PLAIN: Style = Style { colour: false, unicode: true };

    /// Three samples, two seconds apart, with a queue of 40 behind process 77.
    fn busy() -> History {
        let sample = |commits: u64| Sample {
            commits,
            syncs: commits / 20,
            groups: ["page", "log write"]
                .iter()
                .zip([0, commits])
                .map(|(name, waits)| Group {
                    name: name.to_string(),
                    waits,
                    time: Duration::from_micros(10 * waits),
                })
                .collect(),
            waiters: (100..140)
                .map(|pid| Waiter { pid, group: "log write".into(), holder: Some(77) })
                .collect(),
            ..Sample::default()
        };
        let mut history = History::new(sample(0));
        for commits in [0, 12_000, 36_000] {
            history.push(sample(commits), Duration::from_secs(2));
        }
        history
    }

    #[test]
    fn a_narrow_screen_shows_rates_graphs_and_who_waits_for_whom() {
        let screen = render("app.db", &busy(), 40, 24, PLAIN).join("\n");
        for expected in [
            "commits/s          12.0k ▁▄▇\n",
            "group size          20.0  ▇▇\n",
            "waited/s\nlog write          12.0k  120.0 ms ▁▄▇\npage ",
            "77      log write      100 101 102 +37",
        ] {
            assert!(screen.contains(expected), "no {expected:?} in\n{screen}");
        }
    }

    #[test]
    fn the_view_fits_a_screen_of_any_size() {
        let history = busy();
        for columns in 1..140 {
            for rows in [1, 5, 12, 15, 24] {
                let lines = render("a/long/path/\x1b[2J/to/app.db", &history, columns, rows, PLAIN);
                assert!(lines.len() <= rows);
                for line in lines {
                    assert!(line.chars().count() <= columns, "{columns} columns: {line}");
                    assert!(!line.contains('\x1b'));
                }
            }
        }
    }
}
