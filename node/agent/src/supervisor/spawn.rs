//! Starts a task's process. Before exec, it joins its cgroup, becomes its user, and goes to its directory.
//!
//! The standard library would fork for that, which costs more than a short task does. Here the process borrows
//! this one's memory until exec, as with `posix_spawn`, so all that it needs is made beforehand.

#![expect(unsafe_code, reason = "no safe call acts between clone and exec without a fork")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::{io, ptr};

use rustix::fs::Mode;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};

use super::owner::{Ids, USUAL_UMASK};

const STACK_BYTES: usize = 64 << 10;
const USUAL_PATH: &[u8] = b"/bin:/usr/bin";
const SHELL: &CStr = c"/bin/sh";

/// The signals that this process ignores, which exec would pass on, as under `nohup`. It also has those whose handlers
/// must not run on borrowed memory.
static SIGNALS: LazyLock<Vec<c_int>> = LazyLock::new(|| {
    let mut signals = vec![libc::SIGSEGV, libc::SIGBUS, libc::SIGCHLD];
    signals.extend((1..=libc::SIGRTMAX()).filter(|&signal| is_ignored(signal)));
    signals
});

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid action, and with no new one the call only fills that in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Keeps from tasks every descriptor that this process inherited, as from the shell that started its agent.
pub(super) fn close_inherited_on_exec() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<c_int>().ok());
        if let Some(number) = number.filter(|&number| number > libc::STDERR_FILENO) {
            // SAFETY: it only sets a flag, and fails harmlessly on a descriptor that has been closed.
            unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

fn signal_set(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    // SAFETY: all zeroes is a valid set, and both functions that are passed only write to it.
    unsafe {
        let mut set = std::mem::zeroed();
        fill(&mut set);
        set
    }
}

/// Sets which signals this thread blocks, and returns which it did.
fn set_blocked(set: &libc::sigset_t) -> libc::sigset_t {
    let mut old = signal_set(libc::sigemptyset);
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, set, &mut old) };
    old
}

pub(super) struct Spawn {
    pub(super) words: Vec<String>,
    /// Of two with one name, the later counts.
    pub(super) variables: Vec<(Vec<u8>, Vec<u8>)>,
    /// Its standard input, output and error.
    pub(super) streams: [OwnedFd; 3],
    /// Writing to one moves the writer into a cgroup, so not even its first child is missed.
    pub(super) doors: Vec<File>,
    pub(super) user: Option<Ids>,
    pub(super) umask: Option<u32>,
    pub(super) limits: Vec<(Resource, Rlimit)>,
    pub(super) cwd: CString,
    /// Whether its standard input is a terminal for it to control.
    pub(super) has_terminal: bool,
}

/// What the new process sees.
struct ChildSetup<'a> {
    birth: &'a Spawn,
    inherited: &'a OwnedFd,
    /// Those that must get their default action back.
    signals: &'a [c_int],
    /// Where its program may be.
    paths: &'a [CString],
    /// The shell, and then its words. Both lists end in a null pointer.
    arguments: &'a [Cell<*const c_char>],
    environment: &'a [*const c_char],
    /// Takes the number of the error, if there is one.
    failure: OwnedFd,
}

impl Spawn {
    /// Returns after exec. Only this process gets `inherited`, whatever other threads start meanwhile.
    pub(super) fn give(self, inherited: OwnedFd) -> io::Result<Pid> {
        let variables =
            BTreeMap::from_iter(self.variables.iter().map(|(name, value)| (&name[..], &value[..])));
        let paths = paths(self.words.first(), variables.get(&b"PATH"[..]).map_or(USUAL_PATH, |path| path))?;
        let words = c_strings(self.words.iter().map(|word| word.clone().into_bytes()))?;
        let entries = c_strings(variables.iter().map(|(name, value)| [name, &b"="[..], value].concat()))?;
        let arguments = [SHELL].into_iter().chain(words.iter().map(CString::as_c_str)).map(CStr::as_ptr);
        let (verdict, failure) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let newborn = ChildSetup {
            birth: &self,
            inherited: &inherited,
            signals: &SIGNALS,
            paths: &paths,
            arguments: &Vec::from_iter(arguments.chain([ptr::null()]).map(Cell::new)),
            environment: &Vec::from_iter(entries.iter().map(|entry| entry.as_ptr()).chain([ptr::null()])),
            failure,
        };
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let memory = if self.user.is_some() && !is_undumpable_as_user() { 0 } else { libc::CLONE_VM };
        let top = stack.as_mut_ptr_range().end;
        let flags = memory | libc::CLONE_VFORK | libc::SIGCHLD;
        // No handler of this process may run on its memory in the new one.
        let blocked = set_blocked(&signal_set(libc::sigfillset));
        // SAFETY: this thread sleeps until the process has called exec or ended, so the stack and `newborn` are
        // that one's alone. It makes only system calls, and so neither allocates nor locks.
        let id = unsafe { libc::clone(live, top.cast(), flags, ptr::from_ref(&newborn).cast_mut().cast()) };
        let id = Pid::from_raw(id.max(0)).ok_or_else(io::Error::last_os_error);
        set_blocked(&blocked);
        let id = id?;
        let mut number = [0; 4];
        if rustix::io::read(verdict, &mut number) != Ok(number.len()) {
            return Ok(id);
        }
        let _ = waitpid(Some(id), WaitOptions::empty());
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(number)))
    }
}

/// Otherwise a process that has become a user's gets a copy of root's memory. The user could trace it, or make it
/// dump core, which before Linux 5.16 kills all who share that memory.
fn is_undumpable_as_user() -> bool {
    std::fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|setting| setting == b"0\n")
}

fn c_strings(texts: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    Ok(texts.map(CString::new).collect::<Result<_, _>>()?)
}

/// As a shell would search. An empty directory name is the current one.
fn paths(program: Option<&String>, search: &[u8]) -> io::Result<Vec<CString>> {
    let program = program.filter(|program| !program.is_empty()).ok_or(io::ErrorKind::NotFound)?.as_bytes();
    let dirs = if program.contains(&b'/') { b"" } else { search }.split(|&byte| byte == b':');
    c_strings(dirs.map(|dir| [dir, if dir.is_empty() { b"" } else { b"/" }, program].concat()))
}

extern "C" fn live(newborn: *mut c_void) -> c_int {
    // SAFETY: it is the one that `give` passed, which outlives this.
    let newborn = unsafe { &*newborn.cast::<ChildSetup<'_>>() };
    let Err(failure) = newborn.settle().and_then(|()| newborn.exec());
    let _ = rustix::io::write(&newborn.failure, &failure.raw_os_error().to_ne_bytes());
    1
}

impl ChildSetup<'_> {
    fn settle(&self) -> Result<(), Errno> {
        let Spawn { streams: [input, output, errors], doors, user, umask, limits, cwd, has_terminal, .. } =
            self.birth;
        for &signal in self.signals {
            // SAFETY: the default action runs no code, and this process has its own table of them.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        set_blocked(&signal_set(libc::sigemptyset));
        rustix::stdio::dup2_stdin(input)?;
        rustix::stdio::dup2_stdout(output)?;
        rustix::stdio::dup2_stderr(errors)?;
        fcntl_setfd(self.inherited, FdFlags::empty())?;
        for door in doors.iter() {
            rustix::io::write(door, b"0").map(drop)?;
        }
        if *has_terminal {
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(input)?;
        } else {
            rustix::process::setpgid(None, None)?;
        }
        user.iter().try_for_each(Ids::assume)?;
        for &(resource, limit) in limits.iter() {
            setrlimit(resource, limit)?;
        }
        rustix::process::umask(Mode::from_raw_mode(umask.unwrap_or(USUAL_UMASK) & 0o777));
        rustix::process::chdir(&**cwd)
    }

    /// As `execvp`, which would search this process's own `PATH`.
    fn exec(&self) -> Result<Infallible, Errno> {
        let exec = |path: &CStr, arguments: &[Cell<*const c_char>]| {
            // SAFETY: a `Cell` is laid out as its contents, and both lists are of C strings and end in null.
            unsafe { libc::execve(path.as_ptr(), arguments.as_ptr().cast(), self.environment.as_ptr()) };
            Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
        };
        let mut failure = Errno::NOENT;
        for path in self.paths {
            match exec(path, &self.arguments[1..]) {
                Errno::ACCESS => failure = Errno::ACCESS,
                Errno::NOENT | Errno::NOTDIR | Errno::STALE | Errno::NODEV | Errno::TIMEDOUT => {}
                Errno::NOEXEC => {
                    self.arguments[1].set(path.as_ptr());
                    return Err(exec(SHELL, self.arguments));
                }
                other => return Err(other),
            }
        }
        Err(failure)
    }
}
