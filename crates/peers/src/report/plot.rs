//! Draws a row's throughput against clients as SVG, with both axes logarithmic.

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
        "redb-processes" => "#999999",
        "fjall" => "#7b3294",
        _ => "#222222",
    }
}

/// Gives nothing unless the row has results at two client counts or more.
pub fn draw(results: &Results, row: &Row) -> Option<String> {
    let counts = results.counts(&row.name);
    let points = |engine| -> Vec<(f64, f64)> {
        let point = |&clients| {
            Some((clients as f64, results.cell(&row.name, engine, clients)?.figure(Metric::Rate)?))
        };
        counts.iter().filter_map(point).filter(|&(_, rate)| rate > 0.0).collect()
    };
    let mut lines: Vec<_> = row.engines.iter().map(|&engine| (engine, points(engine))).collect();
    lines.retain(|(_, points)| !points.is_empty());
    let [fewest, .., most] = counts[..] else {
        return None;
    };
    let decades = || lines.iter().flat_map(|(_, points)| points).map(|(_, rate)| rate.log10());
    let low = decades().reduce(f64::min)?.floor();
    let high = decades().reduce(f64::max)?.floor() + 1.0;
    let x = |clients: f64| LEFT + (RIGHT - LEFT) * (clients / fewest as f64).log(most as f64 / fewest as f64);
    let y = |rate: f64| BOTTOM - (BOTTOM - TOP) * (rate.log10() - low) / (high - low);

    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(
            r#"<text x="{LEFT}" y="24" font-size="15" font-weight="bold">{}: operations a second</text>"#,
            row.title
        ),
        text((LEFT + RIGHT) / 2.0, HEIGHT - 12.0, "middle", "clients (both axes are logarithmic)"),
    ];
    let steps =
        (low as i32..=high as i32).flat_map(|decade| [1.0, 2.0, 5.0].map(|step| step * 10f64.powi(decade)));
    for rate in steps.filter(|rate| rate.log10() <= high + 0.01) {
        svg.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#e4e4e4"/>"##, y(rate)));
        let (divisor, unit) =
            [(1e6, "M"), (1e3, "k")].into_iter().find(|&(size, _)| rate >= size).unwrap_or((1.0, ""));
        svg.push(text(LEFT - 8.0, y(rate) + 4.0, "end", &format!("{}{unit}", rate / divisor)));
    }
    for clients in counts.iter().map(|&count| count as f64) {
        svg.push(format!(r##"<path d="M{:.1} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>"##, x(clients)));
        svg.push(text(x(clients), BOTTOM + 18.0, "middle", &grouped(clients)));
    }
    // In reverse, so that latchwork's line lies on top.
    for (nth, (engine, points)) in lines.iter().enumerate().rev() {
        let (colour, width) = (colour(engine), if *engine == OURS { 3.0 } else { 1.5 });
        let stroke = format!(r#"fill="none" stroke="{colour}" stroke-width="{width}""#);
        let corners: Vec<_> =
            points.iter().map(|&(clients, rate)| format!("{:.1},{:.1}", x(clients), y(rate))).collect();
        svg.push(format!(r#"<polyline points="{}" {stroke}/>"#, corners.join(" ")));
        svg.extend(points.iter().map(|&(clients, rate)| {
            format!(r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#, x(clients), y(rate))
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
