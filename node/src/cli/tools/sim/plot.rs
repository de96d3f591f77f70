//! Draws the plots of `berth sim`'s report as inline SVG. Their colours come from the page's style sheet.

use std::fmt::Write;

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 270.0;
/// The margins around the plotted area, which hold the axes' labels.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 28.0;

pub(super) struct Axis {
    pub(super) from: f64,
    pub(super) to: f64,
    pub(super) ticks: Vec<(f64, String)>,
}

impl Axis {
    /// An axis with up to eight ticks, at round multiples of `unit`.
    pub(super) fn linear(from: f64, to: f64, unit: f64, suffix: &str) -> Self {
        let to = to.max(from + f64::EPSILON * from.max(1.0));
        let rough = (to - from) / unit / 8.0;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * power >= rough).unwrap_or(10.0) * power;
        let first = (from / unit / step).ceil();
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        let values =
            (0..=8).map(|count| (first + f64::from(count)) * step).filter(|value| value * unit <= to);
        Self {
            from,
            to,
            ticks: values.map(|value| (value * unit, format!("{value:.decimals$}{suffix}"))).collect(),
        }
    }

    /// A time axis. `from` and `to` are in seconds, and the labels are in days, hours, minutes or seconds,
    /// whichever suits the span.
    pub(super) fn time(from: f64, to: f64) -> Self {
        let units = [(86_400.0, " d"), (3600.0, " h"), (60.0, " min")];
        let (unit, suffix) =
            units.into_iter().find(|(unit, _)| to - from >= 2.0 * unit).unwrap_or((1.0, " s"));
        Self::linear(from, to, unit, suffix)
    }

    /// How far along the axis a value lies, from 0 to 1.
    fn part(&self, value: f64) -> f64 {
        ((value - self.from) / (self.to - self.from)).clamp(0.0, 1.0)
    }
}

pub(super) struct Plot {
    x: Axis,
    y: Axis,
    marks: String,
}

impl Plot {
    pub(super) fn new(x: Axis, y: Axis) -> Self {
        Self { x, y, marks: String::new() }
    }

    fn at(&self, (x, y): (f64, f64)) -> (f64, f64) {
        (
            LEFT + self.x.part(x) * (WIDTH - LEFT - RIGHT),
            HEIGHT - BOTTOM - self.y.part(y) * (HEIGHT - TOP - BOTTOM),
        )
    }

    pub(super) fn line(&mut self, class: &str, points: impl Iterator<Item = (f64, f64)>) {
        let points: Vec<_> =
            points.map(|point| self.at(point)).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let _ = writeln!(self.marks, r#"<polyline class="{class}" points="{}"/>"#, points.join(" "));
    }

    /// Draws rectangles, each given by two opposite corners, that share one tooltip.
    pub(super) fn boxes(&mut self, class: &str, tip: &str, corners: impl Iterator<Item = [(f64, f64); 2]>) {
        let outline = |corners: [(f64, f64); 2]| {
            let [(left, bottom), (right, top)] = corners.map(|corner| self.at(corner));
            format!("M{left:.1} {bottom:.1}H{:.1}V{top:.1}H{left:.1}z", right.max(left + 0.3))
        };
        let path: String = corners.map(outline).collect();
        let _ = writeln!(self.marks, r#"<path class="{class}" d="{path}"><title>{tip}</title></path>"#);
    }

    pub(super) fn svg(&self, label: &str) -> String {
        let mut svg = format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">"#);
        for (value, text) in &self.y.ticks {
            let (_, y) = self.at((0.0, *value));
            let right = WIDTH - RIGHT;
            let _ = writeln!(svg, r#"<path class="grid" d="M{LEFT} {y:.1}H{right}"/>"#);
            let _ = writeln!(
                svg,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{text}</text>"#,
                LEFT - 8.0,
                y + 4.0
            );
        }
        for (value, text) in &self.x.ticks {
            let (x, _) = self.at((*value, 0.0));
            let bottom = HEIGHT - BOTTOM;
            let _ = writeln!(svg, r#"<path class="grid" d="M{x:.1} {TOP}V{bottom}"/>"#);
            let _ =
                writeln!(svg, r#"<text x="{x:.1}" y="{}" text-anchor="middle">{text}</text>"#, bottom + 18.0);
        }
        svg + &self.marks + "</svg>"
    }
}
