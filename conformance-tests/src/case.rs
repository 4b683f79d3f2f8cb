//! One check of one device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use highwater_core::{Device, Result};

use crate::lock::{Company, take_turn};

/// `Err` holds the reason why the case cannot run on the device.
pub type Need = fn(&Device) -> Result<(), &'static str>;

type Body = Box<dyn Fn(&Device) -> Result<()> + Send>;

pub struct Case {
    pub name: String,
    body: Body,
    needs: Vec<Need>,
    company: Company,
}

impl Case {
    pub fn new(name: impl Into<String>, body: impl Fn(&Device) -> Result<()> + Send + 'static) -> Self {
        Self { name: name.into(), body: Box::new(body), needs: Vec::new(), company: Company::Welcome }
    }

    /// For a case that reads the driver's or the ledger's figures, or fills the device.
    pub fn alone(self) -> Self {
        Self { company: Company::Alone, ..self }
    }

    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    pub fn reason_to_skip(&self, device: &Device) -> Option<&'static str> {
        // Asking may allocate. If the lock is not to be had, `run` says so.
        let _turn = take_turn(Company::Welcome);
        self.needs.iter().find_map(|need| need(device).err())
    }

    /// `Err` holds the error or the failed assertion.
    pub fn run(&self, device: &Device) -> Result<(), String> {
        let _turn = take_turn(self.company).map_err(|error| format!("cannot lock the suite's file: {error}"))?;
        let result = catch_unwind(AssertUnwindSafe(|| (self.body)(device))).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("the case panicked").to_owned()
        })?;
        result.map_err(|error| error.to_string())?;
        device.take_drop_error().map_or(Ok(()), |error| Err(format!("a drop failed: {error}")))
    }
}

/// A case named after its function.
macro_rules! case {
    ($body:ident) => {
        $crate::case::Case::new(stringify!($body), $body)
    };
}

pub(crate) use case;
