//! Hash buckets and fingerprints.

use crate::hash;
use crate::prelude::*;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "StringToHashBucket", shapes::same, |node| buckets(node, hash::murmur));
    pure(registry, "StringToHashBucketFast", shapes::same, |node| buckets(node, hash::fingerprint));
    pure(registry, "StringToHashBucketStrong", shapes::same, |node| {
        let key: Vec<i64> = node.attr("key")?;
        let [first, second] = key[..] else {
            bail!(InvalidArgument, "Key must have 2 elements, got {}", key.len())
        };
        buckets(node, move |text| hash::strong([first, second], text))
    });
    pure(
        registry,
        "Fingerprint",
        |node| Ok(vec![PartialShape::new([node.input(0).dim(0), Some(8)])]),
        |_| kernel(fingerprints),
    );
}

fn buckets(node: &Build<'_>, hash: impl Fn(&[u8]) -> u64 + Send + Sync + 'static) -> Built {
    let count = node.attr::<i64>("num_buckets")? as u64;
    kernel(move |ctx| map(ctx.input(0), |text: &Bytes| Ok((hash(text) % count) as i64)))
}

fn fingerprints(ctx: &Context<'_>) -> Result<Tensor> {
    let (data, method) = (ctx.input(0), ctx.scalar_input::<Bytes>(1)?);
    ensure!(method == "farmhash64", "Unsupported method: {}", lossy(&method));
    ensure!(data.rank() > 0, "`data` should have at least one dimension, got a scalar");
    let hashed = match data.dtype() {
        DType::String => map(data, |text: &Bytes| Ok(hash::fingerprint(text)))?,
        _ => data.clone(),
    };
    let (rows, bytes) = (data.shape()[0], hashed.bytes()?);
    if data.dtype() == DType::String && data.len() == rows {
        return hashed.bitcast(DType::U8, [rows, 8]);
    }
    let mut output = Tensor::scratch(DType::U64, [rows])?;
    for (row, output) in output.as_mut_slice::<u64>()?.iter_mut().enumerate() {
        let width = bytes.len() / rows;
        *output = hash::fingerprint(&bytes[row * width..][..width]);
    }
    output.bitcast(DType::U8, [rows, 8])
}
