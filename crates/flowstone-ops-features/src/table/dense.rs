//! The store of `MutableDenseHashTable`. Checkpoints hold its buckets as they lie, so the hash and
//! the order of probing have to be TensorFlow's.

use super::{Signature, Store, detached};
use crate::hash;
use crate::prelude::*;
use crate::values::{ABSENT, Key};

pub(super) struct Dense {
    /// The keys of a free bucket and, in all but the V1 op, of one whose entry was removed.
    reserved: Tensor,
    max_load: f32,
    len: usize,
    /// A matrix with a row for each bucket, whose number is a power of two.
    keys: Tensor,
    values: Tensor,
}

/// Where a key is, or else where it would go.
enum Probe {
    Found(usize),
    Vacant(Option<usize>),
}

impl Dense {
    pub(super) fn new(ctx: &Context<'_>, signature: &Signature) -> Result<Dense> {
        let Signature { key_type, value_type, key_shape, value_shape } = signature;
        let (buckets, max_load): (i64, f32) = (
            ctx.operation().attr("initial_num_buckets")?,
            ctx.operation().attr("max_load_factor")?,
        );
        ensure!(
            max_load > 0.0 && max_load < 1.0,
            "max_load_factor must be between 0 and 1, got: {max_load}"
        );
        ensure!(
            buckets >= 4 && buckets.count_ones() == 1,
            "Number of buckets must be at least 4 and a power of 2, got: {buckets}"
        );
        ensure!(
            value_shape.rank() <= 1,
            "Empty value must be a scalar or a vector, got shape {value_shape}"
        );
        let width = key_shape.elements()?;
        ensure!(
            key_shape.rank() <= 1 && width > 0,
            "Empty key must be a scalar or a vector, got shape {key_shape}"
        );
        if let Some(deleted) = ctx.inputs().nth(1) {
            ensure!(
                deleted.shape() == key_shape,
                "Empty and deleted keys must have same shape, got shapes: {key_shape} and {}",
                deleted.shape()
            );
            ensure!(deleted != ctx.input(0), "Empty and deleted keys cannot be equal");
        }
        let reserved = concat(*key_type, &ctx.inputs().collect::<Vec<_>>())?
            .reshape([ctx.num_inputs(), width])?;
        let values = Tensor::zeros(*value_type, [0, value_shape.elements()?])?;
        Dense { keys: reserved.rows(0..0)?, reserved, max_load, len: 0, values }
            .emptied(buckets as usize)
    }

    /// A table like this one, with no entries and this many buckets.
    fn emptied(&self, buckets: usize) -> Result<Dense> {
        let values = Tensor::zeros(self.values.dtype(), self.values.shape().with(0, buckets))?;
        let keys =
            take_rows(&self.reserved, self.key_width(), &crate::number::zeros(buckets)?, None)?;
        Ok(Dense { reserved: self.reserved.clone(), max_load: self.max_load, len: 0, keys, values })
    }

    fn buckets(&self) -> usize {
        self.keys.shape()[0]
    }

    fn key_width(&self) -> usize {
        self.keys.shape()[1]
    }

    /// Whether a row of a matrix of keys is `key`.
    fn holds(matrix: &Tensor, row: usize, key: &[Key<'_>]) -> Result<bool> {
        let span = row * key.len()..(row + 1) * key.len();
        let key = key.iter().copied();
        Ok(match matrix.dtype() {
            DType::String => {
                key.eq(matrix.as_slice::<Bytes>()?[span].iter().map(|text| Key::Bytes(text)))
            }
            DType::I32 => key.eq(matrix.as_slice::<i32>()?[span]
                .iter()
                .map(|&value| Key::Integer(value.into()))),
            _ => key.eq(matrix.as_slice::<i64>()?[span].iter().map(|&value| Key::Integer(value))),
        })
    }

    /// The elements of `keys`, none of which may be reserved.
    fn usable<'a>(&self, keys: &'a Tensor) -> Result<Vec<Key<'a>>> {
        let (keys, reserved) = (Key::all(keys)?, Key::all(&self.reserved)?);
        for (reserved, name) in reserved.chunks(self.key_width()).zip(["empty_key", "deleted_key"])
        {
            ensure!(
                keys.chunks(self.key_width()).all(|key| key != reserved),
                "Using the {name} as a table key is not allowed"
            );
        }
        Ok(keys)
    }

    /// `reserved` is the elements of the field of that name.
    fn probe(&self, key: &[Key<'_>], reserved: &[Key<'_>]) -> Result<Probe> {
        let hash = |part: &Key<'_>| match part {
            Key::Integer(value) => *value as u64,
            Key::Bytes(text) => hash::murmur(text),
        };
        let mut bucket = match key {
            [only] => hash(only),
            _ => key.iter().map(hash).fold(0, hash::combine),
        } as usize;
        let ((empty, deleted), mut vacant) = (reserved.split_at(key.len()), None);
        for step in 0..self.buckets() {
            bucket = bucket.wrapping_add(step) & (self.buckets() - 1);
            if Dense::holds(&self.keys, bucket, key)? {
                return Ok(Probe::Found(bucket));
            } else if Dense::holds(&self.keys, bucket, empty)? {
                return Ok(Probe::Vacant(vacant.or(Some(bucket))));
            } else if !deleted.is_empty() && Dense::holds(&self.keys, bucket, deleted)? {
                vacant = vacant.or(Some(bucket));
            }
        }
        Ok(Probe::Vacant(vacant))
    }

    /// Stores the entries whose keys aren't reserved.
    fn add(&mut self, keys: &Tensor, values: &Tensor) -> Result<()> {
        let (reserved, key_width, width) =
            (self.reserved.clone(), self.key_width(), self.values.shape()[1]);
        let reserved = Key::all(&reserved)?;
        for (at, key) in Key::all(keys)?.chunks(key_width).enumerate() {
            if reserved.chunks(key_width).any(|reserved| reserved == key) {
                continue;
            }
            let bucket = match self.probe(key, &reserved)? {
                Probe::Found(bucket) => bucket,
                Probe::Vacant(bucket) => {
                    let bucket =
                        bucket.ok_or_else(|| error!(Internal, "the table has no free bucket"))?;
                    self.keys.copy_from(bucket * key_width, keys, at * key_width, key_width)?;
                    self.len += 1;
                    bucket
                }
            };
            self.values.copy_from(bucket * width, values, at * width, width)?;
        }
        Ok(())
    }
}

impl Store for Dense {
    fn len(&self) -> usize {
        self.len
    }

    fn find(&self, keys: &Tensor) -> Result<(&Tensor, Vec<usize>)> {
        let (keys, reserved) = (self.usable(keys)?, Key::all(&self.reserved)?);
        let bucket = |key| {
            Ok(if let Probe::Found(bucket) = self.probe(key, &reserved)? { bucket } else { ABSENT })
        };
        Ok((&self.values, keys.chunks(self.key_width()).map(bucket).collect::<Result<_>>()?))
    }

    fn insert(&mut self, keys: &Tensor, values: &Tensor) -> Result<()> {
        let (pending, mut buckets) =
            (self.len + self.usable(keys)?.len() / self.key_width(), self.buckets());
        while pending as f32 > buckets as f32 * self.max_load {
            buckets = buckets.checked_mul(2).ok_or_else(|| {
                error!(
                    ResourceExhausted,
                    "max_load_factor {} needs too many buckets", self.max_load
                )
            })?;
        }
        if buckets != self.buckets() {
            let mut larger = self.emptied(buckets)?;
            larger.add(&self.keys, &self.values)?;
            *self = larger;
        }
        self.add(&detached(keys)?, &detached(values)?)
    }

    fn remove(&mut self, keys: &Tensor) -> Result<()> {
        let width = self.key_width();
        for key in self.usable(keys)?.chunks(width) {
            if let Probe::Found(bucket) = self.probe(key, &Key::all(&self.reserved)?)? {
                self.keys.copy_from(bucket * width, &self.reserved, width, width)?;
                self.len = self.len.saturating_sub(1);
            }
        }
        Ok(())
    }

    fn export(&self) -> Result<Vec<Tensor>> {
        Ok(vec![self.keys.clone(), self.values.clone()])
    }

    fn import(&mut self, keys: &Tensor, values: &Tensor) -> Result<()> {
        let (buckets, width) = (keys.shape().first().copied().unwrap_or(0), self.key_width());
        ensure!(
            buckets.is_power_of_two(),
            "a dense table imports what one exported: a power of 2 of buckets, got keys of shape {}",
            keys.shape()
        );
        let keys = keys.clone().reshape([buckets, width])?;
        (self.values, self.keys) =
            (values.clone().reshape(self.values.shape().with(0, buckets))?, keys);
        let reserved = Key::all(&self.reserved)?;
        self.len = Key::all(&self.keys)?
            .chunks(width)
            .filter(|key| reserved.chunks(width).all(|reserved| reserved != *key))
            .count();
        Ok(())
    }
}
