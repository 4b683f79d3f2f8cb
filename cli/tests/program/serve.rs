//! `highwater serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use libtest_mimic::Trial;

use crate::{complaint, cpu_total_bytes, highwater, trials};

pub fn trials() -> Vec<Trial> {
    trials![metrics_have_the_right_total, an_address_in_use_names_the_cure]
}

struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start() -> Self {
        let mut child = highwater(&["serve", "--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = log.find_map(|line| Some(line.strip_prefix("Serving http://")?.replace("/metrics", "")));
        Self { child, address: address.unwrap() }
    }

    fn get(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn metrics_have_the_right_total() {
    let server = Server::start();
    assert!(server.get("/").starts_with("HTTP/1.0 404"));
    let response = server.get("/metrics?from=test");
    assert!(response.starts_with("HTTP/1.0 200") && response.contains("text/plain; version=0.0.4"), "{response}");
    let total = response.lines().find(|line| line.starts_with(r#"highwater_device_memory_total_bytes{device="cpu""#));
    assert!(total.unwrap().ends_with(&format!("}} {}", cpu_total_bytes())), "{response}");
}

fn an_address_in_use_names_the_cure() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let message = complaint(&mut highwater(&["serve", "--listen", &address]));
    assert!(message.contains(&address) && message.contains("--listen"), "{message}");
}
