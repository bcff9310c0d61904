//! Reads `WWW-Authenticate`, in which a registry says how to log in (RFC 9110, section 11.6.1).

#[derive(Debug, PartialEq)]
pub(super) struct Challenge {
    scheme: String,
    parameters: Vec<(String, String)>,
}

impl Challenge {
    /// The challenges of one header. What makes no sense is passed over.
    pub(super) fn all_in(header: &str) -> Vec<Self> {
        let (mut found, mut rest) = (Vec::<Self>::new(), header);
        loop {
            rest = rest.trim_start_matches([' ', '\t', ',']);
            if rest.is_empty() {
                return found;
            }
            let (word, after) =
                rest.split_at(rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len()));
            let word = word.to_ascii_lowercase();
            if let Some(after) = after.trim_ascii_start().strip_prefix('=') {
                let text;
                (text, rest) = value(after.trim_ascii_start());
                if let Some(challenge) = found.last_mut() {
                    challenge.parameters.push((word, text));
                }
            } else {
                found.push(Self {
                    scheme: word,
                    parameters: Vec::new(),
                });
                rest = after;
            }
        }
    }

    pub(super) fn is(&self, scheme: &str) -> bool {
        self.scheme == scheme
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.parameters.iter().find(|(own, _)| own == name)?;
        Some(value)
    }
}

/// The value that `text` starts with, and what follows it.
fn value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find([' ', '\t', ',']).unwrap_or(text.len()));
        return (value.into(), rest);
    };
    let (mut value, mut letters) = (String::new(), quoted.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '"' => break,
            '\\' => value.extend(letters.next()),
            _ => value.push(letter),
        }
    }
    (value, letters.as_str())
}

#[cfg(test)]
mod tests {
    use super::Challenge;
    use crate::fuzz::dice::Dice;

    #[test]
    fn a_header_may_offer_several_ways_to_log_in() {
        let header = r#"Negotiate YQ==, Basic realm=a, BEARER Realm = "https://a/t?b=c",scope="r:a:pull,push""#;
        let all = Challenge::all_in(header);
        assert!(all[1].is("basic") && all[2].is("bearer"));
        assert_eq!(all[2].get("realm"), Some("https://a/t?b=c"));
        assert_eq!(all[2].get("scope"), Some("r:a:pull,push"));
        assert_eq!(all[2].get("service"), None);
    }

    #[test]
    fn challenges_read_back_as_they_are_written_and_no_header_panics() {
        let mut dice = Dice::new();
        for _ in 0..5000 {
            let (mut header, mut written) = (String::new(), Vec::new());
            for _ in 0..dice.below(3) {
                let scheme = dice.pick(&["basic", "bearer"]).to_owned();
                header += &format!("{scheme} ");
                let mut parameters = Vec::new();
                for _ in 0..dice.below(4) {
                    let name = dice.pick(&["realm", "scope"]).to_owned();
                    let value = String::from_utf8(dice.text(b"a\"\\,= ", 8)).unwrap();
                    header += &format!("{name}={value:?}{}", dice.pick(&[",", " , "]));
                    parameters.push((name, value));
                }
                header.push(',');
                written.push(Challenge { scheme, parameters });
            }
            assert_eq!(Challenge::all_in(&header), written, "{header}");
            let bytes = dice.corrupt(header.as_bytes());
            let read = Challenge::all_in(&String::from_utf8_lossy(&bytes));
            assert!(read.len() <= bytes.len());
        }
    }
}
