//! Draws plots as SVG, with a line for each engine and both axes logarithmic.

use latchwork_bench::units::grouped;

use super::label;
use crate::catalog::{Metric, OURS, Row};
use crate::results::Results;

const WIDTH: f64 = 790.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 328.0;

/// Each engine keeps its colour from plot to plot.
fn colour(engine: &str) -> &'static str {
    match engine {
        OURS => "#d55e00",
        "sqlite" | "pthread" => "#0072b2",
        "lmdb" | "parking_lot" | "okaywal" => "#009e73",
        "berkeleydb" | "latchwork-optimistic" => "#e69f00",
        "rocksdb" => "#cc79a7",
        "redb" => "#56b4e9",
        "firebird" => "#999999",
        "fjall" => "#7b3294",
        _ => "#222222",
    }
}

/// Throughput against clients. Gives nothing unless the row has results at two client counts or more.
pub fn draw(results: &Results, row: &Row) -> Option<String> {
    let counts = results.counts(&row.name);
    let points = |engine| -> Vec<(f64, f64)> {
        let point = |&clients| {
            Some((clients as f64, results.cell(&row.name, engine, clients)?.figure(Metric::Rate)?))
        };
        counts.iter().filter_map(point).filter(|&(_, rate)| rate > 0.0).collect()
    };
    let lines: Vec<Line> = row.engines.iter().map(|&engine| (engine, points(engine))).collect();
    let across: Vec<Tick> = counts.iter().map(|&count| (count as f64, grouped(count))).collect();
    chart(&format!("{}: operations a second", row.title), "clients", &across, &rate_ticks(&lines)?, &lines)
}

/// An engine, and its points.
pub type Line = (&'static str, Vec<(f64, f64)>);
/// A place on an axis, and its label.
pub type Tick = (f64, String);

/// The least and the greatest figure in any line.
pub fn range(lines: &[Line]) -> Option<(f64, f64)> {
    let figures = || lines.iter().flat_map(|(_, points)| points).map(|&(_, figure)| figure);
    figures().reduce(f64::min).zip(figures().reduce(f64::max))
}

/// Ticks at 1, 2 and 5, over the whole decades that hold the lines.
pub fn rate_ticks(lines: &[Line]) -> Option<Vec<Tick>> {
    let (least, most) = range(lines)?;
    let (low, high) = (least.log10().floor() as i32, most.log10().floor() as i32 + 1);
    let steps = (low..high).flat_map(|decade| [1.0, 2.0, 5.0].map(|step| step * 10f64.powi(decade)));
    let tick = |rate: f64| {
        let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
        let (divisor, unit) = units.into_iter().find(|&(size, _)| rate >= size).unwrap_or((1.0, ""));
        (rate, format!("{}{unit}", rate / divisor))
    };
    Some(steps.chain([10f64.powi(high)]).map(tick).collect())
}

/// Each axis runs from its first tick to its last. Gives nothing unless both have two ticks or more.
pub fn chart(title: &str, caption: &str, across: &[Tick], up: &[Tick], lines: &[Line]) -> Option<String> {
    let ([(left, _), .., (right, _)], [(bottom, _), .., (top, _)]) = (across, up) else {
        return None;
    };
    let x = |place: f64| LEFT + (RIGHT - LEFT) * (place / left).log(right / left);
    let y = |figure: f64| BOTTOM - (BOTTOM - TOP) * (figure / bottom).log(top / bottom);
    let lines: Vec<_> = lines.iter().filter(|(_, points)| !points.is_empty()).collect();

    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(r#"<text x="{LEFT}" y="24" font-size="15" font-weight="bold">{title}</text>"#),
        text(
            (LEFT + RIGHT) / 2.0,
            HEIGHT - 12.0,
            "middle",
            &format!("{caption} (both axes are logarithmic)"),
        ),
    ];
    for (figure, label) in up {
        svg.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#e4e4e4"/>"##, y(*figure)));
        svg.push(text(LEFT - 8.0, y(*figure) + 4.0, "end", label));
    }
    for (place, label) in across {
        svg.push(format!(r##"<path d="M{:.1} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>"##, x(*place)));
        svg.push(text(x(*place), BOTTOM + 18.0, "middle", label));
    }
    // In reverse, so that latchwork's line lies on top.
    for (nth, (engine, points)) in lines.iter().enumerate().rev() {
        let (colour, width) = (colour(engine), if *engine == OURS { 3.0 } else { 1.5 });
        let stroke = format!(r#"fill="none" stroke="{colour}" stroke-width="{width}""#);
        let corners: Vec<_> =
            points.iter().map(|&(place, figure)| format!("{:.1},{:.1}", x(place), y(figure))).collect();
        svg.push(format!(r#"<polyline points="{}" {stroke}/>"#, corners.join(" ")));
        svg.extend(points.iter().map(|&(place, figure)| {
            format!(r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#, x(place), y(figure))
        }));
        let key = TOP + 8.0 + 20.0 * nth as f64;
        svg.push(format!(r#"<path d="M{} {key}h18" {stroke}/>"#, RIGHT + 14.0));
        svg.push(text(RIGHT + 38.0, key + 4.0, "start", label(engine)));
    }
    Some(svg.join("\n") + "\n</svg>\n")
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{content}</text>"#)
}
