//! Dead tokens as conditions that native code can compute, and mostly need not.

use rustc_hash::FxHashMap;

/// Whether a value is live in this iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Live {
    Always,
    Never,
    /// When the flag of this index is set.
    When(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Flag {
    /// A live switch sends its value this way.
    Case {
        switch: Live,
        selector: u32,
        way: u32,
        ways: u32,
    },
    Both(Live, Live),
    Either(Live, Live),
    /// This slot turned out to be live.
    Seen(u32),
}

/// Each flag depends only on earlier ones.
#[derive(Default)]
pub(super) struct Flags {
    pub(super) all: Vec<Flag>,
    indices: FxHashMap<Flag, u32>,
}

impl Flags {
    pub(super) fn add(&mut self, flag: Flag) -> Live {
        Live::When(*self.indices.entry(flag).or_insert_with(|| {
            self.all.push(flag);
            self.all.len() as u32 - 1
        }))
    }

    fn flag(&self, live: Live) -> Option<Flag> {
        if let Live::When(index) = live { Some(self.all[index as usize]) } else { None }
    }

    fn implies(&self, mut live: Live, weaker: Live) -> bool {
        while let (false, Some(Flag::Case { switch, .. })) = (live == weaker, self.flag(live)) {
            live = switch;
        }
        live == weaker || live == Live::Never || weaker == Live::Always
    }

    pub(super) fn both(&mut self, a: Live, b: Live) -> Live {
        match (self.implies(a, b), self.implies(b, a)) {
            (true, _) => a,
            (_, true) => b,
            _ => self.add(Flag::Both(a, b)),
        }
    }

    /// When any of these holds. All the ways of one switch together are that switch.
    pub(super) fn any(&mut self, options: &[Live]) -> Live {
        if let Some(Flag::Case { switch, selector, ways, .. }) = self.flag(options[0]) {
            let has = |way| {
                options.iter().any(|&live| {
                    self.flag(live) == Some(Flag::Case { switch, selector, way, ways })
                })
            };
            if ways as usize == options.len() && (0..ways).all(has) {
                return switch;
            }
        }
        options.iter().fold(Live::Never, |a, &b| match (self.implies(a, b), self.implies(b, a)) {
            (true, _) => b,
            (_, true) => a,
            _ => self.add(Flag::Either(a, b)),
        })
    }
}
