//! One function for each parser, which takes any bytes and panics if a promise is broken. The
//! targets in `fuzz/` call them, and so do the seeded tests below. No other build has them.

mod config;
#[cfg(test)]
pub(crate) mod dice;
mod profile;

pub use self::{config::config, profile::profile};
#[cfg(feature = "services")]
pub use crate::services::image::fuzz::layer;
pub use crate::{
    cli::fuzz::options,
    control::fuzz::{control, frames},
    events::log::fuzz::audit,
    net::fuzz::{dns, greeting},
};

#[cfg(test)]
mod tests {
    use std::{fs, panic, path::Path};

    use super::dice::Dice;

    fn try_mutants(target: &str, check: fn(&[u8]) -> bool, rounds: usize) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/samples");
        let files = fs::read_dir(folder.join(target)).unwrap();
        let mut samples = Vec::from_iter(files.map(|it| fs::read(it.unwrap().path()).unwrap()));
        samples.sort();
        for sample in &samples {
            assert!(check(sample), "refused: {}", sample.escape_ascii());
        }
        let (mut dice, mut accepted) = (Dice::new(), 0);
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
        try_mutants("options", super::options, 500);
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
        try_mutants("control", super::control, 5000);
    }

    #[test]
    fn a_stream_means_the_same_in_any_pieces_and_a_file_call_gets_tame_answers() {
        try_mutants("frames", super::frames, 3000);
    }

    #[test]
    fn a_dns_query_gets_a_tame_name_and_a_matching_answer() {
        try_mutants("dns", super::dns, 10_000);
    }

    #[test]
    fn a_greeting_gets_one_verdict_and_hides_no_host() {
        try_mutants("greeting", super::greeting, 2000);
    }

    #[test]
    #[cfg(feature = "services")]
    fn a_layer_stays_in_its_root_and_is_the_same_when_packed_and_unpacked_again() {
        try_mutants("layer", super::layer, 700);
    }

    #[test]
    fn a_log_is_safe_to_show_and_intact_only_if_sealed() {
        try_mutants("audit", super::audit, 200);
    }
}
