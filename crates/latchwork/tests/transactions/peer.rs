//! Another process that runs one transaction, a line at a time, so that a test sets the interleaving.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use latchwork::{Error, Result, Table, Transaction};

use crate::support::{Child, HANG, Site};
use crate::{listed, open, text};

pub struct Peer {
    line: BufReader<UnixStream>,
    _child: Child,
}

impl Peer {
    /// Returns once its transaction has begun.
    pub fn begin(site: &Site) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(HANG)).unwrap();
        let mut command = site.command(&[], 0, serve);
        command.stdin(OwnedFd::from(theirs));
        let mut peer = Self { line: BufReader::new(ours), _child: Child::start(command) };
        assert_eq!(peer.answer(), "begun");
        peer
    }

    fn answer(&mut self) -> String {
        let mut answer = String::new();
        assert!(self.line.read_line(&mut answer).unwrap() > 0, "the peer died");
        answer.trim_end().into()
    }

    #[track_caller]
    pub fn expect(&mut self, order: &str, answer: &str) {
        writeln!(self.line.get_mut(), "{order}").unwrap();
        assert_eq!(self.answer(), answer, "the answer to `{order}`");
    }

    #[track_caller]
    pub fn run(&mut self, order: &str) {
        self.expect(order, "ok");
    }
}

fn serve(site: &Site, _: u64) {
    let line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let (db, table) = open(site);
    let mut transaction = Some(db.begin().unwrap());
    writeln!(&line, "begun").unwrap();
    for order in BufReader::new(&line).lines() {
        let answer = match obey(&order.unwrap(), &mut transaction, &table) {
            Err(Error::Conflict) => "conflict".into(),
            other => other.unwrap(),
        };
        writeln!(&line, "{answer}").unwrap();
    }
}

fn obey(order: &str, open: &mut Option<Transaction>, table: &Table) -> Result<String> {
    let transaction = open.as_mut().unwrap();
    match order.split(' ').collect::<Vec<_>>()[..] {
        ["get", key] => return transaction.get(table, key).map(text),
        ["scan", from, to] => return Ok(listed(transaction.range(table, from..to))),
        ["reverse", from, to] => return Ok(listed(transaction.range(table, from..to).rev())),
        ["prefix", prefix] => return Ok(listed(transaction.prefix(table, prefix))),
        ["first"] => return Ok(listed(transaction.first(table).transpose().into_iter())),
        ["last"] => return Ok(listed(transaction.last(table).transpose().into_iter())),
        ["put", key, value] => transaction.put(table, key, value)?,
        ["delete", key] => transaction.delete(table, key)?,
        ["clear", from, to] => _ = transaction.delete_range(table, from..to)?,
        ["commit"] => open.take().unwrap().commit()?,
        ["abort"] => *open = None,
        _ => panic!("unknown order: {order}"),
    }
    Ok("ok".into())
}
