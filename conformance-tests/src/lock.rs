//! Keeping cases apart, across threads and across cargo-nextest's processes.

use std::fs::File;
use std::io;
use std::path::Path;

/// Whether other cases may run at the same time.
#[derive(Clone, Copy)]
pub enum Company {
    Welcome,
    Alone,
}

/// Waits for the case's turn, which lasts until the file is dropped.
pub fn take_turn(company: Company) -> io::Result<File> {
    lock(&std::env::current_exe()?.with_extension("lock"), company)
}

fn lock(path: &Path, company: Company) -> io::Result<File> {
    // The lock belongs to this opening of the file, so it holds between threads too.
    let file = File::options().create(true).truncate(false).read(true).write(true).open(path)?;
    match company {
        Company::Welcome => file.lock_shared()?,
        Company::Alone => file.lock()?,
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_runs_alone_keeps_out_and_waits_for_the_rest() {
        let path = std::env::current_exe().unwrap().with_extension("test-lock");
        let alone = lock(&path, Company::Alone).unwrap();
        let other = File::open(&path).unwrap();
        assert!(other.try_lock_shared().is_err());
        drop(alone);
        let _both = [lock(&path, Company::Welcome).unwrap(), lock(&path, Company::Welcome).unwrap()];
        assert!(other.try_lock().is_err());
    }
}
