//! Prefix beam search. The last class is the blank.

use rustc_hash::FxHashMap;

use super::{Logits, NEVER, Path, log_add};
use crate::prelude::*;
use crate::values::grow;

/// The log-probabilities of a prefix at some time.
#[derive(Clone, Copy)]
struct Odds {
    ending_in_blank: f64,
    ending_in_label: f64,
    total: f64,
}

const DROPPED: Odds = Odds { ending_in_blank: NEVER, ending_in_label: NEVER, total: NEVER };

/// A node of the tree of prefixes.
struct Prefix {
    /// The prefix that this one extends, and by which label. The empty prefix has none.
    origin: Option<(usize, usize)>,
    before: Odds,
    now: Odds,
}

impl Prefix {
    /// The odds, a step ago, of the ways in which `label` can start after this prefix.
    fn leading_to(&self, label: usize) -> f64 {
        if self.origin.is_some_and(|(_, last)| last == label) {
            self.before.ending_in_blank
        } else {
            self.before.total
        }
    }
}

pub(super) struct Beam {
    prefixes: Vec<Prefix>,
    children: FxHashMap<(usize, usize), usize>,
    /// The best prefixes, the very best first.
    kept: Vec<usize>,
    width: usize,
}

pub(super) fn search(step: &Step, logits: &Logits, item: usize, width: usize) -> Result<Beam> {
    let root = Prefix {
        origin: None,
        before: DROPPED,
        now: Odds { ending_in_blank: 0.0, total: 0.0, ..DROPPED },
    };
    let mut beam =
        Beam { prefixes: vec![root], children: FxHashMap::default(), kept: vec![0], width };
    for time in 0..logits.lengths[item] {
        beam.advance(step, &logits.log_softmax(time, item))?;
    }
    Ok(beam)
}

impl Beam {
    /// Whether a prefix with these odds would be kept.
    fn admits(&self, total: f64) -> bool {
        total > self.kept.get(self.width - 1).map_or(NEVER, |&worst| self.prefixes[worst].now.total)
    }

    fn keep(&mut self, prefix: usize) {
        let total = self.prefixes[prefix].now.total;
        self.kept.insert(
            self.kept.partition_point(|&other| self.prefixes[other].now.total >= total),
            prefix,
        );
        if self.kept.len() > self.width
            && let Some(worst) = self.kept.pop()
        {
            self.prefixes[worst].now = DROPPED;
        }
    }

    fn advance(&mut self, step: &Step, scores: &[f64]) -> Result<()> {
        let (blank, branches) = (scores.len() - 1, std::mem::take(&mut self.kept));
        branches
            .iter()
            .for_each(|&branch| self.prefixes[branch].before = self.prefixes[branch].now);
        for &branch in &branches {
            let Prefix { origin, before, .. } = self.prefixes[branch];
            let ending_in_label = origin.map_or(NEVER, |(parent, label)| {
                let parent = &self.prefixes[parent];
                log_add(
                    before.ending_in_label,
                    if parent.now.total > NEVER { parent.leading_to(label) } else { NEVER },
                ) + scores[label]
            });
            let ending_in_blank = before.total + scores[blank];
            self.prefixes[branch].now = Odds {
                ending_in_blank,
                ending_in_label,
                total: log_add(ending_in_blank, ending_in_label),
            };
            self.keep(branch);
        }
        for &branch in &branches {
            step.check()?;
            if self.admits(self.prefixes[branch].before.total) {
                (0..blank).try_for_each(|label| self.extend(branch, label, scores[label]))?;
            }
        }
        Ok(())
    }

    fn extend(&mut self, parent: usize, label: usize, score: f64) -> Result<()> {
        let (known, total) = (
            self.children.get(&(parent, label)).copied(),
            self.prefixes[parent].leading_to(label) + score,
        );
        if known.is_some_and(|child| self.prefixes[child].now.total > NEVER) {
            return Ok(());
        }
        if !self.admits(total) {
            // A child that has just left the beam is not extended either.
            known.inspect(|&child| self.prefixes[child].before = DROPPED);
            return Ok(());
        }
        grow(&mut self.prefixes, 1)?;
        let child = known.unwrap_or_else(|| {
            self.children.insert((parent, label), self.prefixes.len());
            self.prefixes.push(Prefix {
                origin: Some((parent, label)),
                before: DROPPED,
                now: DROPPED,
            });
            self.prefixes.len() - 1
        });
        self.prefixes[child].now = Odds { ending_in_blank: NEVER, ending_in_label: total, total };
        self.keep(child);
        Ok(())
    }

    pub(super) fn best(&self, count: usize, merges: bool) -> Result<Vec<Path>> {
        ensure!(
            count <= self.kept.len(),
            "Less leaves than requested in the beam search: {} of {count}",
            self.kept.len()
        );
        let path = |&prefix: &usize| {
            let origins = std::iter::successors(self.prefixes[prefix].origin, |&(parent, _)| {
                self.prefixes[parent].origin
            });
            let mut labels: Vec<i64> = origins.map(|(_, label)| label as i64).collect();
            labels.reverse();
            labels.dedup_by(|a, b| merges && a == b);
            (labels, self.prefixes[prefix].now.total)
        };
        Ok(self.kept[..count].iter().map(path).collect())
    }
}
