//! Suggestions for mistyped names.

const SUGGESTIONS: usize = 3;
const LEAST_SIMILARITY: f64 = 0.6;
/// Edit distance is quadratic, and nobody mistypes a longer name by hand.
const LONGEST_NAME: usize = 256;

/// `"; did you mean 'a' or 'b'?"` for the candidates nearest to `wanted`, or nothing.
pub fn did_you_mean<'a>(wanted: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let wanted = wanted.to_lowercase();
    let score = |name: &'a str| {
        let whole = name.to_lowercase();
        let last_part = whole.rsplit('/').next().unwrap_or_default();
        let similarity = |text| strsim::normalized_damerau_levenshtein(&wanted, text);
        (similarity(&whole).max(0.9 * similarity(last_part)), name)
    };
    let short = candidates.into_iter().filter(|name| name.len().max(wanted.len()) <= LONGEST_NAME);
    let mut near: Vec<_> = short.map(score).filter(|(s, _)| *s >= LEAST_SIMILARITY).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    let names: Vec<_> =
        near.iter().take(SUGGESTIONS).map(|(_, name)| format!("'{name}'")).collect();
    if names.is_empty() { String::new() } else { format!("; did you mean {}?", names.join(" or ")) }
}

#[test]
fn suggests_near_names_and_scoped_ones() {
    let names = ["input", "model/logits", "Softmax"];
    assert_eq!(did_you_mean("inptu", names), "; did you mean 'input'?");
    assert_eq!(did_you_mean("logits", names), "; did you mean 'model/logits'?");
    assert_eq!(did_you_mean("weights", names), "");
}
