//! Linux, through `/proc` and `/sys`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use highwater_core::backend::DriverResult;
use highwater_core::{DriverError, DriverErrorKind, Reading};

use super::cgroup::Cgroup;

pub(crate) struct Host {
    /// `/`, or a test's tree.
    root: PathBuf,
    cgroup: Option<Cgroup>,
}

impl Host {
    pub fn new() -> Self {
        Self::under(Path::new("/"))
    }

    pub(super) fn under(root: &Path) -> Self {
        Self { root: root.to_owned(), cgroup: Cgroup::find(root) }
    }

    pub fn ram(&self) -> DriverResult<Reading> {
        let failed = |detail: String| DriverError::new(DriverErrorKind::Other, "reading /proc/meminfo", detail);
        let meminfo = read(&self.root.join("proc/meminfo")).map_err(|error| failed(error.to_string()))?;
        let bytes = |name| field(&meminfo, name)?.checked_mul(1024);
        let total_bytes = bytes("MemTotal:").ok_or_else(|| failed("it states no MemTotal".into()))?;
        let mut reading = Reading::new("/proc/meminfo", total_bytes, bytes("MemAvailable:"));
        for cap in self.cgroup.iter().flat_map(|cgroup| cgroup.caps_below(total_bytes)) {
            reading.source = "/proc/meminfo and the cgroup";
            reading.total_bytes = reading.total_bytes.min(cap.limit_bytes);
            reading.available_bytes =
                reading.available_bytes.zip(cap.room_bytes).map(|(so_far, room)| so_far.min(room));
        }
        Ok(reading)
    }

    pub fn model(&self) -> Option<String> {
        let cpuinfo = read(&self.root.join("proc/cpuinfo")).ok()?;
        let (_, model) = cpuinfo.lines().find(|line| line.starts_with("model name"))?.split_once(':')?;
        Some(model.trim().to_owned())
    }

    /// The rate of the fastest core. Virtual machines state none.
    pub fn max_clock_khz(&self) -> Option<u64> {
        self.entries("sys/devices/system/cpu/cpufreq")
            .filter_map(|policy| number(&policy.join("cpuinfo_max_freq")))
            .max()
    }

    /// The cache that the first core uses.
    pub fn l2_cache_bytes(&self) -> Option<u64> {
        let mut caches = self.entries("sys/devices/system/cpu/cpu0/cache");
        let size = read(&caches.find(|cache| number(&cache.join("level")) == Some(2))?.join("size")).ok()?;
        size.trim().strip_suffix('K')?.parse::<u64>().ok()?.checked_mul(1024)
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}

/// The kernel's files state no size, so `fs::read_to_string` would fetch them in many small reads.
/// They may name paths that are not UTF-8.
pub(super) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number that is a whole file.
pub(super) fn number(path: &Path) -> Option<u64> {
    read(path).ok()?.trim().parse().ok()
}

/// The number that follows `name` on a line of `text`.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    rest.split_ascii_whitespace().next()?.parse().ok()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn available_is_what_can_be_had_and_not_what_is_free() {
        let root = tree(&[("proc/meminfo", "MemTotal:  900 kB\nMemFree:  100 kB\nMemAvailable:  700 kB\n")]);
        assert_eq!(Host::under(root.path()).ram(), Ok(Reading::new("/proc/meminfo", 900 << 10, Some(700 << 10))));
    }

    #[test]
    fn what_the_kernel_does_not_state_is_unknown() {
        let root =
            tree(&[("proc/meminfo", "MemTotal:  900 kB\nMemFree:  100 kB\n"), ("proc/cpuinfo", "processor\t: 0\n")]);
        let host = Host::under(root.path());
        assert_eq!(host.ram().unwrap().available_bytes, None);
        assert_eq!((host.model(), host.max_clock_khz(), host.l2_cache_bytes()), (None, None, None));
    }

    #[test]
    fn missing_proc_is_an_error_that_names_the_file() {
        let error = Host::under(tree(&[]).path()).ram().unwrap_err();
        assert!(error.to_string().contains("/proc/meminfo"), "{error}");
    }

    #[test]
    fn processor_facts_are_in_the_attributes_units() {
        let root = tree(&[
            ("proc/cpuinfo", "model\t\t: 1\nmodel name\t: Some Chip: Pro\n"),
            ("sys/devices/system/cpu/cpufreq/policy0/cpuinfo_max_freq", "2000000\n"),
            ("sys/devices/system/cpu/cpufreq/policy4/cpuinfo_max_freq", "4500000\n"),
            ("sys/devices/system/cpu/cpu0/cache/index0/level", "1\n"),
            ("sys/devices/system/cpu/cpu0/cache/index0/size", "32K\n"),
            ("sys/devices/system/cpu/cpu0/cache/index2/level", "2\n"),
            ("sys/devices/system/cpu/cpu0/cache/index2/size", "1280K\n"),
        ]);
        let host = Host::under(root.path());
        assert_eq!(host.model().as_deref(), Some("Some Chip: Pro"));
        assert_eq!((host.max_clock_khz(), host.l2_cache_bytes()), (Some(4_500_000), Some(1280 << 10)));
    }
}
