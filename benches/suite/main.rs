//! raft-disk beside its peers and the device. Machines are noisy, so every target is a ratio between
//! contenders that took turns in one run.

// `Entry::data` is `Bytes` under one codec and a `Vec` under the other.
#![allow(clippy::useless_conversion)]

mod chart;
mod contenders;
mod load;
mod process;
mod report;
mod rows;
mod turns;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::rows::Bench;

const HELP: &str = "\
Usage: cargo bench -- [NAME]... [OPTION]...

Runs the rows whose names contain any NAME, or all. Paths start at the repository's root.

  --list            print the rows' names
  --scale N         multiply each row's size: 10 for a long run, 0.02 for a quick check
  --no-peers        leave out the other stores, which at a large scale need much memory and disk
  --dir DIR         run on the file system of this directory (default: target/tmp)
  --markdown FILE   write the results as Markdown tables too
  --chart           draw docs/chart.svg

For the prost codec: cargo bench --no-default-features --features prost-codec";

#[derive(Default)]
struct Arguments {
    filters: Vec<String>,
    scale: Option<f64>,
    dir: Option<PathBuf>,
    markdown: Option<PathBuf>,
    chart: bool,
    list: bool,
    /// Cargo passes `--bench`, except under `cargo test --all-targets`.
    bench: bool,
}

fn main() -> Result<()> {
    let mut arguments = Arguments::default();
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Value(name) => arguments.filters.push(name.string()?),
            Long("scale") => arguments.scale = Some(parser.value()?.parse()?),
            Long("dir") => arguments.dir = Some(parser.value()?.into()),
            Long("markdown") => arguments.markdown = Some(parser.value()?.into()),
            Long("chart") => arguments.chart = true,
            Long("no-peers") => contenders::WITHOUT_PEERS.store(true, Relaxed),
            Long("list") => arguments.list = true,
            Long("bench") => arguments.bench = true,
            Long("child") => return process::serve(&mut parser, rows::JOBS),
            Long("help") | Short('h') => {
                println!("{HELP}");
                return Ok(());
            }
            _ => return Err(argument.unexpected()).context(HELP),
        }
    }
    if arguments.bench { run(&arguments) } else { Ok(()) }
}

fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { filters, .. } = arguments;
    let mut rows = rows::all();
    rows.retain(|row| filters.is_empty() || filters.iter().any(|name| row.name.contains(name)));
    ensure!(!rows.is_empty(), "no row matches {filters:?}: --list shows their names");
    if arguments.list {
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(());
    }

    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    let dir = arguments.dir.as_deref().unwrap_or(Path::new(env!("CARGO_TARGET_TMPDIR")));
    let bench = Bench::new(dir, arguments.scale.unwrap_or(1.0))?;
    println!("{}\n", contenders::LEGEND);
    let mut results = Vec::new();
    for row in rows {
        let started = Instant::now();
        let table = (row.run)(&bench).with_context(|| format!("in the row {}", row.name))?;
        println!("{} ({:.0} s): {}", row.name, started.elapsed().as_secs_f64(), table.text());
        results.push((row.name, table));
    }
    println!("{}", report::summary(&results));

    if let Some(path) = &arguments.markdown {
        std::fs::write(path, report::markdown(&results))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    if arguments.chart {
        chart::draw(Path::new("docs/chart.svg"), &results)?;
    }
    Ok(())
}
