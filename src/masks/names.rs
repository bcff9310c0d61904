//! What a name says about a file.
//! `docs/reference/masks.md` has the same lists, and a test compares them.

use launch::{holds, is_among};

/// Each also stands for the names that go on with `.`, `-`, `_` or `~`.
const DOTENV: &str = ".env .envrc .flaskenv .dev.vars";

/// A word that makes such a file an example.
const EXAMPLES: &str = "example examples sample template tmpl tpl dist defaults schema";

pub(super) const CREDENTIALS: &str = ".dockercfg .git-credentials .my.cnf .netrc .pgpass .pypirc \
    .s3cfg .secrets .vault-token .vault_pass credentials.json id_dsa id_ecdsa id_ed25519 id_rsa \
    kubeconfig master.key secrets.json secrets.toml secrets.yaml secrets.yml service-account.json";

/// Every file in these is a secret.
pub(super) const CREDENTIAL_FOLDERS: &str = ".aws .azure .gnupg .kube .secrets .ssh";

/// Projects have these with plain settings too, so their contents decide.
pub(super) const SETTINGS: &str = ".npmrc .yarnrc .yarnrc.yml";

/// The endings of files that may hold a private key as text.
const KEY_ENDINGS: &str = "asc key p8 pem pkcs8 ppk priv private rsa";

const KEY_STORE_ENDINGS: &str = "jks kdbx keystore p12 pfx";

/// With one of these in its name, a `.json` or `.txt` file or one with no ending is read.
const KEY_WORDS: &str = "account adminsdk cred id_ key priv rsa secret";

/// Keys in these folders stay open.
pub(super) const TESTS: &str = "__tests__ spec test tests";

/// All in these folders stays open.
pub(super) const TEST_DATA: &str = "__fixtures__ fixtures test-data test_data testdata";

pub(super) const DEPENDENCIES: &str = ".cache .cargo .gradle .m2 .mypy_cache .nox .npm .nvm \
    .pnpm-store .pyenv .pytest_cache .ruff_cache .rustup .tox .venv .yarn Pods __pycache__ _deps \
    bower_components dist-packages node_modules site-packages";

/// What is tried by name in a folder that can't be listed whole.
pub(super) const USUAL_DOTENV: &str = ".env .envrc .env.local .env.dev .env.development \
    .env.development.local .env.test .env.test.local .env.staging .env.prod .env.production \
    .env.production.local .env.keys .envrc.local";

/// Below a home folder, by reason.
pub(super) const IN_HOME: [(&str, &str); 6] = [
    (
        "keys and passwords",
        ".ssh .gnupg .netrc .git-credentials .config/git/credentials .pgpass .my.cnf .pki \
         .password-store .local/share/keyrings .local/share/kwalletd .config/sops .config/op \
         .config/1Password .config/Bitwarden .vault-token .Xauthority",
    ),
    (
        "cloud credentials",
        ".aws .azure .boto .s3cfg .oci .kube .docker .dockercfg .config/containers/auth.json \
         .config/gcloud .config/doctl .config/hcloud .config/rclone .config/.wrangler .fly \
         .terraformrc .terraform.d/credentials.tfrc.json .pulumi/credentials.json .databrickscfg",
    ),
    (
        "access tokens",
        ".config/gh .config/hub .config/glab-cli .config/github-copilot .claude.json \
         .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .kaggle \
         .huggingface/token .cache/huggingface/token .cache/huggingface/stored_tokens",
    ),
    (
        "package registry tokens",
        ".npmrc .yarnrc .yarnrc.yml .pypirc .config/pypoetry/auth.toml .cargo/credentials \
         .cargo/credentials.toml .gem/credentials .local/share/gem/credentials .m2/settings.xml \
         .gradle/gradle.properties .config/composer/auth.json .composer/auth.json \
         .nuget/NuGet/NuGet.Config",
    ),
    (
        "a browser or mail profile",
        ".mozilla .thunderbird .config/mozilla .config/google-chrome .config/chromium \
         .config/BraveSoftware .config/microsoft-edge .config/vivaldi .config/opera \
         snap/firefox snap/chromium .var/app",
    ),
    (
        "command history",
        ".bash_history .zsh_history .histfile .local/share/fish/fish_history .local/share/atuin \
         .python_history .node_repl_history .psql_history .mysql_history .sqlite_history",
    ),
];

/// Ends the name of a file that hutch has put out of use.
pub(crate) const SET_ASIDE: &str = ".hutch-set-aside";

pub(super) const ENVIRONMENT: &str = "an environment file";
pub(super) const TERRAFORM: &str = "Terraform's state";

/// What a file may be, going by its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspect {
    Secret(&'static str),
    KeyStore,
    /// A secret if it holds a private key.
    Key,
    /// A secret if it starts as a private key does. Its name gives no sign.
    Unmarked,
    /// A secret if it holds a login.
    Settings,
}

pub(super) fn is_example(name: &[u8]) -> bool {
    let mut words = name.split(|byte| b".-_".contains(byte));
    words.any(|word| is_among(EXAMPLES, word))
}

fn is_dotenv(name: &[u8]) -> bool {
    // Emacs saves a copy under such a name.
    let name = name.strip_prefix(b"#").unwrap_or(name);
    let goes_on = |stem: &str| {
        let rest = name.strip_prefix(stem.as_bytes());
        rest.is_some_and(|rest| rest.first().is_none_or(|next| b".-_~#".contains(next)))
    };
    // Go's own installation has one.
    (name.ends_with(b".env") && name != b"go.env")
        || (name.starts_with(b".") && DOTENV.split(' ').any(goes_on))
}

/// Google Cloud names a key after its project and twelve hexadecimal digits.
fn is_cloud_key(stem: &[u8]) -> bool {
    matches!(stem.last_chunk::<13>(), Some([b'-', id @ ..]) if id.iter().all(u8::is_ascii_hexdigit))
}

/// Folders of data hold such files by the thousand, so this reads the name once.
pub(super) fn may_name_key(stem: &[u8]) -> bool {
    const STARTS: [bool; 256] = {
        let (mut starts, words, mut at) = ([false; 256], KEY_WORDS.as_bytes(), 0);
        while at < words.len() {
            starts[words[at] as usize] |= at == 0 || words[at - 1] == b' ';
            at += 1;
        }
        starts
    };
    let is_at = |at: usize, word: &[u8]| {
        (stem.get(at..at + word.len())).is_some_and(|it| it.eq_ignore_ascii_case(word))
    };
    let mut starts = (0..stem.len()).filter(|&at| STARTS[stem[at].to_ascii_lowercase() as usize]);
    let words = || KEY_WORDS.as_bytes().split(|&it| it == b' ');
    is_cloud_key(stem) || starts.any(|at| words().any(|word| is_at(at, word)))
}

/// Whether a file with this ending calls for no look, unless it starts with a dot or a `#`. The
/// search asks this once for each ending, and so passes over most files at once.
pub(super) fn is_plain_ending(ending: &[u8]) -> bool {
    let named = CREDENTIALS.split(' ').chain(crate::autorun::first_names());
    let mut endings = named.flat_map(|name| name.rsplit('.').next());
    let lists = [
        KEY_ENDINGS,
        KEY_STORE_ENDINGS,
        "backup env json tfstate txt",
        &SET_ASIDE[1..],
    ];
    !(ending.is_empty()
        || lists.iter().any(|list| is_among(list, ending))
        || endings.any(|it| it.as_bytes().eq_ignore_ascii_case(ending)))
}

pub(super) fn suspect(name: &[u8]) -> Option<Suspect> {
    let dot = name.iter().rposition(|&it| it == b'.').filter(|&at| at > 0);
    let (stem, ending) = dot.map_or((name, &[][..]), |at| (&name[..at], &name[at + 1..]));
    let is_set_aside = name.ends_with(SET_ASIDE.as_bytes());
    let suspect = if is_set_aside && (name.starts_with(b"config") || holds(name, ".secret.")) {
        // What hutch took out of git's config may hold a login. The other is a secret that it
        // moved.
        Suspect::Secret("credentials")
    } else if is_dotenv(name) {
        (!is_example(name)).then_some(Suspect::Secret(ENVIRONMENT))?
    } else if is_among(CREDENTIALS, name) {
        Suspect::Secret("credentials")
    } else if ending == b"tfstate" || (ending == b"backup" && holds(stem, ".tfstate")) {
        Suspect::Secret(TERRAFORM)
    } else if is_among(SETTINGS, name) {
        Suspect::Settings
    } else if is_among(KEY_STORE_ENDINGS, ending) && stem != b"debug" {
        Suspect::KeyStore
    } else if is_among(KEY_ENDINGS, ending)
        || (matches!(ending, b"" | b"json" | b"txt") && may_name_key(stem))
    {
        Suspect::Key
    } else {
        ending.is_empty().then_some(Suspect::Unmarked)?
    };
    Some(suspect)
}

/// Whether the name alone says so.
#[cfg(feature = "services")]
pub(crate) fn is_secret(name: &[u8], is_folder: bool) -> bool {
    match is_folder {
        true => is_among(CREDENTIAL_FOLDERS, name),
        false => matches!(suspect(name), Some(Suspect::Secret(_) | Suspect::KeyStore)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::autorun;

    #[test]
    fn no_name_that_calls_for_a_look_has_a_plain_ending() {
        let names = "a.env a.pem a.p12 a.tfstate a.tfstate.backup key.txt secrets.yml opencode.JSONC \
            config.hutch-set-aside mise.toml";
        for name in names.split(' ') {
            assert!(
                !is_plain_ending(name.rsplit('.').next().unwrap().as_bytes()),
                "{name}"
            );
        }
        assert!(is_plain_ending(b"py"));
        // The search passes over a `.json` or `.txt` file whose name has no such word.
        let stems = CREDENTIALS
            .split(' ')
            .flat_map(|it| it.strip_suffix(".json"));
        assert!(
            stems
                .chain(["My_RSA"])
                .all(|it| may_name_key(it.as_bytes()))
        );
        assert!(!may_name_key(b"package"));
    }

    #[test]
    fn the_manual_lists_the_same_names() {
        let rows = include_str!("../../docs/reference/masks.md").lines();
        let cells = rows.filter_map(|row| row.strip_suffix("` |")?.rsplit_once("| `"));
        let listed: Vec<BTreeSet<_>> = cells.map(|it| it.1.split("` `").collect()).collect();
        let anywhere = [
            DOTENV,
            CREDENTIALS,
            CREDENTIAL_FOLDERS,
            SETTINGS,
            KEY_ENDINGS,
            KEY_WORDS,
            KEY_STORE_ENDINGS,
            EXAMPLES,
            TESTS,
            TEST_DATA,
            DEPENDENCIES,
        ];
        let by_reason = [&IN_HOME[..], &autorun::ANYWHERE, &autorun::IN_HOME].concat();
        let lists = anywhere.into_iter().chain(by_reason.iter().map(|it| it.1));
        let known: Vec<BTreeSet<_>> = lists.map(|names| names.split(' ').collect()).collect();
        assert_eq!(listed, known);
    }
}
