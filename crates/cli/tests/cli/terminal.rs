//! What the commands do on a real terminal, which `tmux` provides.

use crate::support::{Outcome, Scratch, main_table, wait_until};

/// A shell in a terminal, on a `tmux` server of its own.
struct Tmux<'a>(&'a Scratch);

impl<'a> Tmux<'a> {
    fn start(scratch: &'a Scratch) -> Self {
        let tmux = Self(scratch);
        let shell = "env -u NO_COLOR PS1='ready$ ' LC_ALL=C.UTF-8 HISTFILE= bash --norc";
        tmux.run(&["new-session", "-d", "-x", "120", "-y", "30", shell]);
        tmux.wait_for("ready$");
        tmux
    }

    fn run(&self, args: &[&str]) -> String {
        let mut tmux = self.0.program("tmux");
        Outcome(tmux.args(["-u", "-f", "/dev/null", "-S", "tmux.socket"]).args(args).output().unwrap()).ok()
    }

    fn enter(&self, line: &str) {
        self.run(&["send-keys", line, "Enter"]);
    }

    fn screen(&self) -> String {
        self.run(&["capture-pane", "-p", "-e"])
    }

    /// Returns the first screen that shows `text`.
    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        let mut screen = String::new();
        wait_until(&format!("the screen shows {text:?}"), || {
            screen = self.screen();
            screen.contains(text)
        });
        screen
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.screen());
        }
        self.run(&["kill-server"]);
    }
}

#[test]
fn stored_bytes_never_reach_a_terminal_as_control_codes() {
    let scratch = Scratch::new();
    let red = "\x1b[31mred\u{9b}31m";
    let mut tables = main_table([("k", red), (red, "v")]);
    tables.insert(red.into(), Default::default());
    scratch.fill("db", &tables);
    scratch.write("rows.csv", format!("{red}\n1\n"));
    let tmux = Tmux::start(&scratch);
    for args in [
        "get db k",
        "get db k --raw",
        "scan db",
        "scan db --format csv",
        "scan db --format jsonl",
        "dump db -p",
        "stat db | head -3",
        "stat db --json",
        "load db rows.csv --key absent",
    ] {
        tmux.enter(&format!("clear; latchwork {args}; echo; echo ended-$((6 * 7)) '{args}.'"));
        let screen = tmux.wait_for(&format!("ended-42 {args}."));
        assert!(screen.replace('\n', "").contains("[31mred") && !screen.contains('\x1b'), "{screen}");
    }
}

#[test]
fn top_shows_live_rates_follows_the_window_and_restores_the_terminal() {
    let scratch = Scratch::new();
    let table = scratch.open("db").table("main").unwrap();
    let tmux = Tmux::start(&scratch);
    tmux.enter("before=$(stty -g); latchwork top db --interval 0.1");
    assert!(tmux.wait_for("2 processes").contains("\x1b["));
    wait_until("commits show in the graph", || {
        table.put("k", "v").unwrap();
        tmux.screen().lines().any(|line| line.contains("commits/s") && line.contains('▇'))
    });
    scratch.run("push db photos cat.jpg").ok();
    assert!(tmux.wait_for("photos").contains("oldest"));
    let side_by_side = |line: &str| line.contains("waited/s") && line.contains("holder");
    assert!(tmux.wait_for("holder").lines().any(side_by_side));
    tmux.run(&["resize-window", "-x", "40", "-y", "30"]);
    wait_until("the panels are stacked", || {
        let screen = tmux.screen();
        screen.contains("holder") && !screen.lines().any(side_by_side)
    });
    tmux.run(&["send-keys", "C-z"]);
    tmux.wait_for("Stopped");
    tmux.enter("fg; [ $? = 0 -a $before = $(stty -g) ] && echo restored-$((6 * 7))");
    tmux.wait_for("commits/s");
    tmux.run(&["send-keys", "q"]);
    assert!(!tmux.wait_for("restored-42").contains("commits/s"));
}

#[test]
fn top_heeds_no_color_and_needs_a_terminal() {
    let scratch = Scratch::new();
    scratch.run("put db k v").ok();
    scratch.run("top db").says(2, &["needs a terminal", "stat --json"]);
    let tmux = Tmux::start(&scratch);
    tmux.enter("NO_COLOR=1 latchwork top db --interval 0.1; echo status-$?");
    assert!(!tmux.wait_for("▁").contains('\x1b'));
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("status-0");
}

#[test]
fn a_long_load_shows_progress_on_a_terminal_and_then_clears_it() {
    let scratch = Scratch::new();
    let tmux = Tmux::start(&scratch);
    tmux.enter("(echo id; until [ -e go ]; do sleep 0.05; done; echo 1) | latchwork load db - --key id");
    tmux.wait_for("storing");
    scratch.write("go", "");
    assert!(!tmux.wait_for("1 row stored").contains("storing"));
    scratch.shell("(echo id; sleep 0.5; echo 1) | latchwork load db - --key id").ok();
}
