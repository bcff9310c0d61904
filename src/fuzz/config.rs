//! What must hold for any config file.

use launch::spec::Spec;

/// Says whether the bytes are a config.
pub fn config(bytes: &[u8]) -> bool {
    let Ok(Ok(spec)) = str::from_utf8(bytes).map(Spec::from_text) else {
        return false;
    };
    // `hutch policy learn` makes a config of what the log holds, so that must mean the same.
    let logged = spec.logged().to_string();
    let again = Spec::from_text(&logged).unwrap_or_else(|why| panic!("{logged}: {why}"));
    // How a value is spelled depends on its type alone, so one option stands for each type.
    assert_eq!(spec.allow_net, again.allow_net);
    assert_eq!(spec.allow_private, again.allow_private);
    assert_eq!(spec.without, again.without);
    let amounts = |it: &Spec| (it.memory, it.pids, it.cpus);
    assert_eq!(amounts(&spec), amounts(&again));
    match [&spec, &again].map(|it| it.timeout?.0) {
        [Some(one), Some(other)] => assert_eq!(one.0.abs_diff(other.0).as_millis(), 0),
        [one, other] => assert_eq!(one, other),
    }
    true
}
