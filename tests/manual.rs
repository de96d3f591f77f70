//! Tests that the commands in the README, the tutorial and `--help` work exactly as they are printed.

use crate::harness::*;

/// The commands in a page's shell blocks that are typed inside a cluster: those between `berth start` and
/// `exit`.
fn session(page: &str) -> String {
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let lines = blocks.flat_map(str::lines).skip_while(|line| !line.starts_with("berth start")).skip(1);
    Vec::from_iter(lines.take_while(|line| *line != "exit")).join("\n")
}

fn follow(page: &str) -> String {
    let shell = Shell::new();
    shell.write("session", session(page));
    shell.sh("berth start -- sh -ex session").ok()
}

#[test]
fn the_readme_gets_to_a_running_job_and_through_a_failover() {
    let printed = follow(include_str!("../README.md"));
    assert!(printed.contains("node3 /") && printed.contains("clean"), "{printed}");
}

#[test]
fn the_tutorial_works_from_top_to_bottom() {
    let printed = follow(include_str!("../docs/tutorial.md"));
    for words in ["hello from node0", "waiting for resources", "element 3", "#token=", "unreachable", "clean"]
    {
        assert!(printed.contains(words), "{words}: {printed}");
    }
}

#[test]
fn every_example_in_the_help_is_understood() {
    let shell = Shell::new();
    let help = shell
        .sh("berth manual man; ls man | cut -sd- -f2 | sed 's/.1$//' | sort -u | xargs -I{} berth help {}")
        .ok();
    let examples = Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  berth ")));
    assert!(examples.len() > 25, "{examples:#?}");
    for example in examples {
        // These commands would really act on this host, so they get `--help`. The others stop because there
        // is no cluster. Either way, only bad usage exits with 2.
        let acts = ["start --agents", "cluster", "server", "agent", "manual", "drill", "bench", "kube"];
        let stop = if acts.iter().any(|word| example.starts_with(word)) { "--help" } else { "" };
        let ran = shell.sh(&format!("berth {} {stop}", example.split(" #").next().unwrap()));
        assert_ne!(ran.code, 2, "{example}: {ran:?}");
    }
}

#[test]
fn the_example_config_has_only_real_keys() {
    let lines = include_str!("../deploy/example.toml").lines();
    let all = Vec::from_iter(
        lines.map(|line| line.strip_prefix('#').filter(|key| !key.starts_with(' ')).unwrap_or(line)),
    );
    let config = berth_net::config::Config::parse(&all.join("\n"), "/etc/berth".as_ref()).unwrap();
    assert_eq!((config.nodes.grace.as_secs(), config.jobs.keep), (300, 100_000));
}
