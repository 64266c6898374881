//! Each route's cost by size as an SVG picture, with the envelope and the thresholds. Both axes are logarithmic.

use laneway::{Explanation, Threshold};

use crate::output::printable;
use crate::size;

const WIDTH: f64 = 920.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = 880.0;
const TOP: f64 = 64.0;
const BOTTOM: f64 = 460.0;
const LEGEND_TOP: f64 = BOTTOM + 68.0;
const LINE_HEIGHT: f64 = 20.0;
/// Okabe and Ito's colours, which stay apart for colour-blind readers. Routes beyond them are drawn in grey.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const GREY: &str = "#bbbbbb";
const ENVELOPE: &str = r##"stroke="#f0e442" stroke-width="11" stroke-linecap="round""##;

/// The powers of two and of ten at which the axes end.
struct Axes {
    sizes: u32,
    times: (i32, i32),
}

pub fn draw(explanation: &Explanation, title: &str) -> String {
    let Explanation { thresholds, routes, .. } = explanation;
    let chosen: Vec<_> = thresholds.iter().filter(|row| row.route.is_some()).collect();
    let mut names = Vec::new();
    for name in chosen.iter().copied().chain(routes).filter_map(|it| it.route.as_deref()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let style = |name: &str| {
        let colour = names.iter().zip(COLOURS).find(|(it, _)| **it == name).map_or(GREY, |(_, colour)| colour);
        let is_used = chosen.iter().any(|row| row.route.as_deref() == Some(name));
        format!(r#"stroke="{colour}" stroke-width="2"{}"#, if is_used { "" } else { r#" stroke-dasharray="6 4""# })
    };
    let mut legend = vec![("The envelope: the route that each size takes".to_string(), ENVELOPE.to_string())];
    legend.extend(names.iter().take(COLOURS.len()).map(|name| (name.to_string(), style(name))));
    if let Some(name) = names.get(COLOURS.len()) {
        legend.push((format!("{} more routes", names.len() - COLOURS.len()), style(name)));
    }

    let axes = Axes::fit(thresholds, routes);
    let height = LEGEND_TOP + LINE_HEIGHT * legend.len() as f64;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#
        ),
        r#"  font-family="Helvetica, Arial, 'DejaVu Sans', sans-serif" font-size="13">"#.into(),
        format!("<title>{}</title>", escape(title)),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text((LEFT, 32.0), r#"font-size="17""#, title),
    ];
    svg.extend(axes.grid());
    svg.extend(chosen.iter().filter_map(|row| axes.curve(row, "envelope", ENVELOPE)));
    for name in names.iter().rev() {
        let parts = routes.iter().filter(|it| it.route.as_deref() == Some(name));
        svg.extend(parts.filter_map(|route| axes.curve(route, "route", &style(name))));
    }
    let firsts = thresholds.iter().skip(1).map(|row| row.first).filter(|&first| first <= axes.greatest_size());
    svg.extend(firsts.enumerate().map(|(index, first)| axes.threshold(index, first)));
    for (index, (name, style)) in legend.iter().enumerate() {
        let y = LEGEND_TOP + LINE_HEIGHT * index as f64;
        svg.extend([line((LEFT, y - 4.0), (LEFT + 36.0, y - 4.0), style), text((LEFT + 50.0, y), "", name)]);
    }
    svg.join("\n") + "\n</svg>\n"
}

impl Axes {
    fn fit(thresholds: &[Threshold], routes: &[Threshold]) -> Axes {
        let last_threshold = thresholds.iter().map(|row| row.first).filter(|&first| first < 1 << 38).max();
        let sizes = (last_threshold.unwrap_or(0).max(1).ilog2() + 2).next_multiple_of(2).max(26);
        let shown = || routes.iter().filter(|it| it.first <= 1 << sizes);
        let least = shown().map(|it| cost(it, it.first.max(1) as f64)).reduce(f64::min).unwrap_or(1.0);
        let most = shown().map(|it| cost(it, it.last.min(1 << sizes) as f64)).fold(least, f64::max);
        let least = least.log10().floor() as i32;
        Axes { sizes, times: (least, (most.log10().ceil() as i32).max(least + 1)) }
    }

    fn greatest_size(&self) -> u64 {
        1 << self.sizes
    }

    fn x(&self, size: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * size.log2() / f64::from(self.sizes)
    }

    fn y(&self, nanoseconds: f64) -> f64 {
        let (least, most) = (f64::from(self.times.0), f64::from(self.times.1));
        BOTTOM - (BOTTOM - TOP) * (nanoseconds.log10() - least) / (most - least)
    }

    fn grid(&self) -> Vec<String> {
        const FAINT: &str = r##"stroke="#e4e4e4""##;
        const CENTRED: &str = r#"text-anchor="middle""#;
        let mut parts = Vec::new();
        for size in (0..=self.sizes).step_by(if self.sizes > 28 { 4 } else { 2 }).map(|power| 1u64 << power) {
            let x = self.x(size as f64);
            parts.extend([line((x, TOP), (x, BOTTOM), FAINT), text((x, BOTTOM + 18.0), CENTRED, &size::display(size))]);
        }
        for power in self.times.0..=self.times.1 {
            let (y, unit) = (self.y(10f64.powi(power)), (power / 3).clamp(0, 3));
            let label = format!("{} {}", 10f64.powi(power - 3 * unit), ["ns", "µs", "ms", "s"][unit as usize]);
            parts.extend([
                line((LEFT, y), (RIGHT, y), FAINT),
                text((LEFT - 8.0, y + 4.0), r#"text-anchor="end""#, &label),
            ]);
        }
        parts.push(text(((LEFT + RIGHT) / 2.0, BOTTOM + 40.0), CENTRED, "size of the message"));
        parts.push(text(
            (-(TOP + BOTTOM) / 2.0, 18.0),
            r#"text-anchor="middle" transform="rotate(-90)""#,
            "estimated time",
        ));
        parts
    }

    /// A route's cost over those of its sizes that the axes hold.
    fn curve(&self, route: &Threshold, class: &str, style: &str) -> Option<String> {
        const STEPS: u32 = 48;
        let (first, last) = (route.first.max(1) as f64, route.last.min(self.greatest_size()) as f64);
        let point = |step: u32| {
            let size = first * (last / first).powf(f64::from(step) / f64::from(STEPS));
            format!("{:.1},{:.1}", self.x(size), self.y(cost(route, size)))
        };
        let points = (first <= last).then(|| (0..=STEPS).map(point).collect::<Vec<_>>().join(" "))?;
        let name = escape(route.route.as_deref()?);
        Some(format!(
            r#"<polyline class="{class}" fill="none" {style} points="{points}"><title>{name}</title></polyline>"#
        ))
    }

    /// Neighbours' labels are at different heights, so that close ones do not collide.
    fn threshold(&self, index: usize, first: u64) -> String {
        let (x, y) = (self.x(first as f64), TOP + 16.0 * (1 + index % 4) as f64);
        let label = text((x - 5.0, y), r#"class="threshold" text-anchor="end""#, &size::display(first));
        line((x, y - 12.0), (x, BOTTOM), r##"stroke="#555555" stroke-dasharray="2 3""##) + &label
    }
}

fn cost(route: &Threshold, size: f64) -> f64 {
    (route.fixed_ns + size / route.bandwidth_gbs).max(1.0)
}

fn line((x1, y1): (f64, f64), (x2, y2): (f64, f64), style: &str) -> String {
    format!(r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" {style}/>"#)
}

fn text((x, y): (f64, f64), style: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{}</text>"#, escape(words))
}

/// Names come from plugins and the system, and must stay text.
fn escape(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_text_even_in_a_picture_with_no_route() {
        let svg = super::draw(&Default::default(), "</text><script>&\u{1}\u{ffff}");
        let picture = roxmltree::Document::parse(&svg).unwrap();
        assert!(picture.descendants().any(|it| it.text() == Some("</text><script>&\\u{1}\u{fffd}")), "{svg}");
    }
}
