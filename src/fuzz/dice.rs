//! Seeded inputs for the unit tests.

/// Xorshift, so that every run tries the same inputs.
pub(crate) struct Dice(u64);

impl Dice {
    pub(crate) fn new() -> Self {
        Self(0x9e37_79b9_7f4a_7c15)
    }

    pub(crate) fn below(&mut self, end: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 8) as usize % end
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Fewer than `end` bytes from `letters`.
    pub(crate) fn text(&mut self, letters: &[u8], end: usize) -> Vec<u8> {
        (0..self.below(end)).map(|_| self.pick(letters)).collect()
    }

    pub(crate) fn corrupt(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..=self.below(3) {
            let at = self.below(bytes.len() + 1);
            let (length, patch) = match self.below(8) {
                0 => (bytes.len(), Vec::new()),
                1 => (self.below(8), self.text(b"\0\x01\x7f\x80\xff", 8)),
                2 => (12, vec![0xff; 12]),
                _ => (1, vec![self.below(256) as u8]),
            };
            bytes.splice(at..bytes.len().min(at + length), patch);
        }
        bytes
    }

    /// One small change, which may take a piece of `donor`.
    pub(crate) fn mutate(&mut self, bytes: &mut Vec<u8>, donor: &[u8]) {
        const TELLING: &[u8] = b"\0\x01\x1b\xff\r\n \"\\.:/*-09";
        let start = self.below(bytes.len() + 1);
        let (length, patch) = match self.below(5) {
            0 => (1, vec![self.below(256) as u8]),
            1 => (self.below(2), vec![self.pick(TELLING)]),
            2 => (self.below(8), Vec::new()),
            3 => (0, vec![b'9'; self.below(24)]),
            _ => {
                let piece = donor[self.below(donor.len())..].iter().take(self.below(32));
                (self.below(8), piece.copied().collect())
            }
        };
        bytes.splice(start..bytes.len().min(start + length), patch);
    }
}
