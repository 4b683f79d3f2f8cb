//! One check of one device.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use highwater_core::{Device, Error, Result};

use crate::cases::{exact_figure, exhaustible};
use crate::excuses::thread_safe_driver;
use crate::lock::{Company, take_turn};

/// `Err` holds the reason why the case cannot run on the device.
pub type Need = fn(&Device) -> Result<(), &'static str>;

type Body = Box<dyn Fn(&Device) -> Result<()> + Send>;

/// One check of one device, from [`cases`](crate::cases()).
pub struct Case {
    pub(crate) name: String,
    body: Body,
    needs: Vec<Need>,
    company: Company,
    pub(crate) is_unbounded: bool,
    pub(crate) follows_available: bool,
}

/// Why a case did not pass.
pub enum Fault {
    Error(Error),
    Other(String),
}

impl Case {
    pub(crate) fn new(name: impl Into<String>, body: impl Fn(&Device) -> Result<()> + Send + 'static) -> Self {
        Self {
            name: name.into(),
            body: Box::new(body),
            needs: Vec::new(),
            company: Company::Welcome,
            is_unbounded: false,
            follows_available: false,
        }
    }

    /// The case's name, such as `create::float32`.
    ///
    /// ```
    /// assert!(highwater_conformance_tests::cases(None).iter().any(|case| case.name() == "create::float32"));
    /// ```
    pub fn name(&self) -> &str {
        &self.name
    }

    /// For a case that reads the ledger's figures.
    pub(crate) fn alone(self) -> Self {
        Self { company: Company::Alone, ..self }
    }

    /// For a case that allocates until it is refused, which a device in use must be spared.
    pub(crate) fn unbounded(self) -> Self {
        Self { is_unbounded: true, ..self.alone() }
    }

    pub(crate) fn fills_the_device(self) -> Self {
        self.unbounded().needs(exhaustible)
    }

    /// For a case that judges the driver's available figure, which other processes move too.
    pub(crate) fn follows_available(self) -> Self {
        Self { follows_available: true, ..self.alone().needs(exact_figure) }
    }

    /// For a case that calls the driver from several threads at once.
    pub(crate) fn threaded(self) -> Self {
        self.needs(thread_safe_driver)
    }

    pub(crate) fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    pub(crate) fn unmet_need(&self, device: &Device) -> Option<&'static str> {
        self.needs.iter().find_map(|need| need(device).err())
    }

    pub(crate) fn attempt(&self, device: &Device) -> Result<(), Fault> {
        let result = catch_unwind(AssertUnwindSafe(|| (self.body)(device))).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
            Fault::Other(text.unwrap_or("the case panicked").to_owned())
        })?;
        result.map_err(Fault::Error)?;
        device.take_drop_error().map_or(Ok(()), |error| Err(Fault::Other(format!("a drop failed: {error}"))))
    }

    /// [`unmet_need`](Self::unmet_need), among other tests.
    pub(crate) fn reason_to_skip(&self, device: &Device) -> Option<&'static str> {
        // Asking may allocate. If the lock is not to be had, `run` says so.
        let _turn = take_turn(Company::Welcome);
        self.unmet_need(device)
    }

    /// [`attempt`](Self::attempt), among other tests. `Err` holds the error or the failed assertion.
    pub(crate) fn run(&self, device: &Device) -> Result<(), String> {
        let _turn = take_turn(self.company).map_err(|error| format!("cannot lock the suite's file: {error}"))?;
        self.attempt(device).map_err(|fault| fault.to_string())
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Case").field(&self.name).finish()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => error.fmt(f),
            Self::Other(message) => message.fmt(f),
        }
    }
}

/// A case named after its function.
macro_rules! case {
    ($body:ident) => {
        $crate::case::Case::new(stringify!($body), $body)
    };
}

pub(crate) use case;
