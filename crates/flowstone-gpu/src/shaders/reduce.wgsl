// Reduces x[outer, len, inner] to out[piece, outer, inner], where a piece covers `p.span` of `len`.
// The caller defines `start()` and `combine(a, b)`.

fn fold(place: u32, first: u32, stride: u32) -> f32 {
    let piece = place / p.places;
    let outer = place % p.places / p.inner;
    let origin = outer * p.len * p.inner + place % p.inner;
    let end = min(p.len, (piece + 1u) * p.span);
    var total = start();
    for (var at = piece * p.span + first; at < end; at += stride) {
        total = combine(total, x(origin + at * p.inner));
    }
    return total;
}

// One thread for each result.
fn element(i: u32) { set_out(i, fold(i, 0u, 1u) / p.divisor); }

// One group for each result, for long rows.
fn work(group: u32, lane: u32) {
    let total = across_lanes(lane, fold(group, lane, LANES));
    if lane == 0u { set_out(group, total / p.divisor); }
}

var<workgroup> partial: array<f32, LANES>;

fn across_lanes(lane: u32, own: f32) -> f32 {
    partial[lane] = own;
    workgroupBarrier();
    var total = start();
    if lane < 16u {
        for (var other = lane; other < LANES; other += 16u) { total = combine(total, partial[other]); }
        partial[lane] = total;
    }
    workgroupBarrier();
    if lane == 0u {
        for (var other = 1u; other < 16u; other++) { total = combine(total, partial[other]); }
    }
    return total;
}
