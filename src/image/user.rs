//! Who a command in an image is, by the image's `/etc/passwd` and `/etc/group` and by Docker's rules.

/// The highest id that exists inside.
const MAX_ID: u32 = 65535;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    /// `None` for a uid that has no entry.
    pub(crate) name: Option<String>,
    pub(crate) home: String,
}

/// The name, the id and the remaining fields of each line that has those.
fn entries(table: &str) -> impl Iterator<Item = (&str, u32, std::str::Split<'_, char>)> {
    table.lines().filter_map(|line| {
        let mut fields = line.trim_ascii().split(':');
        let name = fields.next().filter(|it| !it.starts_with('#'))?;
        Some((name, fields.nth(1)?.parse().ok()?, fields))
    })
}

impl User {
    /// `asked` is `NAME_OR_UID[:GROUP]`. The error says what is wrong with it.
    pub(crate) fn find(asked: &str, passwd: &str, group: &str) -> Result<Self, String> {
        let (name, group_name) = asked.split_once(':').unwrap_or((asked, ""));
        let name = if name.is_empty() { "0" } else { name };
        let number = name.parse().ok();
        let entry = entries(passwd).find_map(|(known, uid, mut rest)| {
            let gid = rest.next()?.parse().ok()?;
            let is_it = number.map_or(known == name, |number| number == uid);
            is_it.then(|| (uid, gid, Some(known), rest.nth(1).unwrap_or("")))
        });
        // root exists even where no file says so.
        let unlisted = number.or((name == "root").then_some(0));
        let (uid, mut gid, name, home) = (entry.or(unlisted.map(|uid| (uid, 0, None, ""))))
            .ok_or("its /etc/passwd has no such user; name one that it has, or give a uid")?;
        let mut groups = Vec::new();
        if group_name.is_empty() {
            for (_, id, mut rest) in entries(group) {
                let mut members = rest.next().unwrap_or("").split(',');
                if id != gid && members.any(|it| Some(it) == name) {
                    groups.push(id);
                }
            }
        } else {
            let named = || Some(entries(group).find(|it| it.0 == group_name)?.1);
            gid = (group_name.parse().ok().or_else(named))
                .or((group_name == "root").then_some(0))
                .ok_or("its /etc/group has no such group; name one that it has, or give a gid")?;
        }
        groups.insert(0, gid);
        if let Some(id) = groups.iter().chain([&uid]).find(|it| **it > MAX_ID) {
            return Err(format!(
                "it takes the id {id}, and a sandbox has 0 to {MAX_ID}; choose another"
            ));
        }
        let is_usable = |it: &&str| !it.is_empty() && !it.contains('\0');
        Ok(Self {
            uid,
            gid,
            groups,
            name: name
                .filter(is_usable)
                .or((uid == 0).then_some("root"))
                .map(Into::into),
            home: Some(home).filter(is_usable).unwrap_or("/").into(),
        })
    }

    pub(crate) fn is_root(&self) -> bool {
        (self.uid, self.gid) == (0, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tables of good lines among broken ones, which must change nothing.
    #[test]
    fn a_user_is_the_first_good_line_that_names_it() {
        let noise = [
            "",
            "#u1:x:9:9::/no:",
            "u1",
            "u1:x",
            "u1:x:-1:2",
            "u1:x:z:z:z",
            ":::",
            "\0",
        ];
        for seed in 0..2000u64 {
            let mut state = seed;
            let mut pick = |below: u32| {
                state = state
                    .wrapping_mul(6364136223846793005)
                    .wrapping_add(1442695040888963407);
                (state >> 33) as u32 % below
            };
            let (mut passwd, mut group) = (String::new(), String::new());
            let rows = Vec::from_iter((0..pick(6)).map(|_| [pick(4), pick(4), pick(4), pick(4)]));
            for [name, id, gid, member] in &rows {
                let (junk, end) = (noise[pick(8) as usize], ["\n", "\r\n"][pick(2) as usize]);
                passwd += &format!("{junk}{end}u{name}:x:{id}:{gid}:a,b:/home/{name}:/bin/sh{end}");
                group += &format!("{junk}{end}g{name}:x:{id}:other,u{member}{end}");
            }
            let wanted = pick(4);
            let expected = rows
                .iter()
                .find(|it| it[0] == wanted)
                .map(|&[_, uid, gid, _]| {
                    let others = rows.iter().filter(|it| it[3] == wanted && it[1] != gid);
                    User {
                        uid,
                        gid,
                        groups: [gid].into_iter().chain(others.map(|it| it[1])).collect(),
                        name: Some(format!("u{wanted}")),
                        home: format!("/home/{wanted}"),
                    }
                });
            let found = User::find(&format!("u{wanted}"), &passwd, &group);
            assert_eq!(found.ok(), expected, "seed {seed}");
            let by_number = User::find(&format!("{wanted}:7"), &passwd, &group).unwrap();
            assert_eq!(
                (by_number.uid, by_number.groups),
                (wanted, vec![7]),
                "seed {seed}"
            );
        }
    }
}
