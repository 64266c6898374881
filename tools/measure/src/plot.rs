//! Curves as an SVG picture. It has no background, so its colours should stand out from both white and black.

/// The colour of text and of the grid.
pub const INK: &str = "#787f88";
const WIDTH: f64 = 880.0;
const LINE_HEIGHT: f64 = 19.0;
/// The least room left of a panel's axes, above, right and below.
const MARGINS: [f64; 4] = [42.0, 26.0, 26.0, 30.0];

/// A title, a legend, and panels in rows.
pub struct Picture {
    /// Its heading.
    pub title: String,
    /// A word of up to five letters, which leads the legend.
    pub lead: &'static str,
    /// What each pen stands for.
    pub legend: Vec<(Pen, String)>,
    /// From left to right, and then downwards.
    pub panels: Vec<Panel>,
    /// How many panels stand side by side.
    pub columns: usize,
    /// The height of each.
    pub panel_height: f64,
}

/// Curves on a pair of linear axes. For logarithmic ones, give it logarithms.
#[derive(Default)]
pub struct Panel {
    /// Its heading.
    pub title: String,
    /// The x axis.
    pub x: Axis,
    /// The y axis, whose ticks each have a line across.
    pub y: Axis,
    /// A height at which the line is stronger, and below which the panel is shaded.
    pub level: Option<f64>,
    /// Upright lines, each with its x and its label.
    pub marks: Vec<(f64, String)>,
    /// Each is drawn over those before it.
    pub curves: Vec<Curve>,
}

/// One of a panel's two axes.
#[derive(Default)]
pub struct Axis {
    /// Its lowest value and its highest.
    pub ends: [f64; 2],
    /// Values, each with its label.
    pub ticks: Vec<(f64, String)>,
}

/// A line through some points.
pub struct Curve {
    /// How it is drawn.
    pub pen: Pen,
    /// Each x and y.
    pub points: Vec<(f64, f64)>,
    /// Whether each point has a dot.
    pub has_dots: bool,
    /// Its class in the SVG, and the name that a viewer shows under the pointer.
    pub name: Option<(&'static str, String)>,
}

/// How a line is drawn, in SVG's terms.
#[derive(Clone, Copy)]
pub struct Pen {
    /// Its `stroke`.
    pub colour: &'static str,
    /// Its `stroke-width`.
    pub width: u8,
    /// Its `stroke-dasharray`.
    pub dashes: &'static str,
}

impl Picture {
    /// The text of its file.
    pub fn svg(&self) -> String {
        const START: f64 = 44.0;
        let mut body =
            vec![text(4.0, 16.0, r#" font-size="15" font-weight="bold""#, &self.title), text(4.0, 39.0, "", self.lead)];
        // The legend takes one line if it fits, and otherwise one for each entry.
        let room = |label: &str| 58.0 + 6.2 * label.chars().count() as f64;
        let fits = START + self.legend.iter().map(|(_, label)| room(label)).sum::<f64>() <= WIDTH;
        let (mut x, mut y) = (START, 35.0);
        for (at, (pen, label)) in self.legend.iter().enumerate() {
            if at > 0 && !fits {
                (x, y) = (START, y + LINE_HEIGHT);
            }
            body.push(polyline(*pen, &[(x, y), (x + 26.0, y)], None));
            body.push(text((x + 33.0).round(), y + 4.0, "", label));
            x += room(label);
        }
        let (top, width, height) = (y + LINE_HEIGHT, WIDTH / self.columns as f64, self.panel_height);
        for (at, panel) in self.panels.iter().enumerate() {
            let (x, y) = (width * (at % self.columns) as f64, top + height * (at / self.columns) as f64);
            body.push(format!("<g transform=\"translate({x} {y})\">\n{}\n</g>", panel.parts(width, height).join("\n")));
        }
        let whole = top + height * self.panels.len().div_ceil(self.columns) as f64;
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {whole}" width="{WIDTH}" role="img"
 font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">{}
{}
</svg>
"#,
            element("title", "", &self.title),
            body.join("\n")
        )
    }
}

impl Axis {
    /// Where a value lies, if the ends lie at these places.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * (value - self.ends[0]) / (self.ends[1] - self.ends[0])
    }
}

impl Panel {
    fn parts(&self, width: f64, height: f64) -> Vec<String> {
        let left = self.y.ticks.iter().map(|(_, label)| 10.0 * label.chars().count() as f64).fold(MARGINS[0], f64::max);
        let [top, right, bottom] = [MARGINS[1], width - MARGINS[2], height - MARGINS[3]];
        let (x, y) = (|value| self.x.place(value, left, right), |value| self.y.place(value, bottom, top));

        let mut parts = vec![text(left - 30.0, 14.0, r#" font-weight="bold""#, &self.title)];
        if let Some(level) = self.level.map(y) {
            let (across, down) = (right - left, bottom - level);
            parts.push(format!(
                r#"<rect x="{left}" y="{level:.1}" width="{across}" height="{down:.1}" opacity="0.14"/>"#
            ));
        }
        for (value, label) in &self.y.ticks {
            let (y, opacity) = (y(*value), if self.level == Some(*value) { 1.0 } else { 0.25 });
            parts.push(format!(r#"<path d="M{left} {y:.1}H{right}" stroke="{INK}" opacity="{opacity}"/>"#));
            let place = format!(r#" x="{}" y="{:.1}" text-anchor="end""#, left - 6.0, y + 4.0);
            parts.push(element("text", &place, label));
        }
        for (value, label) in &self.x.ticks {
            let x = x(*value);
            parts.push(format!(r#"<path d="M{x:.1} {bottom}v5" stroke="{INK}"/>"#));
            let place = format!(r#" x="{x:.1}" y="{}" text-anchor="middle""#, bottom + 19.0);
            parts.push(element("text", &place, label));
        }
        for Curve { pen, points, has_dots, name } in &self.curves {
            let points: Vec<_> = points.iter().map(|point| (x(point.0), y(point.1))).collect();
            parts.push(polyline(*pen, &points, name.as_ref()));
            if *has_dots {
                let dot = |(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.3" fill="{}"/>"#, pen.colour);
                parts.push(points.into_iter().map(dot).collect());
            }
        }
        for (at, (value, label)) in self.marks.iter().enumerate() {
            // Neighbours' labels are at different heights, so that close ones do not collide.
            let (x, y) = (x(*value), top + 16.0 * (1 + at % 4) as f64);
            parts.push(polyline(Pen { colour: INK, width: 1, dashes: "2 3" }, &[(x, y - 12.0), (x, bottom)], None));
            parts.push(text((x - 5.0).round(), y, r#" text-anchor="end""#, label));
        }
        parts
    }
}

fn polyline(Pen { colour, width, dashes }: Pen, points: &[(f64, f64)], name: Option<&(&str, String)>) -> String {
    let points = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ");
    let start = format!(
        r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}""#
    );
    match name {
        Some((class, name)) => format!(r#"{start} class="{class}">{}</polyline>"#, element("title", "", name)),
        None => start + "/>",
    }
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    element("text", &format!(r#" x="{x}" y="{y}"{style}"#), words)
}

/// The one way for words into the picture. They may come from a plugin or the system, and must stay text.
fn element(name: &str, attributes: &str, words: &str) -> String {
    let escape = |letter: char| match letter {
        '&' => "&amp;".into(),
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '"' | '\'' | '\\' => letter.into(),
        // This spells out whatever is invisible, and so all that XML forbids.
        _ => letter.escape_debug().to_string(),
    };
    format!("<{name}{attributes}>{}</{name}>", words.chars().map(escape).collect::<String>())
}
