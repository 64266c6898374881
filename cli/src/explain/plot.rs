//! Each route's cost by size as a picture, with the envelope and the thresholds. Both axes are logarithmic.

use laneway::{Explanation, Threshold};
use laneway_measure::plot::{Axis, Curve, INK, Panel, Pen, Picture};

use crate::size;

/// Okabe and Ito's colours, which stay apart for colour-blind readers. Routes beyond them are drawn in grey.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const ENVELOPE: Pen = Pen { colour: "#f0e442", width: 11, dashes: "none" };

pub fn draw(explanation: &Explanation, title: &str) -> String {
    let Explanation { thresholds, routes, .. } = explanation;
    let mut names = Vec::new();
    for name in thresholds.iter().chain(routes).filter_map(|it| it.route.as_deref()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let pen = |name: &str| {
        let colour = names.iter().zip(COLOURS).find(|(it, _)| **it == name).map_or(INK, |(_, colour)| colour);
        let is_used = thresholds.iter().any(|row| row.route.as_deref() == Some(name));
        Pen { colour, width: 2, dashes: if is_used { "none" } else { "6 4" } }
    };
    let mut legend = vec![(ENVELOPE, "the envelope: the route that each size takes".to_string())];
    legend.extend(names.iter().take(COLOURS.len()).map(|name| (pen(name), name.to_string())));
    if let Some(name) = names.get(COLOURS.len()) {
        legend.push((pen(name), format!("{} more routes", names.len() - COLOURS.len())));
    }

    let last_threshold = thresholds.iter().map(|row| row.first).filter(|&first| first < 1 << 38).max();
    let power = (last_threshold.unwrap_or(0).max(1).ilog2() + 2).next_multiple_of(2).max(26);
    let greatest = 1 << power;
    let mut curves: Vec<_> = thresholds.iter().filter_map(|row| curve(row, greatest, "envelope", ENVELOPE)).collect();
    for name in names.iter().rev() {
        let parts = routes.iter().filter(|it| it.route.as_deref() == Some(name));
        curves.extend(parts.filter_map(|route| curve(route, greatest, "route", pen(name))));
    }
    let labelled = |bytes: u64| ((bytes as f64).log2(), size::display(bytes));
    let ticks = (0..=power).step_by(if power > 28 { 4 } else { 2 }).map(|power| labelled(1 << power));
    let panel = Panel {
        title: "Estimated time, by the size of the message".into(),
        x: Axis { ends: [0.0, power.into()], ticks: ticks.collect() },
        y: times(&curves),
        level: None,
        marks: thresholds.iter().skip(1).map(|row| row.first).filter(|&it| it <= greatest).map(labelled).collect(),
        curves,
    };
    Picture { title: title.into(), lead: "by", legend, panels: vec![panel], columns: 1, panel_height: 460.0 }.svg()
}

/// A route's cost over its sizes, up to the `greatest`.
fn curve(route: &Threshold, greatest: u64, class: &'static str, pen: Pen) -> Option<Curve> {
    const STEPS: u32 = 48;
    let (first, last) = (route.first.max(1) as f64, route.last.min(greatest) as f64);
    if first > last {
        return None;
    }
    let point = |step: u32| {
        let size = first * (last / first).powf(f64::from(step) / f64::from(STEPS));
        (size.log2(), (route.fixed_ns + size / route.bandwidth_gbs).max(1.0).log10())
    };
    let name = Some((class, route.route.clone()?));
    Some(Curve { pen, points: (0..=STEPS).map(point).collect(), has_dots: false, name })
}

/// The powers of ten of nanoseconds that hold the curves.
fn times(curves: &[Curve]) -> Axis {
    let all = || curves.iter().flat_map(|curve| &curve.points).map(|point| point.1);
    let least = all().reduce(f64::min).unwrap_or(0.0).floor();
    let most = all().fold(least + 1.0, f64::max).ceil();
    let tick = |power: i32| {
        let unit = (power / 3).min(3);
        (power.into(), format!("{} {}", 10f64.powi(power - 3 * unit), ["ns", "µs", "ms", "s"][unit as usize]))
    };
    Axis { ends: [least, most], ticks: (least as i32..=most as i32).map(tick).collect() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_text_even_in_a_picture_with_no_route() {
        let svg = super::draw(&Default::default(), "</text><script>&\"\u{1}\u{202e}\u{ffff}");
        let picture = roxmltree::Document::parse(&svg).unwrap();
        let shown = picture.descendants().filter(|it| it.is_text()).filter_map(|it| it.text());
        assert_eq!(shown.filter(|&it| it == r#"</text><script>&"\u{1}\u{202e}\u{ffff}"#).count(), 2, "{svg}");
    }
}
