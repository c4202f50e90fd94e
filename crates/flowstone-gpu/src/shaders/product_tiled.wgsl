// A group computes a 64 x 64 tile of a product, and each thread 4 x 4 of that, from slabs of depth
// 16 in shared memory.

var<workgroup> left_slab: array<vec4<f32>, 256>;
var<workgroup> right_slab: array<vec4<f32>, 256>;

fn left_or_zero(row: u32, of_row: vec3<i32>, of_step: vec3<i32>) -> f32 {
    if row < p.rows { return left_at(of_row, of_step); }
    return 0.0;
}

fn right_or_zero(batch: u32, step: u32, column: u32) -> f32 {
    if column < p.columns { return right_at(batch, step, column); }
    return 0.0;
}

fn store(origin: u32, row: u32, column: u32, sums: vec4<f32>) {
    if row >= p.rows { return; }
    let at = origin + row * p.out_row + column;
    if column < p.columns { set_out(at, sums.x); }
    if column + 1u < p.columns { set_out(at + 1u, sums.y); }
    if column + 2u < p.columns { set_out(at + 2u, sums.z); }
    if column + 3u < p.columns { set_out(at + 3u, sums.w); }
}

fn work(group: u32, lane: u32) {
    let across = (p.columns + 63u) / 64u;
    let tiles = across * ((p.rows + 63u) / 64u);
    let batch = group / tiles % p.batches;
    let piece = group / tiles / p.batches;
    let x = lane % 16u;
    let y = lane / 16u;
    let row = group % tiles / across * 64u + 4u * y;
    let column = group % across * 64u + 4u * x;
    let row0 = row_of(batch, row);
    let row1 = row_of(batch, row + 1u);
    let row2 = row_of(batch, row + 2u);
    let row3 = row_of(batch, row + 3u);
    let end = min(p.depth, (piece + 1u) * p.span);
    var sums = mat4x4<f32>();
    for (var first = piece * p.span; first < end; first += 16u) {
        var a = vec4<f32>();
        if first + x < end {
            let at = step_of(first + x);
            a = vec4(
                left_or_zero(row, row0, at), left_or_zero(row + 1u, row1, at),
                left_or_zero(row + 2u, row2, at), left_or_zero(row + 3u, row3, at));
        }
        var b = vec4<f32>();
        if first + y < end {
            let at = first + y;
            b = vec4(
                right_or_zero(batch, at, column), right_or_zero(batch, at, column + 1u),
                right_or_zero(batch, at, column + 2u), right_or_zero(batch, at, column + 3u));
        }
        left_slab[lane] = a;
        right_slab[lane] = b;
        workgroupBarrier();
        for (var k = 0u; k < 16u; k++) {
            let from_left = left_slab[16u * y + k];
            let from_right = right_slab[16u * k + x];
            sums[0] += from_left.x * from_right;
            sums[1] += from_left.y * from_right;
            sums[2] += from_left.z * from_right;
            sums[3] += from_left.w * from_right;
        }
        workgroupBarrier();
    }
    let origin = piece * p.out_len + batch * p.out_batch;
    store(origin, row, column, sums[0]);
    store(origin, row + 1u, column, sums[1]);
    store(origin, row + 2u, column, sums[2]);
    store(origin, row + 3u, column, sums[3]);
}
