//! Converts Slurm's options to berth's `JobOptions`. Every error names the flag that the user typed.

use berth_net::api::job_options::{ClientOptions, JobOptions, OptionError, OptionNames};
use berth_sched::request::Constraint;
use berth_sched::text::hostlist;

use super::SlurmOptions;
use crate::cli::common::print::say;

type Result<T> = std::result::Result<T, OptionError>;

impl TryFrom<SlurmOptions> for JobOptions {
    type Error = OptionError;

    fn try_from(slurm: SlurmOptions) -> Result<Self> {
        if slurm.ignored.mail_type.as_ref().is_some_and(|kind| !kind.eq_ignore_ascii_case("none")) {
            say("--mail-type has no effect: berth sends no mail");
        }
        let (nodes, tasks) = slurm.nodes_and_tasks()?;
        let job = Self {
            names: slurm.job_option_names(),
            nodes,
            tasks,
            cores: slurm.cpus_per_task,
            gpus: slurm.gpus_per_task,
            gpus_per_node: slurm.gpus_per_node(nodes, tasks)?,
            // In Slurm, `--mem=0` asks for all of each node's memory, which berth grants as whole nodes.
            mem: slurm.mem.filter(|&bytes| bytes > 0).map(|bytes| format!("{bytes}B")),
            exclusive: slurm.exclusive || slurm.mem == Some(0),
            slurm_mem_per_cpu: slurm.mem_per_cpu,
            requires: slurm.requires()?,
            output: slurm.expand_path("output", slurm.output.as_deref())?,
            error: slurm.expand_path("error", slurm.error.as_deref())?,
            append: slurm.open_mode.as_deref() == Some("append"),
            time: slurm.time.as_deref().map(time_limit),
            signal: slurm.signal.as_deref().map(time_limit_signal),
            begin: slurm.begin.as_deref().map(begin_time),
            name: slurm.job_name,
            cwd: slurm.chdir,
            queue: slurm.partition,
            reservation: slurm.reservation,
            dependency: Vec::from_iter(slurm.dependency),
            array: slurm.array,
            hold: slurm.hold,
            requeue: slurm.requeue,
            client: ClientOptions {
                export: slurm.export,
                slurm_comment: slurm.comment,
                slurm: true,
                ..ClientOptions::default()
            },
            ..Self::default()
        };
        job.check()?;
        Ok(job)
    }
}

impl SlurmOptions {
    /// For each field of `JobOptions`, the flag of Slurm's that set it, for later errors to name.
    fn job_option_names(&self) -> OptionNames {
        // These three options override each other. Several may have been typed, but only the last one has a
        // value, so errors must name that one.
        let gpu_option = if self.gres.is_some() {
            "gres"
        } else if self.gpus.is_some() {
            "gpus"
        } else {
            "gpus_per_node"
        };
        // Each row has a field of `JobOptions`, and the fields of `SlurmOptions` that it comes from. The
        // first of those that the user typed gives the name.
        let sources: &[(&str, &[&str])] = &[
            ("nodes", &["nodes", "nodelist", "ntasks", "ntasks_per_node"]),
            ("tasks", &["ntasks", "ntasks_per_node"]),
            ("cores", &["cpus_per_task"]),
            ("gpus", &["gpus_per_task"]),
            ("gpus_per_node", &[gpu_option]),
            ("mem", &["mem"]),
            ("exclusive", if self.mem == Some(0) { &["exclusive", "mem"] } else { &["exclusive"] }),
            ("slurm_mem_per_cpu", &["mem_per_cpu"]),
            ("requires", &["constraint", "nodelist", "exclude"]),
            ("output", &["output"]),
            ("error", &["error"]),
            ("time", &["time"]),
            ("signal", &["signal"]),
            ("begin", &["begin"]),
            ("queue", &["partition"]),
            ("reservation", &["reservation"]),
            ("dependency", &["dependency"]),
            ("array", &["array"]),
            ("hold", &["hold"]),
            ("export", &["export"]),
            ("rank_lines", &["label"]),
        ];
        let mut names = OptionNames::flags();
        for (key, slurm_keys) in sources {
            if let Some(typed) = slurm_keys.iter().find_map(|slurm_key| self.names.get(slurm_key)) {
                names.insert(key, typed.clone());
            }
        }
        names
    }

    /// The numbers of nodes and of tasks, with `--ntasks-per-node` worked into them. `None` leaves one open.
    fn nodes_and_tasks(&self) -> Result<(Option<u32>, Option<u32>)> {
        let nodes = self.node_count()?;
        let Some(tasks_per_node) = self.ntasks_per_node else { return Ok((nodes, self.ntasks)) };
        let nodes = nodes.unwrap_or_else(|| self.ntasks.unwrap_or(1).div_ceil(tasks_per_node));
        let max_tasks = nodes.saturating_mul(tasks_per_node);
        let tasks = self.ntasks.unwrap_or(max_tasks);
        if tasks > max_tasks {
            let why = format!(
                "{} is more than {} times {}",
                self.names.name("ntasks"),
                self.names.name_with_line(if self.nodes.is_some() { "nodes" } else { "nodelist" }),
                self.names.name_with_line("ntasks_per_node"),
            );
            return Err(self.names.error_at("ntasks", why));
        }
        Ok((Some(nodes), Some(tasks)))
    }

    /// The number in `--nodes`, or else the length of `--nodelist`. Of a range such as `2-4`, the job gets
    /// the smallest number.
    fn node_count(&self) -> Result<Option<u32>> {
        let listed = self.nodelist.as_deref().map(hostlist::expand).transpose();
        let listed = listed.map_err(|why| self.names.invalid("nodelist", why))?;
        let Some(range) = &self.nodes else { return Ok(listed.map(|hosts| hosts.len() as u32)) };
        let smallest = range.split('-').next().unwrap_or_default();
        smallest.parse().map(Some).map_err(|why| self.names.invalid("nodes", why))
    }

    /// The GPUs on each node, from `--gres`, `--gpus` or `--gpus-per-node`. At most one of them is set.
    fn gpus_per_node(&self, nodes: Option<u32>, tasks: Option<u32>) -> Result<Option<u32>> {
        if let Some(gres) = &self.gres {
            if gres == "gpu" {
                return Ok(Some(1));
            }
            let Some(count) = gres.strip_prefix("gpu:").and_then(|count| count.parse().ok()) else {
                let why = format!("--gres={gres} is not supported; give gpu:N, and choose a model with -C");
                return Err(self.names.error_at("gres", why));
            };
            return Ok(Some(count));
        }
        let Some(total) = self.gpus else { return Ok(self.gpus_per_node) };
        let nodes = match (nodes, tasks) {
            (Some(nodes), _) => nodes.max(1),
            (None, None | Some(1)) => 1,
            (None, Some(_)) => {
                let why = format!("{} with several tasks needs --nodes", self.names.name("gpus"));
                return Err(self.names.error_at("gpus", why));
            }
        };
        Ok(Some(total.div_ceil(nodes)))
    }

    /// `--constraint`, `--nodelist` and `--exclude` as one of berth's constraints.
    fn requires(&self) -> Result<Option<String>> {
        let mut clauses = Vec::new();
        if let Some(features) = &self.constraint {
            let features = features.replace(['&', ','], " and ").replace('|', " or ");
            clauses.push(("constraint", format!("({features})")));
        }
        if let Some(hosts) = self.nodelist.as_ref().filter(|hosts| !hosts.is_empty()) {
            clauses.push(("nodelist", format!("host:{hosts}")));
        }
        if let Some(hosts) = self.exclude.as_ref().filter(|hosts| !hosts.is_empty()) {
            clauses.push(("exclude", format!("not host:{hosts}")));
        }
        // Each clause is checked alone, so that an error names the option that it came from.
        let mut checked = Vec::new();
        for (key, clause) in clauses {
            clause.parse::<Constraint>().map_err(|why| self.names.invalid(key, why))?;
            checked.push(clause);
        }
        Ok(if checked.is_empty() { None } else { Some(checked.join(" and ")) })
    }

    /// Fills in the fields of a file name pattern that are known before the job is queued: `%x`, the job's
    /// name, and `%u`, the user's. It refuses any field that berth cannot fill in later.
    fn expand_path(&self, key: &str, pattern: Option<&str>) -> Result<Option<String>> {
        let Some(pattern) = pattern else { return Ok(None) };
        let name = self.job_name.as_ref().unwrap_or(&self.default_name);
        let user = std::env::var("USER").unwrap_or_default();
        let path = pattern.replace("%J", "%j").replace("%x", name).replace("%u", &user);
        if let Some(rest) = path.split('%').skip(1).find(|rest| !rest.starts_with(['j', 'A', 'a', 't'])) {
            let field = rest.chars().next().unwrap_or('%');
            let why = format!("`%{field}` in {pattern} is not supported; use %j %J %A %a %t %x or %u");
            return Err(self.names.invalid(key, why));
        }
        Ok(Some(path))
    }
}

/// Converts `--time`. berth reads Slurm's durations as they are, but writes "no limit" as zero.
fn time_limit(time: &str) -> String {
    let is_unlimited = ["unlimited", "infinite", "-1"].contains(&&*time.to_ascii_lowercase());
    if is_unlimited { "0".to_owned() } else { time.to_owned() }
}

/// Converts `--begin`. In `now+90` Slurm means seconds, and it spells other units out, as in `now+2hours`.
fn begin_time(time: &str) -> String {
    let Some(span) = time.strip_prefix("now+") else { return time.to_owned() };
    let (number, unit) = span.split_at(span.find(char::is_alphabetic).unwrap_or(span.len()));
    format!("+{number}{}", unit.chars().next().unwrap_or('s'))
}

/// Converts `--signal=[B:]SIGNAL[@SECONDS]`. With `B:` the signal goes to the batch script, and without it to
/// the job's steps.
fn time_limit_signal(text: &str) -> String {
    let (signal, seconds) = text.split_once('@').unwrap_or((text, "60"));
    match signal.strip_prefix("B:") {
        Some(signal) => format!("script:{signal}@{seconds}s"),
        None => format!("steps:{signal}@{seconds}s"),
    }
}
