//! Matrix products, linear systems and Fourier transforms.

use super::array::columns;
use super::elementwise::part;
use super::formula::*;

/// A batched product, with each operand's adjoint taken or not.
fn product<'a>(a: (Term<'a>, bool), b: (Term<'a>, bool)) -> Term<'a> {
    a.0.node().build("BatchMatMulV2", attrs! { adj_x: a.1, adj_y: b.1 }, &[a.0, b.0])
}

/// The factors of an operand's gradient, each with whether it is flipped.
fn factors<'a>(i: usize, [a, b, d]: [Term<'a>; 3], flips: [bool; 2]) -> [(Term<'a>, bool); 2] {
    match (i, flips) {
        (0, [false, flip_b]) => [(d, false), (b, !flip_b)],
        (0, [true, flip_b]) => [(b, flip_b), (d, true)],
        (_, [flip_a, false]) => [(a, !flip_a), (d, false)],
        (_, [flip_a, true]) => [(d, true), (a, flip_a)],
    }
}

fn einsum(n: &Backward, i: usize) -> Result<Term<'_>> {
    const BATCH: char = '*';
    let equation = n.attr::<&str>("equation")?.replace(' ', "").replace("...", &BATCH.to_string());
    let (operands, result) = equation.split_once("->").unwrap_or_default();
    let operands: Vec<_> = operands.split(',').collect();
    let is_valid = operands.len() == n.inputs().len() && operands.len() <= 2 && equation.is_ascii();
    ensure!(is_valid && equation.contains("->"), "cannot read the equation '{equation}'");
    let contract = |inputs: &[&str], output: &str, terms: &[Term<'_>]| {
        let equation = format!("{}->{output}", inputs.join(",")).replace(BATCH, "...");
        n.build("Einsum", attrs! { equation: equation }, terms)
    };
    let (x, mut own) = (n.input(i), operands[i].to_owned());
    if result.contains(BATCH) && !own.contains(BATCH) {
        own.insert(0, BATCH);
    }
    let (mut inputs, mut terms) = (vec![result], vec![n.gradient(0)]);
    if operands.len() == 2 {
        inputs.push(operands[1 - i]);
        terms.push(n.input(1 - i).conj());
    }
    // Labels that only this operand has were summed over, and come back by broadcasting.
    let shared: String =
        own.chars().filter(|&label| inputs.iter().any(|input| input.contains(label))).collect();
    let mut gradient = contract(&inputs, &shared, &terms);
    if shared != own {
        gradient = contract(&[&shared, &own], &own, &[gradient, x.then("OnesLike")]);
    }
    let Some(before) = own.find(BATCH) else { return Ok(gradient) };
    let (start, after) = (x.int(before as i32), x.int((own.len() - before - 1) as i32));
    let [own_batch, full_batch] =
        [x, gradient].map(|term| term.shape().span(start, term.rank() - after));
    let axes = own_batch.with("BroadcastGradientArgs", &[full_batch]) + start;
    Ok(gradient.with("Sum", &[axes]).reshape(x.shape()))
}

/// `value` with its last axis cut or padded with zeros to `length`.
fn fit_last_axis<'a>(value: Term<'a>, length: Term<'a>) -> Term<'a> {
    let is_last = value.rank().iota().with("Equal", &[value.rank() - 1.0]).int32();
    let (change, zeros) = (is_last * (length - value.dim(-1)), is_last * 0.0);
    let padded = value.with("Pad", &[columns(zeros, change.with("Maximum", &[zeros]))]);
    padded.with("Slice", &[zeros, value.shape() + change])
}

pub(super) const RULES: &[Entry] = &[
    ("MatMul", |n, i| {
        let terms = [n.input(0).conj(), n.input(1).conj(), n.gradient(0)];
        let [a, b] = factors(i, terms, [n.attr("transpose_a")?, n.attr("transpose_b")?]);
        Ok(n.build("MatMul", attrs! { transpose_a: a.1, transpose_b: b.1 }, &[a.0, b.0]))
    }),
    ("BatchMatMul BatchMatMulV2 BatchMatMulV3", |n, i| {
        let [a, b] = factors(
            i,
            [n.input(0), n.input(1), n.gradient(0)],
            [n.attr("adj_x")?, n.attr("adj_y")?],
        );
        Ok(product(a, b).unbroadcast(n.input(i)))
    }),
    ("Einsum", einsum),
    ("Cross", |n, i| {
        let d = n.gradient(0);
        Ok(if i == 0 { n.input(1).with("Cross", &[d]) } else { d.with("Cross", &[n.input(0)]) })
    }),
    ("SparseTensorDenseMatMul", |n, i| {
        let (flip_a, flip_b): (bool, bool) = (n.attr("adjoint_a")?, n.attr("adjoint_b")?);
        let d = n.gradient(0);
        let flip = |matrix: Term<'_>, flip: bool| {
            n.build(
                "ConjugateTranspose",
                attrs! {},
                &[matrix, n.constant(if flip { [1, 0] } else { [0, 1] })],
            )
        };
        if i == 3 {
            let inputs = [n.input(0), n.input(1), n.input(2), d];
            let gradient = n.build(n.op(), attrs! { adjoint_a: !flip_a }, &inputs);
            return Ok(if flip_b { flip(gradient, true) } else { gradient });
        }
        let [rows, inner] =
            [flip_a, !flip_a].map(|at| n.input(0).with("GatherV2", &[d.int(at.into()), d.int(1)]));
        let b = if flip_b { flip(n.input(3), true).conj() } else { n.input(3).conj() };
        let gradient = (d.take(rows) * b.take(inner)).with("Sum", &[d.int(1)]);
        Ok(if flip_a { gradient.conj() } else { gradient })
    }),
    ("MatrixInverse", |n, _| {
        let (inverse, d) = (n.output(0), n.gradient(0));
        Ok(match n.attr("adjoint")? {
            false => -product((inverse, true), (product((d, false), (inverse, true)), false)),
            true => -product((inverse, false), (product((d, true), (inverse, false)), false)),
        })
    }),
    ("MatrixDeterminant", |n, _| {
        let scale = (n.gradient(0) * n.output(0).conj()).unsqueeze(-1).unsqueeze(-1);
        Ok(scale * n.build("MatrixInverse", attrs! { adjoint: true }, &[n.input(0)]))
    }),
    ("MatrixSolve MatrixTriangularSolve", |n, i| {
        let (adjoint, solution): (bool, _) = (n.attr("adjoint")?, n.output(0));
        let solved = n.build(
            n.op(),
            n.attrs().clone().with("adjoint", !adjoint),
            &[n.input(0), n.gradient(0)],
        );
        let [left, right] = if adjoint { [solution, solved] } else { [solved, solution] };
        let full = -product((left, false), (right, true));
        let gradient = match (i, n.attrs().optional::<bool>("lower")?) {
            (1, _) => solved,
            (_, None) => full,
            (_, Some(lower)) => {
                full.with("MatrixBandPart", &[lower, !lower].map(|keep| full.int(-i32::from(keep))))
            }
        };
        Ok(gradient.unbroadcast(n.input(i)))
    }),
    ("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", |n, _| {
        let (d, op) = (n.gradient(0), n.op());
        let rank = op.chars().find_map(|c| c.to_digit(10)).unwrap_or(1) as i32;
        let size = d.shape().tail(d.int(-rank)).product().cast(d.dtype());
        Ok(op
            .strip_prefix('I')
            .map_or_else(|| d.then(&format!("I{op}")) * size, |op| d.then(op) / size))
    }),
    ("RFFT", |n, _| {
        let (x, length) = (n.input(0), n.input(1).product());
        let signal = part(fit_last_axis(n.gradient(0), length).then("IFFT"), "Real", x);
        Ok(fit_last_axis(signal * length.cast(x.dtype()), x.dim(-1)))
    }),
    ("IRFFT", |n, _| {
        let (x, length) = (n.input(0), n.input(1).product());
        let spectrum =
            n.build("RFFT", attrs! { Tcomplex: x.dtype() }, &[n.gradient(0), n.input(1)]);
        // Every bin stands for itself and its mirror image, unless they are the same.
        let is_mirrored = (spectrum.dim(-1).iota() * 2.0).modulo(length).then("Sign");
        Ok(fit_last_axis(
            spectrum * ((is_mirrored + 1.0).cast(x.dtype()) / length.cast(x.dtype())),
            x.dim(-1),
        ))
    }),
];
