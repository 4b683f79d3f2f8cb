//! `highwater info`.

use std::collections::BTreeSet;

use highwater::DeviceAttr;
use libtest_mimic::Trial;

use crate::{complaint, cpu_total_bytes, highwater, json, stdout, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        no_command_lists_each_backend_or_why_it_is_missing,
        json_accounts_for_every_backend,
        naming_a_device_shows_all_its_attributes,
        an_unknown_device_gets_the_choices,
        a_closed_pipe_ends_the_program_quietly,
    ]
}

fn no_command_lists_each_backend_or_why_it_is_missing() {
    let table = stdout(&mut highwater(&[]));
    for backend in highwater::backends() {
        assert!(table.lines().any(|line| line.starts_with(&format!("  {backend}"))), "no {backend} in\n{table}");
    }
    assert!(table.lines().any(|line| line.starts_with("  cpu") && line.contains('%')), "{table}");
}

fn json_accounts_for_every_backend() {
    let document = json(&mut highwater(&["info", "--json"]));
    assert_eq!(document["version"], 1);
    let mut backends = BTreeSet::new();
    for device in document["devices"].as_array().unwrap() {
        let backend = device["id"].as_str().unwrap().split(':').next().unwrap();
        backends.insert(backend);
        assert_eq!(device["attributes"].as_object().unwrap().len(), DeviceAttr::ALL.len());
        if device["error"].is_null() {
            assert_eq!(device["attributes"]["total_global_memory"], device["memory"]["total_bytes"]);
        }
        assert!(backend != "opencl" || device["attributes"]["available_global_memory"].is_null(), "{device}");
    }
    for missing in document["unavailable"].as_array().unwrap() {
        assert!(backends.insert(missing["backend"].as_str().unwrap()), "{missing} also has devices");
        assert!(!missing["reason"].as_str().unwrap().is_empty());
    }
    assert_eq!(backends, highwater::backends().collect());
}

fn naming_a_device_shows_all_its_attributes() {
    let text = stdout(&mut highwater(&["info", "cpu"]));
    assert!(DeviceAttr::ALL.iter().all(|attr| text.contains(attr.name())), "{text}");
    assert!(text.contains(&format!("{} bytes", cpu_total_bytes())), "{text}");

    let document = json(&mut highwater(&["cpu", "--json"]));
    assert_eq!(document["devices"].as_array().unwrap().len(), 1);
    let attributes = &document["devices"][0]["attributes"];
    assert_eq!(attributes["total_global_memory"], cpu_total_bytes());
    assert_eq!(attributes.get("gcn_arch"), Some(&serde_json::Value::Null));
}

fn an_unknown_device_gets_the_choices() {
    let message = complaint(&mut highwater(&["info", "gpu\x1b[2J"]));
    assert!(message.starts_with(r#"highwater: there is no device "gpu\u{1b}[2J": choose from"#), "{message}");
    assert!(message.ends_with("cpu\n"), "{message}");
}

fn a_closed_pipe_ends_the_program_quietly() {
    for args in [&["cpu"][..], &["cpu", "--json"], &["watch", "cpu"], &["watch", "cpu", "--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = highwater(args).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args:?}: {output:?}");
    }
}
