//! Opening and closing sled, which panics at damage and at a failed sync, and trips over its own drafts.

use std::cell::Cell;
use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Once;
use std::{fs, io, panic};

use super::plain;
use crate::disk::damage;

const CACHE_BYTES: u64 = 64 << 20;

pub(super) type Db = Guarded<sled::Db>;

/// Reads every page too, since a page is checked only when it is read.
pub(super) fn open(dir: &Path) -> io::Result<Db> {
    remove_unfinished(dir)?;
    let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let open = || {
        let db = Guarded(Some(config.open()?));
        db.iter().keys().try_for_each(|key| key.map(drop)).map(|()| db)
    };
    unless_it_panics(open)?.map_err(plain)
}

/// sled writes two files as it opens. If a crash or a full disk cuts one short, it calls that damage ever after.
fn remove_unfinished(dir: &Path) -> io::Result<()> {
    let db = match File::open(dir.join("db")) {
        // Its settings come before its log.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let settings = dir.join("conf");
            return if settings.exists() { fs::remove_file(settings) } else { Ok(()) };
        }
        opened => opened?,
    };
    // Another process may be writing them, and sled will say so.
    if db.try_lock().is_err() {
        return Ok(());
    }
    for entry in dir.read_dir()? {
        let path = entry?.path();
        // It means to pass over drafts of its page table, but looks for them by another name.
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    // A child that is being forked would hold the lock past the file's closing.
    db.unlock()
}

/// sled syncs as it closes, and panics if it cannot. Nothing that was acknowledged depends on that sync.
pub(super) struct Guarded<T>(Option<T>);

impl<T> std::ops::Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping it empties it")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = unless_it_panics(|| drop(self.0.take()));
    }
}

/// The caller reports the error, so the panic prints nothing.
fn unless_it_panics<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    thread_local!(static IS_CAUGHT: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_CAUGHT.get() {
                print(panic);
            }
        }));
    });
    let outer = IS_CAUGHT.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CAUGHT.set(outer);
    result.map_err(|panic| match panic.downcast_ref::<String>().and_then(|text| text.split_once("Os {")) {
        // A failed system call says nothing of the data, and must not send an admin to erase it.
        Some((_, cause)) => io::Error::other(format!("a system call of sled's failed: {{{cause}")),
        None => damage("sled cannot make sense of it"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What sled is on a full disk.
    struct Unsyncable<'a>(&'a Cell<bool>);

    impl Drop for Unsyncable<'_> {
        fn drop(&mut self) {
            self.0.set(true);
            std::hint::black_box(Err::<(), _>(io::Error::from(rustix::io::Errno::NOSPC))).unwrap();
        }
    }

    #[test]
    fn a_failed_sync_on_closing_is_neither_a_panic_nor_damage() {
        let is_closed = Cell::new(false);
        drop(Guarded(Some(Unsyncable(&is_closed))));
        assert!(is_closed.get());
        let error = unless_it_panics(|| drop(Unsyncable(&is_closed))).unwrap_err();
        assert!(
            error.kind() == io::ErrorKind::Other && error.to_string().contains("No space left"),
            "{error}"
        );

        let damaged = || {
            let _db = Guarded(Some(Unsyncable(&is_closed)));
            panic!("an assertion about a page");
        };
        assert_eq!(unless_it_panics(damaged).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
