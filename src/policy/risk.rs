//! How much harm a request could do, judged by its words alone. `docs/reference/approvals.md`
//! holds the same table, and a test compares the two.

use std::net::IpAddr;

use serde::Serialize;

use super::Action;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Risk {
    Low,
    Medium,
    High,
}

/// Each also stands for the names that go on with a dot.
const SECRET_NAMES: &str = ".aws .azure .docker .env .git-credentials .gnupg .kube .netrc .npmrc \
    .pgpass .pypirc .ssh credentials id_ecdsa id_ed25519 id_rsa secrets";
const SECRET_ENDINGS: &str = ".key .p12 .pem .pfx";
/// What a shell, an editor, git or CI runs without being asked.
const RUN_BY_HOST: &str = ".bashrc .envrc .git .github .gitlab-ci.yml .husky .profile .vscode \
    .zshrc";
const SYSTEM_FOLDERS: &str = "/bin /boot /dev /etc /lib /proc /run /sbin /sys /usr";
const HOME_FOLDERS: &str = "/home /root";
const WEB_PORTS: &str = "80 443";
const READING_METHODS: &str = "GET HEAD OPTIONS";
const RISKY_PROGRAMS: &str = "apt apt-get chmod chown curl dd docker kubectl nc npm npx pip pip3 \
    rm rsync scp shred ssh su sudo wget";
const READING_PROGRAMS: &str = "cat cmp cut date diff du echo false grep head id ls pwd stat tail \
    true uname wc";
const RISKY_CODE: &str = "ctypes eval exec httpx pip popen requests rmtree socket subprocess \
    system unlink urllib";

pub(super) fn of(action: &Action) -> Risk {
    let (is_high, is_low) = match action {
        Action::ReadFile { path } => (is_secret(path), true),
        Action::Grant { path, .. } => (is_secret(path) || is_run(path) || is_broad(path), false),
        Action::ApplyChange { path } => (is_secret(path) || is_run(path), false),
        Action::Connect { host, port } => {
            let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            let is_web = lists(WEB_PORTS, &port.to_string());
            (is_address || host == "localhost" || !is_web, false)
        }
        Action::HttpRequest { method, .. } => (method == "DELETE", lists(READING_METHODS, method)),
        Action::RunCommand { argv, .. } => (
            (argv.iter()).any(|argument| mentions(RISKY_PROGRAMS, argument, "-_.")),
            (argv.first()).is_some_and(|program| lists(READING_PROGRAMS, program)),
        ),
        Action::RunCode { code } => (mentions(RISKY_CODE, code, "_") || has_shell(code), false),
    };
    match (is_high, is_low) {
        (true, _) => Risk::High,
        (false, true) => Risk::Low,
        (false, false) => Risk::Medium,
    }
}

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// A word is made of letters, digits and the `joiners`.
fn mentions(list: &str, text: &str, joiners: &str) -> bool {
    let listed: Vec<_> = list.split(' ').collect();
    text.split(|it: char| !it.is_alphanumeric() && !joiners.contains(it))
        .any(|word| !word.is_empty() && listed.contains(&word))
}

/// Whether a cell has `!command`, `name = !command`, `%%bash` or `%%sh`.
fn has_shell(code: &str) -> bool {
    let is_escape = |text: &str| text.starts_with('!') && !text.starts_with("!=");
    let is_in_name = |it: char| it.is_alphanumeric() || "_.".contains(it);
    code.split(['\n', '\r']).map(str::trim_start).any(|line| {
        let assigned = (line.trim_start_matches(is_in_name).trim_start()).strip_prefix('=');
        is_escape(assigned.map_or(line, str::trim_start))
            || line.starts_with("%%bash")
            || line.starts_with("%%sh")
    })
}

/// Whether `text` is one of the list, or goes on from one with `separator`.
fn extends(list: &str, text: &str, separator: char) -> bool {
    list.split(' ')
        .filter_map(|start| text.strip_prefix(start))
        .any(|rest| rest.is_empty() || rest.starts_with(separator))
}

fn is_secret(path: &str) -> bool {
    path.split('/').any(|name| extends(SECRET_NAMES, name, '.'))
        || SECRET_ENDINGS.split(' ').any(|end| path.ends_with(end))
}

fn is_run(path: &str) -> bool {
    path.split('/').any(|name| lists(RUN_BY_HOST, name))
}

fn is_broad(path: &str) -> bool {
    let is_home = (path.strip_prefix("/home/")).is_some_and(|user| !user.contains('/'));
    path == "/" || is_home || lists(HOME_FOLDERS, path) || extends(SYSTEM_FOLDERS, path, '/')
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANUAL: &str = include_str!("../../docs/reference/approvals.md");

    /// The rows of the table under `header`, without the header's own two.
    fn table(header: &str) -> impl Iterator<Item = &'static str> {
        let rows = MANUAL
            .lines()
            .skip_while(move |row| !row.starts_with(header));
        rows.skip(2).take_while(|row| row.starts_with('|'))
    }

    fn quoted(text: &str) -> Vec<&str> {
        text.split('`').skip(1).step_by(2).collect()
    }

    #[test]
    fn the_manual_lists_the_same_words() {
        let listed: Vec<_> = table("| List |").map(|row| quoted(row).join(" ")).collect();
        let used = [
            SECRET_NAMES,
            SECRET_ENDINGS,
            RUN_BY_HOST,
            SYSTEM_FOLDERS,
            HOME_FOLDERS,
            WEB_PORTS,
            READING_METHODS,
            RISKY_PROGRAMS,
            READING_PROGRAMS,
            RISKY_CODE,
        ];
        assert_eq!(listed, used);
    }

    #[test]
    fn the_manuals_examples_have_the_risk_of_their_row() {
        let mut seen = 0;
        for row in table("| Action | Risk |") {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            for example in quoted(cells[4]) {
                let (path, code) = (example.into(), example.into());
                let action = match quoted(cells[1])[0] {
                    "read_file" => Action::ReadFile { path },
                    "apply_change" => Action::ApplyChange { path },
                    "grant" => Action::Grant {
                        path,
                        access: "rw".into(),
                    },
                    "connect" => {
                        let (host, port) = example.rsplit_once(':').unwrap();
                        let (host, port) = (host.into(), port.parse().unwrap());
                        Action::Connect { host, port }
                    }
                    "http_request" => Action::HttpRequest {
                        host: "example.com".into(),
                        port: 443,
                        method: example.into(),
                        path: "/".into(),
                    },
                    "run_command" => Action::RunCommand {
                        argv: example.splitn(3, ' ').map(Into::into).collect(),
                        user: None,
                    },
                    _ => Action::RunCode { code },
                };
                assert_eq!(serde_json::json!(of(&action)), cells[2], "{example}");
                seen += 1;
            }
        }
        assert!(seen >= 13);
    }
}
