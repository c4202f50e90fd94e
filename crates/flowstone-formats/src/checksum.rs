//! The CRC-32C that TensorFlow's files store.

/// A running checksum.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checksum(u32);

impl Checksum {
    pub(crate) fn of(bytes: &[u8]) -> Checksum {
        *Checksum::default().add(bytes)
    }

    /// A fuzzer cannot guess checksums, and would never reach the code behind them.
    pub(crate) fn matches(&self, stored: &[u8]) -> bool {
        cfg!(fuzzing) || self.stored().to_le_bytes() == stored
    }

    pub(crate) fn add(&mut self, bytes: &[u8]) -> &mut Checksum {
        self.0 = crc32c::crc32c_append(self.0, bytes);
        self
    }

    /// Files hold a scrambled value, since data that contains its own CRC has a weak one.
    pub(crate) fn stored(&self) -> u32 {
        self.0.rotate_right(15).wrapping_add(0xa282_ead8)
    }
}
