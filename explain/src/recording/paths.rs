//! Short names for source files.

use foldhash::HashMap;
use highwater_core::Role;

const SEPARATORS: [char; 2] = ['/', '\\'];

/// Enough of a path to find the file by: from its package on, or else with its folder.
pub fn short_path(file: &str) -> &str {
    Role::within_packages(file).unwrap_or_else(|| with_folders(file, 1))
}

fn with_folders(file: &str, count: usize) -> &str {
    &file[file.rmatch_indices(SEPARATORS).nth(count).map_or(0, |(index, _)| index + 1)..]
}

/// The name of a notebook's cell, which runs as a file that nobody has seen.
pub fn cell_name(file: &str) -> Option<String> {
    let counted = || file.strip_prefix("<ipython-input-")?.split('-').next();
    let hashed = || short_path(file).strip_prefix("ipykernel_")?.split(SEPARATORS).nth(1)?.strip_suffix(".py");
    counted().map(|count| format!("cell In[{count}]")).or_else(|| hashed().map(|hash| format!("notebook cell {hash}")))
}

/// Longer paths for those of `files` whose short ones are the same, by their numbers.
pub fn told_apart<'a>(files: impl Iterator<Item = (u32, &'a str)>) -> HashMap<u32, String> {
    /// Bounds the work. A path that differs only further up is given whole.
    const MAX_FOLDERS: usize = 8;
    let (mut longer, mut clashing) =
        (HashMap::default(), Vec::from_iter(files.map(|(id, file)| (id, file, short_path(file)))));
    for folders in (2..MAX_FOLDERS).chain([usize::MAX]) {
        let mut uses = HashMap::<&str, usize>::default();
        clashing.iter().for_each(|(.., name)| *uses.entry(name).or_default() += 1);
        clashing.retain(|(.., name)| uses[name] > 1);
        for (id, file, name) in &mut clashing {
            *name = with_folders(file, folders);
            longer.insert(*id, (*name).to_owned());
        }
    }
    longer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_path_keeps_the_package_or_one_folder() {
        let paths = ["/a/b/src/é.py", r"D:\v\site-packages\peft\t\a.py", "a.py", "/a.py"];
        assert_eq!(paths.map(short_path), ["src/é.py", r"peft\t\a.py", "a.py", "/a.py"]);
    }
}
