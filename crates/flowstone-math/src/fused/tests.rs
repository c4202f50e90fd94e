//! Plans against term-by-term evaluation, on seeded random expressions.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::broadcast::{broadcast_dims, for_each_run};
use crate::elementwise::{Operand, binary, unary};
use crate::simd::for_each_isa;
use crate::{pool, reduce, softmax};

#[derive(Clone, Debug)]
struct Array {
    dims: Dims,
    values: Vec<f32>,
}

/// Evaluates one term with the unfused routines. `None` if its shapes are invalid.
fn evaluate(term: Term, known: &[Array], inputs: &[Array]) -> Option<Array> {
    let array = |dims: Dims, fill: &dyn Fn(&[usize], &mut [f32])| {
        let mut values = vec![0.0; Some(dims.iter().product()).filter(|&len| len < 100_000)?];
        fill(&dims, &mut values);
        Some(Array { dims, values })
    };
    let last_axis = |x: &Array| x.dims.len().checked_sub(1);
    match term {
        Term::Input(index) => Some(inputs[index].clone()),
        Term::Constant(value) => array(Dims::new(), &|_, out| out[0] = value),
        Term::Unary(op, x) => array(known[x].dims.clone(), &|_, out| {
            unary(op, Operand::Values(&known[x].values), out)
        }),
        Term::Binary(op, _, x, y) => {
            array(broadcast_dims(&known[x].dims, &known[y].dims)?, &|dims, out| {
                let operands = [x, y].map(|i| (&known[i].values[..], &known[i].dims[..]));
                for_each_run(operands, dims, out, 1, &|[x, y], out| {
                    binary(op, Operand::Values(x), Operand::Values(y), out)
                });
            })
        }
        Term::Reduce { op, input, keep_dims, .. } => {
            let (x, axis) = (&known[input], last_axis(&known[input])?);
            let reduced: Vec<bool> = (0..=axis).map(|i| i == axis).collect();
            let dims = x.dims[..axis].iter().copied().chain(keep_dims.then_some(1)).collect();
            array(dims, &|_, out| reduce::reduce(op, &x.values, &x.dims, &reduced, out))
        }
        Term::Softmax(x) => {
            let len = *known[x].dims.last()?;
            array(known[x].dims.clone(), &|_, out| {
                softmax::softmax(Some(&known[x].values), len, out)
            })
        }
        Term::Part { input, index, count, .. } => {
            let (x, axis) = (&known[input], last_axis(&known[input])?);
            let mut dims = Some(x.dims.clone()).filter(|dims| dims[axis] % count == 0)?;
            dims[axis] /= count;
            let values =
                x.values.chunks(dims[axis]).skip(index).step_by(count).flatten().copied().collect();
            Some(Array { dims, values })
        }
    }
}

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0.next_u32() as usize % count
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn input(&mut self, full: &[usize]) -> Array {
        let sizes = if self.below(2) == 0 { full } else { &full[self.below(full.len() + 1)..] };
        let dims: Dims =
            sizes.iter().map(|&size| if self.below(5) == 0 { 1 } else { size }).collect();
        let start = self.below(1000);
        let values =
            (start..).take(dims.iter().product()).map(|i| (i * 7919 % 613) as f32 / 200.0 - 1.5);
        Array { values: values.collect(), dims }
    }

    fn term(&mut self, known: usize) -> Term {
        let (x, y) = (known - 1 - self.below(known.min(3)), self.below(known));
        let (x, y) = if self.below(2) == 0 { (x, y) } else { (y, x) };
        match self.below(12) {
            0 => Term::Constant(self.pick(&[0.5, -1.25, 3.0])),
            1..=3 => {
                Term::Unary(self.pick(&[Unary::Abs, Unary::Neg, Unary::Tanh, Unary::Sigmoid]), x)
            }
            4..=8 => {
                let op = self.pick(&[
                    Binary::Add,
                    Binary::Sub,
                    Binary::Mul,
                    Binary::Maximum,
                    Binary::ReluGrad,
                ]);
                Term::Binary(op, Pairing::Broadcast, x, y)
            }
            9 => {
                let op = self.pick(&[Reduction::Mean, Reduction::Sum, Reduction::Max]);
                Term::Reduce { op, input: x, axis: -1, keep_dims: self.below(4) > 0 }
            }
            10 => {
                Term::Part { input: x, axis: -1, index: self.below(2), count: self.pick(&[2, 4]) }
            }
            _ => Term::Softmax(x),
        }
    }
}

fn check_random_expression(dice: &mut Dice) {
    let full = [dice.pick(&[1, 2, 3]), dice.pick(&[1, 4, 37]), dice.pick(&[1, 3, 4, 40, 128, 332])];
    let inputs: Vec<Array> = (0..3).map(|_| dice.input(&full)).collect();
    let mut expression =
        Expression { terms: (0..3).map(Term::Input).collect(), outputs: Vec::new() };
    let mut known = inputs.clone();
    for _ in 0..2 + dice.below(20) {
        let term = dice.term(known.len());
        if let Some(value) = evaluate(term, &known, &inputs) {
            expression.terms.push(term);
            known.push(value);
        }
    }
    expression.outputs =
        (0..dice.below(3)).map(|_| dice.below(known.len())).chain([known.len() - 1]).collect();
    let shapes: Vec<&[usize]> = inputs.iter().map(|input| &input.dims[..]).collect();
    let plan = Plan::new(&expression, &shapes).expect("the expression suits fusion");
    if dice.below(2) == 0 {
        plan.compile();
    }
    let mut operands: Vec<_> = inputs.iter().map(|input| Operand::Values(&input.values)).collect();
    let mut buffer = |output: &Output| match output.may_overwrite.filter(|_| dice.below(2) == 0) {
        Some(input) => {
            operands[input] = Operand::InPlace;
            inputs[input].values.clone()
        }
        None => vec![f32::NAN; output.len],
    };
    let mut results: Vec<Vec<f32>> = plan.outputs().iter().map(&mut buffer).collect();
    plan.run(&operands, &mut results.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>());
    for ((output, got), &term) in plan.outputs().iter().zip(&results).zip(&expression.outputs) {
        assert_eq!(output.dims, known[term].dims);
        assert!(
            *got == known[term].values,
            "term {term} of {expression:?} on {shapes:?}\n{plan:?}"
        );
    }
}

#[test]
fn plans_equal_unfused_evaluation() {
    let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
    for_each_isa(|_| (0..700).for_each(|_| check_random_expression(&mut dice)));
    pool::with_threads(3, || (0..500).for_each(|_| check_random_expression(&mut dice)));
}

#[test]
fn declines_what_it_cannot_fuse() {
    let add = |pairing| Term::Binary(Binary::Add, pairing, 0, 1);
    let sum = |axis| Term::Reduce { op: Reduction::Sum, input: 0, axis, keep_dims: true };
    let cases: [(Term, [&[usize]; 2]); 9] = [
        (add(Pairing::Broadcast), [&[2], &[3]]),
        (add(Pairing::Broadcast), [&[0], &[]]),
        (add(Pairing::Broadcast), [&[1 << 31, 1], &[1 << 31]]),
        (add(Pairing::Same), [&[2], &[1]]),
        (add(Pairing::Bias), [&[2], &[2]]),
        (sum(0), [&[2, 3], &[]]),
        (sum(-1), [&[], &[]]),
        (Term::Part { input: 0, axis: 0, index: 0, count: 2 }, [&[3], &[]]),
        (Term::Unary(Unary::Neg, 2), [&[], &[]]),
    ];
    for (term, shapes) in cases {
        let expression =
            Expression { terms: vec![Term::Input(0), Term::Input(1), term], outputs: vec![2] };
        assert!(Plan::new(&expression, &shapes).is_none(), "{term:?} on {shapes:?}");
    }
}
