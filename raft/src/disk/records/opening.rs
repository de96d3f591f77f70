//! Opens and closes sled safely. sled panics on damaged data and on a failed sync, and refuses to open if a
//! crash has cut one of its own temporary files short.

use std::cell::Cell;
use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Once;
use std::{fs, io, panic};

use super::to_io_error;
use crate::disk::damage;

/// The size of sled's page cache.
const CACHE_BYTES: u64 = 8 << 20;

/// An open sled database that does not panic when it is dropped.
pub(super) type Db = Guarded<sled::Db>;

/// Opens sled, and reads every page once, because sled checks a page only when it reads it.
pub(super) fn open(dir: &Path) -> io::Result<Db> {
    remove_unfinished(dir)?;
    let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let open = || {
        let db = Guarded(Some(config.open()?));
        db.iter().keys().try_for_each(|key| key.map(drop)).map(|()| db)
    };
    unless_it_panics(open)?.map_err(to_io_error)
}

/// Removes the files that sled had not finished writing when it last opened: its settings, and a draft of its
/// page table. If a crash or a full disk has cut one short, sled would report damage at every later start.
fn remove_unfinished(dir: &Path) -> io::Result<()> {
    let db = match File::open(dir.join("db")) {
        // sled writes its settings before it creates `db`, so without `db` they may be incomplete.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let settings = dir.join("conf");
            return if settings.exists() { fs::remove_file(settings) } else { Ok(()) };
        }
        opened => opened?,
    };
    // If another process has the lock, it may be writing these files. sled will then report the lock itself.
    if db.try_lock().is_err() {
        return Ok(());
    }
    for entry in dir.read_dir()? {
        let path = entry?.path();
        // sled means to ignore the drafts of its page table, but looks for them under another name.
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    // Unlock explicitly, because a child that is being forked would keep the lock after the file is closed.
    db.unlock()
}

/// Catches any panic from dropping a value. sled syncs as it closes, and panics if it cannot, but nothing
/// that was acknowledged depends on that sync.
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

/// Runs `work`, and turns a panic into an error. The panic's message is not printed, because the caller
/// reports the error.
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
        // A failed system call does not mean that the data is damaged, and must not lead an admin to erase
        // it.
        Some((_, cause)) => io::Error::other(format!("a system call of sled's failed: {{{cause}")),
        None => damage("sled cannot make sense of it"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Panics when it is dropped, as sled does on a full disk.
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
