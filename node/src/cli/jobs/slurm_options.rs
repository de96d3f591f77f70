//! The options of `sbatch` and `srun`, turned into berth's own. One that is not listed is an error.

use anyhow::{Context, Result, bail, ensure};
use berth_sched::text::hostlist;
use berth_sched::text::units::parse_size;
use clap::Args;

use crate::cli::say;

#[derive(Args)]
pub(crate) struct Options {
    #[arg(short = 'J', long)]
    job_name: Option<String>,
    #[arg(short, long)]
    output: Option<String>,
    #[arg(short, long)]
    error: Option<String>,
    #[arg(long, value_parser = ["append", "truncate"])]
    open_mode: Option<String>,
    #[arg(short = 'D', long, alias = "workdir")]
    chdir: Option<String>,
    #[arg(short, long)]
    partition: Option<String>,
    #[arg(short, long)]
    time: Option<String>,
    #[arg(short = 'N', long)]
    nodes: Option<String>,
    #[arg(short, long)]
    ntasks: Option<u32>,
    #[arg(long, alias = "tasks-per-node", value_parser = clap::value_parser!(u32).range(1..))]
    ntasks_per_node: Option<u32>,
    #[arg(short, long)]
    cpus_per_task: Option<u32>,
    #[arg(long, value_parser = megabytes, overrides_with = "mem_per_cpu")]
    mem: Option<u64>,
    #[arg(long, value_parser = megabytes)]
    mem_per_cpu: Option<u64>,
    /// Only gpu:N
    #[arg(long, overrides_with_all = ["gpus", "gpus_per_node"])]
    gres: Option<String>,
    #[arg(short = 'G', long, overrides_with = "gpus_per_node")]
    gpus: Option<u32>,
    #[arg(long)]
    gpus_per_node: Option<u32>,
    #[arg(long)]
    gpus_per_task: Option<u32>,
    #[arg(long)]
    exclusive: bool,
    #[arg(short = 'w', long)]
    nodelist: Option<String>,
    #[arg(short = 'x', long)]
    exclude: Option<String>,
    #[arg(short = 'C', long)]
    constraint: Option<String>,
    #[arg(long)]
    reservation: Option<String>,
    #[arg(short, long)]
    dependency: Option<String>,
    #[arg(short, long)]
    begin: Option<String>,
    #[arg(short = 'H', long)]
    hold: bool,
    #[arg(short, long)]
    pub(crate) array: Option<String>,
    #[arg(long)]
    signal: Option<String>,
    #[arg(long, overrides_with = "no_requeue")]
    requeue: bool,
    #[arg(long)]
    pub(crate) no_requeue: bool,
    #[arg(long)]
    export: Option<String>,
    #[arg(long)]
    comment: Option<String>,
    #[command(flatten)]
    notes: Notes,
}

/// These change neither placement nor limits, and berth has no use for them.
#[derive(Args)]
struct Notes {
    #[arg(short = 'A', long)]
    account: Option<String>,
    #[arg(long)]
    wckey: Option<String>,
    #[arg(long)]
    mail_type: Option<String>,
    #[arg(long)]
    mail_user: Option<String>,
    #[arg(short = 'Q', long)]
    quiet: bool,
}

fn megabytes(text: &str) -> Result<u64, String> {
    parse_size(&if text.ends_with(|c: char| c.is_ascii_digit()) {
        format!("{text}M")
    } else {
        text.to_owned()
    })
}

/// Fills in the fields of a path that are known before the job is.
fn path(pattern: &str, name: &str) -> Result<String> {
    let user = std::env::var("USER").unwrap_or_default();
    let path = pattern.replace("%J", "%j").replace("%x", name).replace("%u", &user);
    match path.split('%').skip(1).find(|rest| !rest.starts_with(['j', 'A', 'a', 't'])) {
        Some(rest) => bail!(
            "`%{}` in {pattern} is not supported; use %j %J %A %a %t %x or %u",
            rest.chars().next().unwrap_or('%')
        ),
        None => Ok(path),
    }
}

impl Options {
    /// `name` is the job's unless it was given one.
    pub(crate) fn translate(&self, name: &str) -> Result<Vec<String>> {
        if self.notes.mail_type.as_ref().is_some_and(|kind| !kind.eq_ignore_ascii_case("none")) {
            say("--mail-type has no effect: berth sends no mail");
        }
        let name = self.job_name.as_deref().unwrap_or(name);
        let (nodes, tasks) = self.counts()?;
        let unlimited =
            |time: &String| ["unlimited", "infinite", "-1"].contains(&&*time.to_ascii_lowercase());
        let number = |number: Option<u32>| number.map(|number| number.to_string());
        let values = [
            ("name", self.job_name.clone()),
            ("output", self.output.as_deref().map(|pattern| path(pattern, name)).transpose()?),
            ("error", self.error.as_deref().map(|pattern| path(pattern, name)).transpose()?),
            ("chdir", self.chdir.clone()),
            ("queue", self.partition.clone()),
            ("time", self.time.as_ref().map(|time| if unlimited(time) { "0".into() } else { time.clone() })),
            ("nodes", number(nodes)),
            ("tasks", number(tasks)),
            ("cores", number(self.cpus_per_task)),
            ("mem", self.mem.filter(|&bytes| bytes > 0).map(|bytes| format!("{bytes}B"))),
            ("slurm-mem-per-cpu", self.mem_per_cpu.map(|bytes| format!("{bytes}B"))),
            ("gpus", number(self.gpus_per_task)),
            ("gpus-per-node", number(self.node_gpus(nodes, tasks)?)),
            ("requires", self.requires()),
            ("reservation", self.reservation.clone()),
            ("dependency", self.dependency.clone()),
            ("begin", self.begin.as_deref().map(in_seconds)),
            ("array", self.array.clone()),
            ("signal", self.signal.as_deref().map(warning)),
            ("export", self.export.clone()),
            ("slurm-comment", self.comment.clone()),
        ];
        // For Slurm, no memory means all of it.
        let flags = [
            ("exclusive", self.exclusive || self.mem == Some(0)),
            ("append", self.open_mode.as_deref() == Some("append")),
            ("hold", self.hold),
            ("requeue", self.requeue),
            ("slurm", true),
        ];
        let values = values.into_iter().filter_map(|(key, value)| Some(format!("--{key}={}", value?)));
        Ok(values.chain(flags.into_iter().filter(|(_, on)| *on).map(|(key, _)| format!("--{key}"))).collect())
    }

    /// Nodes and tasks. Of a range of nodes, the job gets the least.
    fn counts(&self) -> Result<(Option<u32>, Option<u32>)> {
        let least =
            |range: &String| range.split('-').next().unwrap_or_default().parse::<u32>().context("--nodes");
        let named = self.nodelist.as_deref().map(hostlist::expand).transpose().map_err(anyhow::Error::msg)?;
        let nodes = self.nodes.as_ref().map(least).transpose()?;
        let named = named.map(|names| names.len() as u32);
        let (nodes, Some(each)) = (nodes.or(named), self.ntasks_per_node) else {
            return Ok((nodes.or(named), self.ntasks));
        };
        let nodes = nodes.unwrap_or_else(|| self.ntasks.unwrap_or(1).div_ceil(each));
        let room = nodes.saturating_mul(each);
        ensure!(self.ntasks <= Some(room), "--ntasks is more than --nodes times --ntasks-per-node");
        Ok((Some(nodes), self.ntasks.or(Some(room))))
    }

    fn node_gpus(&self, nodes: Option<u32>, tasks: Option<u32>) -> Result<Option<u32>> {
        let generic = self.gres.as_deref().map(|gres| {
            let count = if gres == "gpu" {
                Some(1)
            } else {
                gres.strip_prefix("gpu:").and_then(|count| count.parse().ok())
            };
            count.with_context(|| {
                format!("--gres={gres} is not supported; give gpu:N, and choose a model with -C")
            })
        });
        let nodes = nodes.or(tasks.is_none_or(|tasks| tasks == 1).then_some(1));
        let shared = self.gpus.map(|all| Some(all.div_ceil(nodes?.max(1))));
        let shared = shared.map(|each| each.context("--gpus with several tasks needs --nodes"));
        Ok(self.gpus_per_node.or(generic.or(shared).transpose()?))
    }

    fn requires(&self) -> Option<String> {
        let features = self
            .constraint
            .as_ref()
            .map(|text| format!("({})", text.replace(['&', ','], " and ").replace('|', " or ")));
        let hosts = |list: &Option<String>, word| {
            list.as_ref().filter(|list| !list.is_empty()).map(|list| format!("{word}host:{list}"))
        };
        let terms: Vec<_> = [features, hosts(&self.nodelist, ""), hosts(&self.exclude, "not ")]
            .into_iter()
            .flatten()
            .collect();
        (!terms.is_empty()).then(|| terms.join(" and "))
    }
}

/// In `now+90`, Slurm means seconds, and it spells other units out.
fn in_seconds(time: &str) -> String {
    let Some(span) = time.strip_prefix("now+") else { return time.to_owned() };
    let (number, unit) = span.split_at(span.find(char::is_alphabetic).unwrap_or(span.len()));
    format!("+{number}{}", unit.chars().next().unwrap_or('s'))
}

/// `[B:]SIGNAL[@SECONDS]`. Without the `B:` it is for the steps alone.
fn warning(text: &str) -> String {
    let (signal, seconds) = text.split_once('@').unwrap_or((text, "60"));
    match signal.strip_prefix("B:") {
        Some(signal) => format!("script:{signal}@{seconds}s"),
        None => format!("steps:{signal}@{seconds}s"),
    }
}
