//! The README's chart: a pair of bars for each headline, on a logarithmic axis.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::contenders::{ENGINE, TUNED};
use crate::report::{Table, number};

const SERIES: [(&str, &str, RGBColor); 2] = [
    (ENGINE, "against its defaults", RGBColor(158, 196, 226)),
    (TUNED, "against it tuned", RGBColor(24, 95, 160)),
];

pub fn draw(path: &Path, results: &[(String, Table)]) -> Result<()> {
    let headlines: Vec<_> = results.iter().flat_map(|(_, table)| &table.headlines).collect();
    let gains = || headlines.iter().flat_map(|headline| &headline.gains).map(|gain| gain.1);
    ensure!(gains().next().is_some(), "none of these rows is in the chart");
    let (left, right) = (gains().fold(1.0, f64::min) * 0.9, gains().fold(10.0, f64::max) * 2.0);
    let lines = headlines.len() as f64;
    let text = |side| TextStyle::from(("sans-serif", 15)).pos(Pos::new(side, VPos::Center));

    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let page = SVGBackend::new(path, (860, 100 + 36 * headlines.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("How many times better than raft-engine 0.4.2", ("sans-serif", 22))
        .margin(12)
        .margin_left(290)
        .x_label_area_size(24)
        .build_cartesian_2d((left..right).log_scale(), -lines..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&|gain| format!("{gain}×"))
        .draw()?;

    for (line, headline) in headlines.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(left, -0.5 - line as f64));
        page.draw_text(&headline.label, &text(HPos::Right), (x - 8, y))?;
    }
    for (place, (peer, legend, colour)) in SERIES.into_iter().enumerate() {
        let bars = headlines.iter().enumerate().filter_map(|(line, headline)| {
            let (_, gain) = headline.gains.iter().find(|gain| gain.0 == peer)?;
            Some((*gain, -0.3 - line as f64 - 0.4 * place as f64))
        });
        let bar = |(gain, y)| Rectangle::new([(1.0, y + 0.19), (gain, y - 0.19)], colour.filled());
        chart
            .draw_series(bars.clone().map(bar))?
            .label(legend)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled()));
        chart.draw_series(bars.map(|(gain, y)| {
            Text::new(format!("{}×", number(gain)), (gain.max(1.0) * 1.04, y), text(HPos::Left))
        }))?;
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(page.present()?)
}
