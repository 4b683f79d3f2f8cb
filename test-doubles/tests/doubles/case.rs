//! A test, and the child process that runs it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, panic, process};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::double::Double;

const CHILD: &str = "HIGHWATER_DOUBLES_CASE";

/// The case that runs the function `$run` on `$double`, named for both.
macro_rules! case {
    ($double:expr, $run:ident) => {
        $crate::case::Case::new($double, stringify!($run), $run)
    };
}
pub(crate) use case;

pub struct Case {
    double: &'static Double,
    name: String,
    run: fn(&Double),
    variables: Vec<(&'static str, &'static str)>,
    /// Folders of the doubles' build, in the order in which the loader searches them.
    folders: Vec<&'static str>,
    aborts_with: Option<&'static str>,
    obstacle: Option<&'static str>,
}

impl Case {
    pub fn new(double: &'static Double, name: &str, run: fn(&Double)) -> Self {
        let name = format!("{}::{name}", double.backend);
        Self { double, name, run, variables: Vec::new(), folders: vec!["."], aborts_with: None, obstacle: None }
    }

    pub fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.variables.push((variable, value));
        self
    }

    /// Sets each card's size in MiB and its quirks, like `256,128:mig:denied`.
    pub fn cards(self, cards: &'static str) -> Self {
        let variable = self.double.cards_variable;
        self.with(variable, cards)
    }

    /// Puts a faulty installation ahead of the working one.
    pub fn behind(mut self, folder: &'static str) -> Self {
        self.folders.insert(0, folder);
        self
    }

    /// Runs on the libraries that the system has.
    pub fn without_doubles(mut self) -> Self {
        self.folders.clear();
        self
    }

    /// Passes only if the double ends the process with `message`.
    pub fn aborts_with(mut self, message: &'static str) -> Self {
        self.aborts_with = Some(message);
        self
    }

    pub fn ignored_if(mut self, condition: bool, reason: &'static str) -> Self {
        self.obstacle = self.obstacle.or(condition.then_some(reason));
        self
    }

    pub fn into_trial(self, arguments: &Arguments) -> Trial {
        let doubles = env::var_os("HIGHWATER_TEST_DOUBLES").map(PathBuf::from);
        let is_unbuilt = doubles.is_none() && !self.folders.is_empty();
        let case = self.ignored_if(is_unbuilt, "run test-doubles/build DIR, and set HIGHWATER_TEST_DOUBLES=DIR");
        let (name, obstacle) = (case.name.clone(), case.obstacle);
        let is_forced = arguments.ignored || arguments.include_ignored;
        let trial = Trial::ignorable_test(name, move || match obstacle {
            Some(reason) if is_forced => Err(format!("cannot run: {reason}").into()),
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => case.spawn(doubles.unwrap_or_default()).map(|()| Completion::Completed),
        });
        // nextest takes a skip at run time for a pass, but only such a skip can show its reason.
        trial.with_ignored_flag(obstacle.is_some() && (arguments.list || is_forced))
    }

    fn spawn(&self, doubles: PathBuf) -> Result<(), Failed> {
        let output = Command::new(env::current_exe()?)
            .env_clear()
            .env(CHILD, &self.name)
            .env("LD_LIBRARY_PATH", env::join_paths(self.folders.iter().map(|folder| doubles.join(folder)))?)
            .envs(self.variables.iter().copied())
            .output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let has_passed = match self.aborts_with {
            Some(message) => !output.status.success() && stderr.contains("test double: ") && stderr.contains(message),
            None => output.status.success(),
        };
        if has_passed { Ok(()) } else { Err(format!("{}\n{stderr}", output.status).into()) }
    }
}

/// Runs the case that this process was started for. False if it is not a child.
pub fn run_as_child(cases: &[Case]) -> bool {
    let Ok(name) = env::var(CHILD) else { return false };
    // As under `panic = "abort"`, a panic that the library would catch still fails the case.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::abort();
    }));
    let case = cases.iter().find(|case| case.name == name).unwrap();
    (case.run)(case.double);
    true
}
