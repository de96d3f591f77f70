//! Tests of parsing a config file.

use std::path::Path;
use std::time::Duration;

use crate::config::Config;

#[test]
fn a_config_resolves_its_paths_and_says_where_its_errors_are() {
    let parse = |more: &str| {
        let text = format!("credentials = 'a.pem'\nservers = [{{ id = 1, address = 'head:7000' }}]\n{more}");
        Config::parse(&text, Path::new("/etc/berth"))
    };
    let config = parse("queue.depth = '5'\nnodes.grace = 2\nhooks.epilog = '/bin/true'").unwrap();
    assert_eq!(
        (config.settings(), config.nodes.grace),
        (vec![("queue.depth".into(), "5".into())], Duration::from_secs(120))
    );
    assert_eq!(
        (config.credentials, config.hooks.epilog),
        ("/etc/berth/a.pem".into(), Some("/bin/true".into()))
    );
    let typo = parse("[queue]\npolcy = 'easy'").unwrap_err().to_string();
    assert_eq!(typo, "line 4, column 9: unknown key `queue.polcy`; did you mean `queue.policy`?");
    assert_eq!(
        parse("queue.depth = 0").unwrap_err().to_string(),
        "line 3, column 15: `queue.depth` must be between 1 and 100000"
    );
}
