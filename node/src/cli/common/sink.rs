//! Where a step's output goes: to this process's own streams or to files, with each line's rank on request.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_net::api::steps::{Chunk, Stream};
use berth_net::api::view::Job;
use berth_sched::job::{Element, expand_path};

/// Several tasks' output is merged by line, unless a line is longer than this.
const MAX_LINE: usize = 64 << 10;

pub(crate) struct Sink {
    /// What the paths are relative to.
    pub(crate) dir: PathBuf,
    /// Paths as for a job, with `%t` for the rank. Standard error follows standard output into its file.
    pub(crate) output: Option<String>,
    pub(crate) error: Option<String>,
    pub(crate) append: bool,
    pub(crate) labelled: bool,
}

pub(crate) struct Open {
    labelled: bool,
    by_line: bool,
    /// By rank and stream: where it goes, and the start of a line whose end has not come.
    streams: BTreeMap<(u32, Stream), (Arc<File>, Vec<u8>)>,
}

/// Takes what can be written now. By line, an unfinished one stays behind.
pub(crate) fn take_ready(partial: &mut Vec<u8>, by_line: bool) -> Vec<u8> {
    let lines = partial.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
    let end = if by_line && partial.len() - lines < MAX_LINE { lines } else { partial.len() };
    partial.drain(..end).collect()
}

impl Sink {
    pub(crate) fn open(self, job: &Job, tasks: u32, has_terminal: bool) -> Result<Open> {
        let element = job.array_id.zip(job.array_index).map(|(array, index)| Element { array, index });
        let own = |stream: std::os::fd::BorrowedFd<'_>| {
            stream.try_clone_to_owned().map(|own| Arc::new(File::from(own)))
        };
        let mut files = BTreeMap::<PathBuf, Arc<File>>::new();
        let mut streams = BTreeMap::new();
        for (stream, pattern, usual) in [
            (Stream::Out, self.output.as_ref(), own(io::stdout().as_fd())?),
            (Stream::Err, self.error.as_ref().or(self.output.as_ref()), own(io::stderr().as_fd())?),
        ] {
            for rank in 0..tasks {
                let file = match pattern
                    .map(|path| expand_path(&path.replace("%t", &rank.to_string()), job.id, element))
                    .map(|path| self.dir.join(path))
                {
                    Some(path) if files.contains_key(&path) => files[&path].clone(),
                    Some(path) => files.entry(path.clone()).or_insert(Arc::new(self.create(&path)?)).clone(),
                    None => usual.clone(),
                };
                streams.insert((rank, stream), (file, Vec::new()));
            }
        }
        // A prompt ends in no line break.
        let by_line = self.labelled || (tasks > 1 && !has_terminal);
        Ok(Open { labelled: self.labelled, by_line, streams })
    }

    fn create(&self, path: &Path) -> Result<File> {
        let file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        if !self.append {
            // A device cannot be truncated, and need not be.
            let _ = file.set_len(0);
        }
        Ok(file)
    }
}

impl Open {
    pub(crate) async fn write(&mut self, Chunk { rank, stream, bytes }: Chunk) -> Result<()> {
        let by_line = !bytes.is_empty() && self.by_line;
        let Some((file, partial)) = self.streams.get_mut(&(rank, stream)) else { return Ok(()) };
        partial.extend(bytes);
        let mut text = take_ready(partial, by_line);
        if self.labelled {
            let label = |line: &[u8]| {
                [format!("{rank}: ").as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat()
            };
            text = text.split_inclusive(|&byte| byte == b'\n').flat_map(label).collect();
        }
        let file = file.clone();
        // On another thread, so that a full pipe does not keep signals from being handled.
        Ok(tokio::task::spawn_blocking(move || (&*file).write_all(&text)).await??)
    }

    /// Writes the unfinished lines.
    pub(crate) async fn finish(&mut self) -> Result<()> {
        let unfinished = self.streams.iter().filter(|(_, (_, partial))| !partial.is_empty());
        for (rank, stream) in unfinished.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.write(Chunk { rank, stream, bytes: Vec::new() }).await?;
        }
        Ok(())
    }
}
