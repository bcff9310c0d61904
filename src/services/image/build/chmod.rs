//! The value of `--chmod`: a number, or chmod's letters.

/// The permissions that `text` gives an entry with `mode`. `None` if it can't be read.
pub(super) fn apply(text: &str, mut mode: u32, is_folder: bool) -> Option<u32> {
    if text.starts_with(|it: char| it.is_ascii_digit()) {
        return u32::from_str_radix(text, 8).ok().filter(|&it| it <= 0o7777);
    }
    for clause in text.split(',') {
        let (letters, mut rest) = clause.split_at(clause.find(SIGNS)?);
        let who = |letter| match letter {
            'u' => Some(0o4700),
            'g' => Some(0o2070),
            'o' => Some(0o1007),
            'a' => Some(0o7777),
            _ => None,
        };
        let who = if letters.is_empty() {
            0o7777
        } else {
            union(letters, who)?
        };
        while let Some((sign, after)) = rest.split_at_checked(1) {
            let letters;
            (letters, rest) = after.split_at(after.find(SIGNS).unwrap_or(after.len()));
            let right = |letter| match letter {
                'r' => Some(0o444),
                'w' => Some(0o222),
                'X' if !is_folder && mode & 0o111 == 0 => Some(0),
                'x' | 'X' => Some(0o111),
                's' => Some(0o6000),
                't' => Some(0o1000),
                'u' => Some((mode >> 6 & 7) * 0o111),
                'g' => Some((mode >> 3 & 7) * 0o111),
                'o' => Some((mode & 7) * 0o111),
                _ => None,
            };
            let rights = union(letters, right)? & who;
            mode = match sign {
                "+" => mode | rights,
                "-" => mode & !rights,
                _ => mode & !who | rights,
            };
        }
    }
    Some(mode)
}

const SIGNS: [char; 3] = ['+', '-', '='];

fn union(letters: &str, bits: impl Fn(char) -> Option<u32>) -> Option<u32> {
    letters
        .chars()
        .try_fold(0, |all, letter| Some(all | bits(letter)?))
}
