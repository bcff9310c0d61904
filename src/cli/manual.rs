//! Shell completions and the manual page. Both come from the parser, so they can't go stale.

use std::io;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use launch::{Cannot, Result};

use super::{Cli, print};

pub(super) fn completions(shell: Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hutch", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|()| 0)
}

pub(super) fn page() -> Result<u8> {
    print(&render().cannot("write the manual page")?).map(|()| 0)
}

/// One page holds every subcommand, so that installing it takes one file.
fn render() -> io::Result<String> {
    let mut hutch = Cli::command().disable_help_subcommand(true);
    hutch.build();
    let (whole, mut page) = (Man::new(hutch.clone()), Vec::new());
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    let mut text = String::from_utf8_lossy(&page).into_owned();
    for command in hutch.get_subcommands().filter(|it| !it.is_hide_set()) {
        let (part, mut sections) = (Man::new(command.clone()), Vec::new());
        part.render_synopsis_section(&mut sections)?;
        part.render_description_section(&mut sections)?;
        part.render_options_section(&mut sections)?;
        text += &format!(".SH HUTCH {}\n", command.get_name().to_uppercase());
        text.push_str(&String::from_utf8_lossy(&sections).replace("\n.SH ", "\n.SS "));
    }
    page.clear();
    whole.render_extra_section(&mut page)?;
    Ok(text + &String::from_utf8_lossy(&page).replace(".SH EXTRA", ".SH NOTES"))
}
