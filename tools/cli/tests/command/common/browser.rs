//! Headless Chromium, driven through the DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const PROGRAMS: [&str; 3] = ["chromium-headless-shell", "chromium", "google-chrome"];

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    _home: TempDir,
}

impl Browser {
    pub fn start(width: u32) -> Self {
        let program = PROGRAMS.iter().find_map(|name| which::which(name).ok());
        let home = tempfile::tempdir().unwrap();
        let mut child = Command::new("sh")
            .args([
                "-c",
                r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#,
                "-",
            ])
            .arg(program.expect("these tests need Chromium"))
            .args(["--headless", "--remote-debugging-pipe", "--disable-gpu"])
            .args(["--no-first-run", "--disable-background-networking"])
            .args([
                "--disable-quic",
                "--disable-component-update",
                "--disable-sync",
            ])
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", home.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Self {
            answers: BufReader::new(child.stdout.take().unwrap()),
            child,
            session: None,
            _home: home,
        };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let tab = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Page.enable", json!({}));
        let screen =
            json!({ "width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser
    }

    fn send(&mut self, method: &str, params: Value) {
        let mut message = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{message}\0").unwrap();
    }

    /// Fails if the page has thrown an exception.
    fn receive(&mut self) -> Value {
        let mut message = Vec::new();
        self.answers.read_until(0, &mut message).unwrap();
        message.pop().expect("the browser has ended");
        let message: Value = serde_json::from_slice(&message).unwrap();
        let failed = message["method"] == "Runtime.exceptionThrown"
            || message["error"].is_object()
            || message["result"]["exceptionDetails"].is_object();
        assert!(!failed, "{message:#}");
        message
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        loop {
            if let Some(result) = self.receive().get_mut("result") {
                return result.take();
            }
        }
    }

    pub fn open(&mut self, page: &Path) {
        self.call(
            "Page.navigate",
            json!({ "url": format!("file://{}", page.display()) }),
        );
        while self.receive()["method"] != "Page.loadEventFired" {}
    }

    /// The value of a JavaScript expression, in which `all(selector)` is an array of elements.
    pub fn value(&mut self, expression: &str) -> Value {
        let all = "(selector) => [...document.querySelectorAll(selector)]";
        let expression = format!("((all) => {expression})({all})");
        let request = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", request)["result"]["value"].take()
    }

    /// What the user can read in each element that matches.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let text = "(node) => node.innerText ?? node.textContent";
        serde_json::from_value(self.value(&format!("all({selector:?}).map({text})"))).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// Clicks this far from the top left corner of the element that `expression` gives.
    pub fn click_at(&mut self, expression: &str, (right, down): (f64, f64)) {
        let corner = self.value(&format!(
            "[{expression}].map((node) => (node.scrollIntoView({{ block: 'nearest' }}), node.getBoundingClientRect().toJSON()))[0]"
        ));
        let [x, y] = ["x", "y"].map(|axis| corner[axis].as_f64().unwrap());
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x + right, "y": y + down, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    /// Clicks the first button or label with this text.
    pub fn click(&mut self, text: &str) {
        let find =
            format!("all('button, label').find((node) => node.innerText.trim() === {text:?})");
        self.click_at(&find, (5.0, 5.0));
    }

    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Backspace" => (8, ""),
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "Escape" => (27, ""),
            "ArrowLeft" => (37, ""),
            "ArrowUp" => (38, ""),
            "ArrowRight" => (39, ""),
            "ArrowDown" => (40, ""),
            _ => panic!("no code is known for {key}"),
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text });
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    /// Presses Tab until the focus is on an element that matches.
    pub fn tab_to(&mut self, selector: &str) {
        let reached = (0..40).any(|_| {
            self.press("Tab");
            self.has_focus(selector)
        });
        assert!(reached, "Tab does not reach {selector}");
    }

    pub fn has_focus(&mut self, selector: &str) -> bool {
        self.value(&format!("document.activeElement.matches({selector:?})")) == true
    }

    /// Types over what a field holds.
    pub fn fill(&mut self, selector: &str, text: &str) {
        self.value(&format!(
            "all({selector:?}).map((field) => (field.focus(), field.select()))"
        ));
        self.call("Input.insertText", json!({ "text": text }));
    }
}

impl Drop for Browser {
    /// It ends when its pipe closes.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        _ = std::io::copy(&mut self.answers, &mut std::io::sink());
        _ = self.child.wait();
    }
}
