//! `highwater run` hands over to Python. What happens there is tested with the Python package.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{fs, str};

use libtest_mimic::Trial;

use crate::{complaint, highwater, stdout};

pub fn trials() -> Vec<Trial> {
    crate::trials![
        the_package_gets_the_arguments_and_gives_the_status,
        a_missing_package_or_python_is_named,
        bad_options_are_refused_without_python,
    ]
}

fn the_package_gets_the_arguments_and_gives_the_status() {
    let folder = tempfile::tempdir().unwrap();
    let package = folder.path().join("highwater");
    fs::create_dir(&package).unwrap();
    fs::write(package.join("__init__.py"), "").unwrap();
    fs::write(package.join("__main__.py"), "import sys\ndef main():\n print(sys.argv[1:])\n return 7").unwrap();
    let mut command = highwater(&["run", "--limit", "1GiB", "job.py", "--", "--help"]);
    let output = command.env("PYTHONPATH", folder.path()).output().unwrap();
    assert_eq!(str::from_utf8(&output.stdout), Ok("['run', '--limit', '1GiB', 'job.py', '--', '--help']\n"));
    assert_eq!(output.status.code(), Some(7));
}

fn a_missing_package_or_python_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let run = || complaint(highwater(&["run", "job.py"]).env("PATH", folder.path()).env_remove("PYTHONPATH"));
    assert!(run().contains("needs python3 on the PATH"));

    // This makes the folder an environment with no packages.
    let python = stdout(Command::new("python3").args(["-c", "import sys; print(sys.executable, end='')"]));
    symlink(python, folder.path().join("python3")).unwrap();
    fs::write(folder.path().join("pyvenv.cfg"), "include-system-site-packages = false").unwrap();
    assert!(run().contains("pip install"));
}

fn bad_options_are_refused_without_python() {
    let refusal = |args| complaint(highwater(args).env("PATH", ""));
    assert!(refusal(&["run", "--limit", "lots", "job.py"]).contains("8GiB"));
    assert!(refusal(&["run", "--limt", "1GiB", "job.py"]).contains("--limit"));
    assert!(refusal(&["run"]).contains("<SCRIPT>"));
}
