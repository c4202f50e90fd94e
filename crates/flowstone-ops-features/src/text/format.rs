//! `AsString` and `StringFormat`: numbers and tensors as C's `printf` and TensorFlow write them.

use crate::prelude::*;

/// No double has more digits after its point, and Rust formats no more than 65,535.
const MAX_PRECISION: usize = 1100;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "AsString", shapes::same, |node| {
        let format = Format::new(node)?;
        kernel(move |ctx| format.apply(ctx.input(0)))
    });
    pure(registry, "StringFormat", shapes::scalar, |node| {
        let pieces: Vec<String> = node
            .attr::<&str>("template")?
            .split(node.attr::<&str>("placeholder")?)
            .map(Into::into)
            .collect();
        let (wanted, given) = (pieces.len() - 1, node.input_types().len());
        ensure!(
            wanted == given,
            "num placeholders in template and num inputs must match: {wanted} vs. {given}"
        );
        let edge = usize::try_from(node.attr::<i64>("summarize")?).unwrap_or(usize::MAX);
        kernel(move |ctx| {
            let mut output = Strings::default();
            for (input, piece) in ctx.inputs().zip(&pieces) {
                output.append(piece.as_bytes())?;
                summarize(input, input.rank(), edge.min(input.len()), &mut output)?;
            }
            output.push(pieces[given].as_bytes())?;
            output.into_tensor([])
        })
    });
}

/// `printf`'s conversions `f`, `e` and `g`.
#[derive(Clone, Copy, PartialEq)]
enum Notation {
    Fixed,
    Scientific,
    Shortest,
}

#[derive(Clone, Copy)]
struct Format {
    notation: Notation,
    precision: usize,
    width: usize,
    /// One of `printf`'s flags.
    flag: Option<u8>,
}

impl Format {
    fn new(node: &Build<'_>) -> Result<Format> {
        let (dtype, fill): (DType, Bytes) = (node.input_dtype(0), node.attr("fill")?);
        let (precision, width): (i32, i32) = (node.attr("precision")?, node.attr("width")?);
        let notation = match (node.attr("scientific")?, node.attr("shortest")?) {
            (true, true) => {
                bail!(InvalidArgument, "Cannot select both scientific and shortest notation")
            }
            (true, false) => Notation::Scientific,
            (false, true) => Notation::Shortest,
            (false, false) => Notation::Fixed,
        };
        if !dtype.is_float() && !dtype.is_complex() {
            ensure!(
                notation == Notation::Fixed,
                "scientific and shortest format not supported for datatype {dtype}"
            );
            ensure!(precision < 0, "precision not supported for datatype {dtype}");
        }
        ensure!(
            matches!(fill[..], [] | [b' ' | b'+' | b'-' | b'0' | b'#']),
            "Fill argument not supported: \"{}\"",
            lossy(&fill)
        );
        let precision = usize::try_from(precision).unwrap_or(6);
        ensure!(
            precision <= MAX_PRECISION,
            "precision is {precision}, but the limit is {MAX_PRECISION}"
        );
        Ok(Format {
            notation,
            precision,
            width: width.max(0) as usize,
            flag: fill.first().copied(),
        })
    }

    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let mut output = Strings::default();
        let mut each = |write: &dyn Fn(usize, &mut Strings) -> Result<()>| {
            (0..input.len()).try_for_each(|at| write(at, &mut output).and_then(|()| output.end()))
        };
        match input.dtype() {
            DType::String => {
                each(&|at, output| self.pad(b"", &input.as_slice::<Bytes>()?[at], false, output))
            }
            DType::Bool => each(&|at, output| {
                output.append(if input.as_slice()?[at] { b"true" } else { b"false" })
            }),
            DType::Variant => each(&|at, output| {
                output.append(format!("{:?}", input.as_slice::<Variant>()?[at]).as_bytes())
            }),
            DType::U64 => each(&|at, output| {
                self.number(&input.as_slice::<u64>()?[at].to_string(), false, output)
            }),
            dtype if dtype.is_integer() => {
                let (values, is_signed) = (input.to_i64s()?, DTypes::SIGNED.contains(dtype));
                each(&|at, output| self.number(&values[at].to_string(), is_signed, output))
            }
            dtype if dtype.is_complex() => {
                let values: Vec<Complex64> = crate::number::Number::read(input)?.into_owned();
                each(&|at, output| {
                    output.append(b"(")?;
                    self.number(&self.float(values[at].re), true, output)?;
                    output.append(b",")?;
                    self.number(&self.float(values[at].im), true, output)?;
                    output.append(b")")
                })
            }
            _ => {
                let values = input.to_f64s()?;
                each(&|at, output| self.number(&self.float(values[at]), true, output))
            }
        }?;
        output.into_tensor(input.shape())
    }

    fn float(&self, value: f64) -> String {
        if !value.is_finite() {
            return format!(
                "{}{}",
                if value.is_sign_negative() { "-" } else { "" },
                if value.is_nan() { "nan" } else { "inf" }
            );
        }
        let scientific = |precision: usize| {
            let text = format!("{value:.precision$e}");
            let (digits, exponent) = text.split_once('e').expect("the format has an exponent");
            (digits.to_owned(), exponent.parse::<i32>().expect("the exponent is a number"))
        };
        let (mut digits, exponent) = match self.notation {
            Notation::Fixed => (format!("{value:.*}", self.precision), None),
            Notation::Scientific => {
                let (digits, exponent) = scientific(self.precision);
                (digits, Some(exponent))
            }
            Notation::Shortest => {
                let decimals = self.precision.max(1) - 1;
                match scientific(decimals) {
                    (_, exponent) if (-4..=decimals as i32).contains(&exponent) => {
                        (format!("{value:.*}", (decimals as i32 - exponent) as usize), None)
                    }
                    (digits, exponent) => (digits, Some(exponent)),
                }
            }
        };
        match (self.flag == Some(b'#'), digits.contains('.')) {
            (true, false) => digits.push('.'),
            (false, true) if self.notation == Notation::Shortest => {
                digits.truncate(digits.trim_end_matches('0').trim_end_matches('.').len())
            }
            _ => {}
        }
        digits + &exponent.map_or(String::new(), |exponent| format!("e{exponent:+03}"))
    }

    fn number(&self, text: &str, is_signed: bool, output: &mut Strings) -> Result<()> {
        let (sign, digits): (&[u8], _) = match (text.strip_prefix('-'), self.flag) {
            (Some(digits), _) => (b"-", digits),
            (None, Some(b'+')) if is_signed => (b"+", text),
            (None, Some(b' ')) if is_signed => (b" ", text),
            (None, _) => (b"", text),
        };
        self.pad(sign, digits.as_bytes(), digits.starts_with(|c: char| c.is_ascii_digit()), output)
    }

    fn pad(&self, sign: &[u8], text: &[u8], takes_zeros: bool, output: &mut Strings) -> Result<()> {
        let gap = self.width.saturating_sub(sign.len() + text.len());
        let (before, zeros, after) = match self.flag {
            Some(b'-') => (0, 0, gap),
            Some(b'0') if takes_zeros => (0, gap, 0),
            _ => (gap, 0, 0),
        };
        output.repeat(b' ', before)?;
        output.append(sign)?;
        output.repeat(b'0', zeros)?;
        output.append(text)?;
        output.repeat(b' ', after)
    }
}

/// Writes nested lists with the first and last `edge` entries of each. `rank` is the outermost's.
fn summarize(tensor: &Tensor, rank: usize, edge: usize, output: &mut Strings) -> Result<()> {
    let Some(&count) = tensor.shape().first() else { return output.append(&element(tensor)?) };
    let gap = match tensor.rank() {
        1 => " ".to_owned(),
        inner => "\n".repeat(inner - 1) + &" ".repeat(rank - inner + 1),
    };
    output.append(b"[")?;
    let ellipsis = (count > 2 * edge).then_some(None);
    let entries = (0..edge.min(count))
        .map(Some)
        .chain(ellipsis)
        .chain((edge.max(count.saturating_sub(edge))..count).map(Some));
    for entry in entries {
        if entry != Some(0) {
            output.append(gap.as_bytes())?;
        }
        match entry {
            Some(index) => summarize(&tensor.row(index)?, rank, edge, output)?,
            None => output.append(b"...")?,
        }
    }
    output.append(b"]")
}

fn element(scalar: &Tensor) -> Result<Vec<u8>> {
    let general = |value, precision| {
        Format { notation: Notation::Shortest, precision, width: 0, flag: None }.float(value)
    };
    let text = match scalar.dtype() {
        DType::String => return Ok(quoted(scalar.item::<Bytes>()?)),
        DType::Bool => u8::from(*scalar.item::<bool>()?).to_string(),
        DType::U64 => scalar.item::<u64>()?.to_string(),
        dtype if dtype.storage().is_integer() => scalar.to_i64()?.to_string(),
        dtype if dtype.is_float() => {
            let value = scalar.to_f64s()?[0];
            let (short, long) = if dtype == DType::F64 { (15, 17) } else { (6, 9) };
            let text = general(value, short);
            let is_exact = if dtype == DType::F64 {
                text.parse() == Ok(value)
            } else {
                text.parse() == Ok(value as f32)
            };
            if is_exact { text } else { general(value, long) }
        }
        _ => "?".to_owned(),
    };
    Ok(text.into_bytes())
}

/// A C string literal that keeps bytes above ASCII as they are.
fn quoted(text: &[u8]) -> Vec<u8> {
    let mut literal = vec![b'"'];
    for &byte in text {
        match byte {
            b'\n' | b'\r' | b'\t' | b'"' | b'\'' | b'\\' => literal.extend(byte.escape_ascii()),
            _ if byte.is_ascii_control() => literal.extend(format!("\\{byte:03o}").bytes()),
            _ => literal.push(byte),
        }
    }
    literal.push(b'"');
    literal
}
