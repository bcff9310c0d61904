//! The refusals and warnings that the user should hear of. Each line counts once, and few are kept.

const MOST_LINES: usize = 20;
const LONGEST_LINE: usize = 800;
const TOO_MANY: &str = "further refusals are not shown";

#[derive(Default)]
pub(crate) struct Notes {
    all: Vec<String>,
    fresh: Vec<String>,
    echoed: usize,
    /// What stands for the lines that are left out, if not `TOO_MANY`.
    pub(crate) too_many: Option<&'static str>,
}

impl Notes {
    /// Whether there is something new to echo. A flood of refusals leaves room for a `vital` line.
    pub(crate) fn add(&mut self, line: &str, is_vital: bool) -> bool {
        let room = MOST_LINES * if is_vital { 2 } else { 1 };
        let too_many = self.too_many.unwrap_or(TOO_MANY);
        let line = &line[..line.floor_char_boundary(LONGEST_LINE)];
        for lines in [&mut self.all, &mut self.fresh] {
            let has = |line: &str| lines.iter().any(|known| known == line);
            let fits = lines.len() < room || has(line);
            let line = if fits { line } else { too_many };
            if !has(line) {
                lines.push(line.into());
            }
        }
        self.echoed < self.all.len()
    }

    pub(crate) fn take_fresh(&mut self) -> Vec<String> {
        std::mem::take(&mut self.fresh)
    }

    pub(crate) fn next_to_echo(&mut self) -> Option<String> {
        let line = self.all.get(self.echoed).cloned();
        line.inspect(|_| self.echoed += 1)
    }

    /// The lines that were echoed, and the others. None is left.
    pub(crate) fn finish(&mut self) -> (Vec<String>, Vec<String>) {
        let mut notes = std::mem::take(self);
        let others = notes.all.split_off(notes.echoed);
        (notes.all, others)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_bounded_and_does_not_hide_a_rejected_policy() {
        let mut notes = Notes::default();
        for number in 0..1000 {
            notes.add(&format!("refused {}", number / 2), false);
        }
        notes.add("rejected", true);
        assert_eq!(notes.next_to_echo().unwrap(), "refused 0");
        let (echoed, others) = notes.finish();
        assert_eq!((echoed.len(), &*others[0]), (1, "refused 1"));
        assert_eq!(others[MOST_LINES - 1..], [TOO_MANY, "rejected"]);
    }
}
