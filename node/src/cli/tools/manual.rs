//! Examples for `--help`, man pages and shell completions.

use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::cli::common::print;

/// Example command lines, without the leading `berth`. Each is shown in the help of the command that it
/// starts with.
const EXAMPLES: &str = "\
start -- berth run -N2 hostname
start --agents 8 --racks 4 --gpus 2 --dir cluster
submit -N2 --exclusive -t 30m ./simulate
submit --array 0-99%10 --output 'logs/%A_%a' ./step
run -N4 --ssd 10G sh -c 'echo $BERTH_NODE $BERTH_SSD'
batch -N2 --dependency afterok:7 job.sh
alloc -N2 -t 1h
jobs -a --state running,finished --json
show 7 --format rv1
logs -f 7
wait --all
cancel 7 8_3
why 7
node drain 'node[2-3]' --reason fan
resources --tree
foreign add backup --node node0 --cores 2
allocation match run-7 -N4 --exclusive
allocation release run-7 --nodes 'node[0-1]'
token create --name laptop --expires 90d
events -f --json
top --interval 5s
doctor --config /etc/berth/agent.toml
cluster init --address head1
cluster token agent 'node[0-63]'
server --join @token
agent --join @token --rack rack0 --ssd-dir /mnt/rack-ssd
completions bash
manual /usr/local/share/man/man1";

/// Adds the examples to each command's help, unless the command already has text of its own after its
/// options.
pub(crate) fn with_examples(berth: Command) -> Command {
    berth.mut_subcommands(|command| {
        let examples = EXAMPLES.lines().filter(|line| line.split(' ').next() == Some(command.get_name()));
        match Vec::from_iter(examples).join("\n  berth ") {
            lines if lines.is_empty() || command.get_after_help().is_some() => command,
            lines => command.after_help(format!("Examples:\n  berth {lines}")),
        }
    })
}

pub(crate) fn completions(mut berth: Command, shell: Shell) -> std::io::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut berth, "berth", &mut script);
    print::line(String::from_utf8_lossy(&script).trim_end())
}

pub(crate) fn write_pages(berth: Command, dir: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(berth, dir));
    written.with_context(|| format!("cannot write to {}", dir.display()))
}
