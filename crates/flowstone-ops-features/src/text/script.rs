//! `UnicodeScript`: the writing system of a code point, numbered as in ICU.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

use crate::prelude::*;

/// The ISO 15924 names of scripts, in the order of their numbers.
const NAMES: &str = "\
    Zyyy Zinh Arab Armn Beng Bopo Cher Copt Cyrl Dsrt Deva Ethi Geor Goth Grek Gujr Guru Hani \
    Hang Hebr Hira Knda Kana Khmr Laoo Latn Mlym Mong Mymr Ogam Ital Orya Runr Sinh Syrc Taml \
    Telu Thaa Thai Tibt Cans Yiii Tglg Hano Buhd Tagb Brai Cprt Limb Linb Osma Shaw Tale Ugar \
    Hrkt Bugi Glag Khar Sylo Talu Tfng Xpeo Bali Batk Blis Brah Cham Cirt Cyrs Egyd Egyh Egyp \
    Geok Hans Hant Hmng Hung Inds Java Kali Latf Latg Lepc Lina Mand Maya Mero Nkoo Orkh Perm \
    Phag Phnx Plrd Roro Sara Syre Syrj Syrn Teng Vaii Visp Xsux Zxxx Zzzz Cari Jpan Lana Lyci \
    Lydi Olck Rjng Saur Sgnw Sund Moon Mtei Armi Avst Cakm Kore Kthi Mani Phli Phlp Phlv Prti \
    Samr Tavt Zmth Zsym Bamu Lisu Nkgb Sarb Bass Dupl Elba Gran Kpel Loma Mend Merc Narb Nbat \
    Palm Sind Wara Afak Jurc Mroo Nshu Shrd Sora Takr Tang Wole Hluw Khoj Tirh Aghb Mahj Ahom \
    Hatr Modi Mult Pauc Sidd Adlm Bhks Marc Newa Osge Hanb Jamo Zsye Gonm Soyo Zanb Dogr Gong \
    Maka Medf Rohg Sogd Sogo Elym Hmnp Nand Wcho Chrs Diak Kits Yezi Cpmn Ougr Tnsa Toto Vith \
    Kawi Nagm Aran Gara Gukh Krai Onao Sunu Todr Tutg";

/// The number of `Zzzz`, the script of unassigned code points.
const UNKNOWN: i32 = 103;

/// The first and last code points of each run of one script, and its number, in order.
static RUNS: LazyLock<Vec<[i32; 3]>> = LazyLock::new(|| {
    let mut runs = Vec::new();
    for (number, name) in (0..).zip(NAMES.split(' ')) {
        // Some of the names are styles or mixtures, to which Unicode assigns no character.
        if let Ok(HirKind::Class(Class::Unicode(class))) =
            regex_syntax::parse(&format!(r"\p{{sc={name}}}")).map(|hir| hir.into_kind())
        {
            runs.extend(class.iter().map(|run| [run.start() as i32, run.end() as i32, number]));
        }
    }
    runs.sort_unstable();
    runs
});

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "UnicodeScript", shapes::same, |_| {
        kernel(|ctx| map(ctx.input(0), |&code| Ok(script(code))))
    });
}

fn script(code: i32) -> i32 {
    match RUNS.get(RUNS.partition_point(|&[_, last, _]| last < code)) {
        _ if !(0..=char::MAX as i32).contains(&code) => -1,
        Some(&[first, _, number]) if first <= code => number,
        _ => UNKNOWN,
    }
}
