//! Reading everything, and telling damage that matters from damage that does not.
//!
//! Each file is read once from front to back. Only where that finds a fault are the live entries
//! read as a node would, to learn whether any of them is lost.

use std::collections::HashMap;
use std::sync::Mutex;
use std::{panic, thread};

use super::examine::{Examined, Subject};
use super::finding::Kind;
use super::frames::Frames;
use super::progress::Meter;
use super::view::{self, Place};
use super::{Finding, Inspector, snapshot};
use crate::disk::{Found, Name};
use crate::error::{Damage, Error, Quarantine, Result};
use crate::format::header::FIRST_FRAME;
use crate::format::record::SnapshotInfo;
use crate::fs::{Access, Mode};
use crate::segment;

/// Enough to keep a fast disk busy, at a few megabytes each.
const MOST_THREADS: usize = 4;

/// The outcome of [`Inspector::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Verification {
    /// The worst first.
    pub findings: Vec<Finding>,
    /// Why the store must not be opened, however sound its files are.
    pub mark: Option<Quarantine>,
    /// The length of the frames and snapshots that were checked.
    pub bytes: u64,
}

impl Verification {
    /// Whether a node can open the store, once any mark is lifted, and read all that it needs.
    pub fn is_sound(&self) -> bool {
        Finding::first_fatal(&self.findings).is_none()
    }
}

enum File<'a> {
    Segment { number: u64, places: Vec<(u64, &'a Place)> },
    Snapshot { group: u64, info: &'a SnapshotInfo, is_newest: bool },
}

impl Inspector {
    /// Checks every checksum of a store or an archive, and that the files fit together.
    pub fn verify(&self) -> Result<Verification> {
        match self.examine(Access::Shared)? {
            Subject::Store(store) => self.verify_store(&store),
            Subject::Archive(archive) => {
                let meter = self.meter("verifying", archive.bytes());
                let findings = self.check_all(&archive.segments, |&(number, _)| {
                    let breaks = archive.scan(number, &meter)?.1.breaks;
                    Ok(breaks.into_iter().map(|it| Kind::Archive.at(it.damage)).collect())
                })?;
                Ok(Verification { findings, mark: None, bytes: archive.bytes() })
            }
        }
    }

    pub(super) fn verify_store(&self, store: &Examined) -> Result<Verification> {
        let (mut files, mut bytes) = (Vec::new(), store.ends.values().sum());
        let mut places = HashMap::<u64, Vec<_>>::new();
        for (&id, group) in &store.view.groups {
            for info in &group.state.snapshots {
                let is_newest = group.state.snapshot() == Some(info);
                files.push(File::Snapshot { group: id, info, is_newest });
                bytes = info.len.saturating_add(bytes);
            }
            for place in &group.places {
                places.entry(place.segment.number).or_default().push((id, place));
            }
        }
        files.extend(store.state.segments.keys().map(|&number| File::Segment {
            number,
            places: places.remove(&number).unwrap_or_default(),
        }));
        let meter = self.meter("verifying", bytes);
        let mut findings = self.check_all(&files, |file| match *file {
            File::Segment { number, ref places } => store.check_segment(number, places, &meter),
            File::Snapshot { group, info, is_newest } => {
                match snapshot::walk(&store.dir, group, info, &meter, |_| Ok(())) {
                    Err(Error::Damaged(damage)) if is_newest => {
                        Ok(vec![Kind::Snapshot.at(*damage)])
                    }
                    Err(Error::Damaged(damage)) => Ok(vec![Kind::OldSnapshot.at(*damage)]),
                    walked => walked.map(|()| Vec::new()),
                }
            }
        })?;
        findings.extend(store.findings.iter().cloned());
        sort(&mut findings);
        Ok(Verification { findings, mark: store.state.quarantine, bytes })
    }

    /// Checks files side by side. The calling thread takes part, so it needs no other.
    pub(super) fn check_all<F: Sync>(
        &self,
        files: &[F],
        check: impl Fn(&F) -> Result<Vec<Finding>> + Sync,
    ) -> Result<Vec<Finding>> {
        let queue = Mutex::new(files.iter());
        let work = || -> Result<Vec<Finding>> {
            let next = || queue.lock().expect("taking a file cannot panic").next();
            let found: Result<Vec<_>> = std::iter::from_fn(next).map(&check).collect();
            Ok(found?.concat())
        };
        let threads = if self.options.threads { files.len().min(MOST_THREADS) } else { 1 };
        let mut findings = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let others: Vec<_> = (1..threads).filter_map(spawn).collect();
            let mut findings = work()?;
            for other in others {
                findings.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
            }
            Ok::<_, Error>(findings)
        })?;
        sort(&mut findings);
        Ok(findings)
    }
}

fn sort(findings: &mut Vec<Finding>) {
    findings.sort_by_cached_key(|Finding { impact, damage, .. }| {
        (*impact, damage.path.clone(), damage.offset, damage.group, view::entries(damage).start)
    });
    findings.dedup();
}

impl Examined {
    fn check_segment(
        &self,
        number: u64,
        places: &[(u64, &Place)],
        meter: &Meter,
    ) -> Result<Vec<Finding>> {
        // Recovery has refused this file. All that is left to learn is what can be read of it.
        let Some(&end) = self.ends.get(&number) else { return self.read_live(places, None) };
        let (name, known) = (Name::Segment(number), self.state.segments[&number]);
        let file = self.dir.open(name, known.end.map_or(Mode::ReadDirect, |_| Mode::Read))?;
        let has_index = end > FIRST_FRAME && known.end.or(self.state.closed) == Some(end as u32);
        let index = has_index.then(|| segment::load_index(&file, known.salt, end)).transpose()?;
        let mut frames = Frames::scan(file, known.salt, Some(end), meter)?;

        let at_end = |reason| Damage::at(self.dir.path_of(name), end, reason);
        let mut findings = Vec::new();
        let mut is_suspect = !frames.breaks.is_empty();
        match (index, &frames.pieces[..]) {
            (Some(None), _) => findings.push(Kind::Index.at(at_end("the index is not whole"))),
            (Some(Some(index)), [piece]) if !is_suspect => {
                is_suspect = index.runs != piece.index.runs || index.extents != piece.index.extents;
                if is_suspect {
                    findings.push(Kind::DeadBytes.at(at_end("the index differs from the frames")));
                } else if frames.stop.0 != Found::EndMark {
                    findings.push(Kind::DeadBytes.at(at_end("the end mark is missing")));
                }
            }
            _ => {}
        }
        if is_suspect {
            let breaks = std::mem::take(&mut frames.breaks);
            let lost = self.read_live(places, Some(frames))?;
            let dead = breaks.into_iter().filter(|it| {
                !lost.iter().any(|lost| (it.damage.offset..it.end).contains(&lost.damage.offset))
            });
            findings.extend(dead.map(|it| Kind::DeadBytes.at(it.damage)));
            findings.extend(lost);
        }
        Ok(findings)
    }

    /// Reads the live entries of one segment, and reports those that a node could not.
    fn read_live(
        &self,
        places: &[(u64, &Place)],
        mut frames: Option<Frames>,
    ) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for &(group, place) in places {
            let mut wanted = place.indexes.clone();
            while let Err(error) = place.read(&self.view.files, group, wanted.clone(), |_| Ok(())) {
                let Error::Damaged(damage) = error else { return Err(error) };
                let damage = self.narrow(place, *damage, &mut frames)?;
                wanted.start = view::entries(&damage).end;
                findings.push(Kind::Log.at(damage));
            }
        }
        Ok(findings)
    }

    /// A failed read blames all the rest of `place`. This ends the loss where a whole frame goes
    /// on. `frames` are those of its segment, which is scanned if need be.
    pub(super) fn narrow(
        &self,
        place: &Place,
        damage: Damage,
        frames: &mut Option<Frames>,
    ) -> Result<Damage> {
        let Place { segment, term, .. } = place;
        let frames = match frames {
            Some(frames) => frames,
            None => {
                let file = self.dir.open(*segment.name, Mode::Read)?;
                let end = Some(segment.written());
                frames.insert(Frames::scan(file, segment.salt, end, &Meter::silent())?)
            }
        };
        let (lost, group) = (view::entries(&damage), damage.group.expect("a read names its group"));
        let later = frames.pieces.iter().filter(|piece| piece.bytes.start > damage.offset);
        let resumes = later
            .flat_map(|piece| piece.index.runs.iter().map(|run| run.stretch))
            .filter(|it| (it.group, it.term) == (group, *term) && it.first > lost.start)
            .fold(lost.end, |end, stretch| end.min(stretch.first));
        Ok(damage.affecting(group, lost.start..=resumes - 1))
    }
}
