//! Combining job options from several places, such as a script's lines and the command line.

use super::{ClientOptions, JobOptions};

impl JobOptions {
    /// Lays options of higher precedence over these, as a command line goes over a script.
    ///
    /// This is [`extend`](Self::extend), except that a later option also replaces its alternatives: the
    /// options that say the same thing in another way. So `--mem` replaces a script's `--mem-per-task`.
    pub fn merge(mut self, later: Self) -> Self {
        let mut replaced = Vec::new();
        if later.mem.is_some() || later.mem_per_task.is_some() || later.slurm_mem_per_cpu.is_some() {
            self.mem = None;
            self.mem_per_task = None;
            self.slurm_mem_per_cpu = None;
            replaced.extend(["mem", "mem_per_task", "slurm_mem_per_cpu"]);
        }
        if later.gpus.is_some() || later.gpus_per_node.is_some() {
            self.gpus = None;
            self.gpus_per_node = None;
            replaced.extend(["gpus", "gpus_per_node"]);
        }
        if later.spread || later.same_rack {
            self.spread = false;
            self.same_rack = false;
            replaced.extend(["spread", "same_rack"]);
        }
        for key in replaced {
            self.names.remove(key);
        }
        self.extend(later)
    }

    /// Adds options of the same precedence, such as those of a script's next line. A later value replaces an
    /// earlier one, a switch stays on, and lists are joined. Alternatives are both kept, for `check` to
    /// refuse.
    pub fn extend(self, later: Self) -> Self {
        Self {
            nodes: later.nodes.or(self.nodes),
            tasks: later.tasks.or(self.tasks),
            cores: later.cores.or(self.cores),
            gpus: later.gpus.or(self.gpus),
            gpus_per_node: later.gpus_per_node.or(self.gpus_per_node),
            mem_per_task: later.mem_per_task.or(self.mem_per_task),
            slurm_mem_per_cpu: later.slurm_mem_per_cpu.or(self.slurm_mem_per_cpu),
            mem: later.mem.or(self.mem),
            ssd: later.ssd.or(self.ssd),
            exclusive: self.exclusive || later.exclusive,
            same_rack: self.same_rack || later.same_rack,
            requires: later.requires.or(self.requires),
            jobspec: later.jobspec.or(self.jobspec),
            shape: later.shape.or(self.shape),
            time: later.time.or(self.time),
            signal: later.signal.or(self.signal),
            queue: later.queue.or(self.queue),
            urgency: later.urgency.or(self.urgency),
            hold: self.hold || later.hold,
            dependency: [self.dependency, later.dependency].concat(),
            begin: later.begin.or(self.begin),
            array: later.array.or(self.array),
            reservation: later.reservation.or(self.reservation),
            labels: [self.labels, later.labels].concat(),
            spread: self.spread || later.spread,
            near: [self.near, later.near].concat(),
            avoid: [self.avoid, later.avoid].concat(),
            requeue: self.requeue || later.requeue,
            name: later.name.or(self.name),
            comment: later.comment.or(self.comment),
            output: later.output.or(self.output),
            error: later.error.or(self.error),
            append: self.append || later.append,
            cwd: later.cwd.or(self.cwd),
            environment: self.environment.into_iter().chain(later.environment).collect(),
            user: later.user.or(self.user),
            client: self.client.extend(later.client),
            command: if later.command.is_empty() { self.command } else { later.command },
            names: self.names.extend(later.names),
        }
    }
}

impl ClientOptions {
    fn extend(self, later: Self) -> Self {
        Self {
            slurm_comment: later.slurm_comment.or(self.slurm_comment),
            export: later.export.or(self.export),
            pipe: self.pipe || later.pipe,
            pty: self.pty || later.pty,
            rank_lines: self.rank_lines || later.rank_lines,
            slurm: self.slurm || later.slurm,
            request_id: later.request_id.or(self.request_id),
            dry_run: self.dry_run || later.dry_run,
            json: self.json || later.json,
        }
    }
}
