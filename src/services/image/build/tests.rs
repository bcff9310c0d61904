//! The Dockerfile's parsers, against the shell, chmod and seeded inputs.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process};

use super::{
    chmod,
    dockerfile::Dockerfile,
    instruction::{Command, Instruction},
    patterns::Ignored,
    settings::Settings,
    words::{Expander, Variables},
};
use crate::fuzz::dice::Dice;

const SAMPLE: &str = r#"# syntax=docker/dockerfile:1
ARG BASE=scratch
FROM --platform=$BUILDPLATFORM ${BASE:-x} AS one
ENV A="x y" B='$z' C=${A%%y*}\ ${A//x/z}
LABEL old style "value"
RUN --mount=type=cache,target=/c --network=none echo a \
    # a comment
    && cat >f <<-'END' 3<< MORE
	text $A
	END
more
MORE
COPY --chown=1:2 --chmod=u+x <<EOF ["a"] /é/
${A:+b} \$
EOF
from one
EXPOSE 80 90-92/udp
HEALTHCHECK --interval=1m30s CMD ["true"]
ENTRYPOINT []
"#;

fn command(text: &str) -> Command {
    let mut file = Dockerfile::parse(&format!("FROM a\n{text}\nUSER next")).unwrap();
    assert_eq!(file.stages[0].steps.len(), 2, "{text}");
    match file.stages[0].steps.remove(0).instruction {
        Instruction::Run(run) => run.command,
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_a_heredoc_takes_the_lines_after_it() {
    for line in [
        "echo '<<A' \"<<B\" \\<<C",
        "echo $(( 1 << 2 )) $((1<<2))",
        "cat <<<word",
        "true # <<A",
        "echo \\\\",
    ] {
        assert_eq!(command(&format!("RUN {line}")), Command::Shell(line.into()));
    }
    for text in [
        "cat >f <<A\n# b \\\n\nA",
        "cat << 'A' && cat <<B|sort\na\nA\nb\nB",
        "<<A cat\na\nA",
    ] {
        assert_eq!(command(&format!("RUN {text}")), Command::Shell(text.into()));
    }
    assert_eq!(command("RUN <<-A\n\tb\n\tA"), Command::Shell("b\n".into()));
    assert_eq!(
        command("RUN <<A\n#!/b\nA"),
        Command::Script("#!/b\n".into())
    );
    assert_eq!(
        command("run a \\ \n\n # b\n c"),
        Command::Shell("a  c".into())
    );
}

#[test]
fn a_damaged_dockerfile_is_read_or_refused_at_one_of_its_lines() {
    Dockerfile::parse(SAMPLE).unwrap();
    let (mut dice, mut accepted, none) = (Dice::new(), 0, Variables::new());
    for _ in 0..1000 {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        (0..=dice.below(3)).for_each(|_| dice.mutate(&mut bytes, SAMPLE.as_bytes()));
        let text = String::from_utf8_lossy(&bytes);
        let file = match Dockerfile::parse(&text) {
            Ok(file) => file,
            Err(mistake) => {
                assert!((1..=text.lines().count()).contains(&mistake.line), "{text}");
                continue;
            }
        };
        let mut settings = Settings::new(().into(), file.escape);
        let mut steps = file.stages.iter().flat_map(|it| &it.steps);
        accepted +=
            usize::from(steps.all(|it| settings.apply(&it.instruction, &none, &none).is_ok()));
    }
    assert!((100..900).contains(&accepted), "{accepted}");
}

#[test]
fn a_line_means_the_same_wherever_it_is_broken() {
    let (mut dice, line) = (Dice::new(), r#"COPY --chown=${A:-b} "c d" é[f] /g/"#);
    let read = |line: &str| Dockerfile::parse(&format!("FROM a\n{line}")).unwrap();
    for _ in 0..200 {
        let breaks = ["", "", "", "\\\n", "\\ \t\n", "\\\n\n  # note \\\n"];
        let broken = line
            .split_inclusive(|_| true)
            .flat_map(|it| [it, dice.pick(&breaks)]);
        assert_eq!(read(&String::from_iter(broken)), read(line));
    }
}

#[test]
fn a_word_expands_as_in_bash() {
    fn word(dice: &mut Dice, depth: usize) -> String {
        let piece = |dice: &mut Dice| {
            let name = dice.pick(&["SET", "EMPTY", "UNSET"]);
            let pattern = dice.pick(&["a", "*.", ".*", "?", "[a-b]*", "c", "\\*"]);
            match dice.below(if depth < 2 { 7 } else { 6 }) {
                0 => dice
                    .pick(&["a", ".", "\\$", "\\ ", "\\\\", "\\\"", "''"])
                    .into(),
                1 => format!("${name}."),
                2 => format!("'${name} \\'"),
                3 => format!("\"${{{name}}} ' \\$ \\a\""),
                4 => format!("${{{name}{}{pattern}}}", dice.pick(&["#", "##", "%", "%%"])),
                5 => format!("${{{name}{}{pattern}/x}}", dice.pick(&["/", "//"])),
                _ => format!(
                    "${{{name}{}{}}}",
                    dice.pick(&["-", ":-", "+", ":+"]),
                    word(dice, depth + 1)
                ),
            }
        };
        (0..=dice.below(3)).map(|_| piece(dice)).collect()
    }
    let variables =
        Variables::from([("SET", "a.b*.a.c"), ("EMPTY", "")].map(|it| (it.0.into(), it.1.into())));
    let mut dice = Dice::new();
    let words = Vec::from_iter((0..400).map(|_| word(&mut dice, 0)));
    let script = String::from_iter(words.iter().map(|it| format!("x={it}; echo \"$x\"\n")));
    let mut bash = process::Command::new("bash");
    let printed = bash
        .args(["-c", &script])
        .envs(&variables)
        .output()
        .unwrap()
        .stdout;
    let printed = Vec::from_iter(str::from_utf8(&printed).unwrap().lines());
    assert_eq!(printed.len(), words.len());
    let expander = Expander {
        escape: '\\',
        variables: Some(&variables),
        room: &usize::MAX.into(),
    };
    for (word, expected) in words.iter().zip(printed) {
        assert_eq!(expander.word(word).unwrap(), expected, "{word}");
    }
}

#[test]
fn letters_change_a_mode_as_chmod_does() {
    let (mut dice, folder) = (Dice::new(), tempfile::tempdir().unwrap());
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    for _ in 0..60 {
        let mut clause = || {
            let rights = ["r", "wx", "X", "", "u", "g", "r-x", "s", "t"];
            [&["u", "go", "a", "o"][..], &["+", "-", "="], &rights]
                .map(|it| dice.pick(it))
                .concat()
        };
        let (text, mode) = ([clause(), clause()].join(","), dice.below(0o1000) as u32);
        fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        assert!(
            process::Command::new("chmod")
                .arg(&text)
                .arg(&file)
                .status()
                .unwrap()
                .success()
        );
        let expected = file.metadata().unwrap().permissions().mode() & 0o7777;
        assert_eq!(
            chmod::apply(&text, mode, false),
            Some(expected),
            "{text} on {mode:o}"
        );
    }
    for wrong in ["", "888", "17777", "u", "z+x", "u+é", "u+x,"] {
        assert_eq!(chmod::apply(wrong, 0, false), None, "{wrong}");
    }
}

#[test]
fn ignore_patterns_mean_what_they_do_in_docker() {
    for (patterns, ignored, kept) in [
        ("*.md", "a.md .md a.md/b", "b/a.md a.mdx"),
        ("**/*.md", "a.md b/c/a.md", "amd"),
        (" /a/./b/ \n# c", "a/b a/b/c", "a a/bc c"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("*\n!a/b\na/b/c?", "z a a/z a/b/cd", "a/b a/b/c"),
        ("[^a-c].+(\n\\*", "d.+( *", "a.+( d.+ z"),
    ] {
        let rules = Ignored::parse(patterns).unwrap();
        assert!(
            ignored.split(' ').all(|it| rules.has(it.as_ref())),
            "{patterns}"
        );
        assert!(
            !kept.split(' ').any(|it| rules.has(it.as_ref())),
            "{patterns}"
        );
    }
    assert_eq!(Ignored::parse("a\n[b").err().map(|it| it.line), Some(2));
}

#[test]
fn no_folder_is_passed_over_that_holds_something_to_keep() {
    let (mut dice, mut passed_over) = (Dice::new(), 0);
    let path = |dice: &mut Dice, names: &[&str]| {
        Vec::from_iter((0..=dice.below(3)).map(|_| dice.pick(names))).join("/")
    };
    for _ in 0..150 {
        let line = |_| {
            [
                dice.pick(&["", "!"]),
                &path(&mut dice, &["a", "b", "ab", "a*", "?", "**"]),
                "\n",
            ]
            .concat()
        };
        let patterns = String::from_iter((0..3).map(line));
        let rules = Ignored::parse(&patterns).unwrap();
        for _ in 0..30 {
            let [folder, below] = [(); 2].map(|()| path(&mut dice, &["a", "b", "ab"]));
            if rules.has_all_of(folder.as_ref()) {
                assert!(
                    rules.has(&Path::new(&folder).join(&below)),
                    "{patterns}{folder} {below}"
                );
                passed_over += 1;
            }
        }
    }
    assert!(passed_over > 100);
}
