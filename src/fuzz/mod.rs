//! One function for each parser, which takes any bytes and panics if a promise is broken. The
//! targets in `fuzz/` call them, and so do the seeded tests below. No other build has them.

pub(crate) mod config;
pub(crate) mod profile;

pub use self::{config::config, profile::profile};
use crate::{
    cli::fuzz::options,
    control::fuzz::control,
    events::log::fuzz::audit,
    net::fuzz::{dns, greeting},
};

#[cfg(test)]
mod tests {
    use std::{fs, panic, path::Path};

    /// Xorshift, so that every run tries the same inputs.
    struct Dice(u64);

    impl Dice {
        fn below(&mut self, end: usize) -> usize {
            self.0 ^= self.0 << 13;
            self.0 ^= self.0 >> 7;
            self.0 ^= self.0 << 17;
            self.0 as usize % end
        }

        fn mutate(&mut self, bytes: &mut Vec<u8>, donor: &[u8]) {
            const TELLING: &[u8] = b"\0\x01\x1b\xff\r\n \"\\.:/*-09";
            let start = self.below(bytes.len() + 1);
            let (length, patch) = match self.below(5) {
                0 => (1, vec![self.below(256) as u8]),
                1 => (self.below(2), vec![TELLING[self.below(TELLING.len())]]),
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

    fn try_mutants(target: &str, check: fn(&[u8]) -> bool, rounds: usize) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/samples");
        let files = fs::read_dir(folder.join(target)).unwrap();
        let mut samples = Vec::from_iter(files.map(|it| fs::read(it.unwrap().path()).unwrap()));
        samples.sort();
        for sample in &samples {
            assert!(check(sample), "refused: {}", sample.escape_ascii());
        }
        let (mut dice, mut accepted) = (Dice(0x9e37_79b9_7f4a_7c15), 0);
        for _ in 0..rounds {
            let mut bytes = samples[dice.below(samples.len())].clone();
            for _ in 0..=dice.below(2) {
                let donor = &samples[dice.below(samples.len())];
                dice.mutate(&mut bytes, donor);
            }
            let Ok(is_accepted) = panic::catch_unwind(|| check(&bytes)) else {
                panic!("the input was {}", bytes.escape_ascii());
            };
            accepted += usize::from(is_accepted);
        }
        assert!((1..rounds).contains(&accepted), "{accepted} of {rounds}");
    }

    #[test]
    fn a_run_line_means_the_same_to_a_parser_with_only_its_flags() {
        try_mutants("options", crate::cli::fuzz::options, 500);
    }

    #[test]
    fn a_config_reads_back_as_it_is_logged() {
        try_mutants("config", super::config, 3000);
    }

    #[test]
    fn a_profile_compiles_to_what_its_rules_say() {
        try_mutants("profile", super::profile, 300);
    }

    #[test]
    fn a_request_reads_back_as_it_is_sent() {
        try_mutants("control", crate::control::fuzz::control, 5000);
    }

    #[test]
    fn a_dns_query_gets_a_tame_name_and_a_matching_answer() {
        try_mutants("dns", crate::net::fuzz::dns, 10_000);
    }

    #[test]
    fn a_greeting_gets_one_verdict_and_hides_no_host() {
        try_mutants("greeting", crate::net::fuzz::greeting, 2000);
    }

    #[test]
    fn a_log_is_safe_to_show_and_intact_only_if_sealed() {
        try_mutants("audit", crate::events::log::fuzz::audit, 200);
    }
}
