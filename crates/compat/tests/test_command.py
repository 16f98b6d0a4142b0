"""A script written against release 0.1.0, over each subcommand, flag, format and exit status.

It is frozen: if it fails, a user's script has broken, so mend the command. JSON may gain fields.
"""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from support import CURRENT, PATIENCE, assert_has_fields, opening_held_up, run, running, stalled_writer, until

# Each subcommand that opens a database, with the least that it needs after DB.
OPENERS = {
    "put": ["k", "v"],
    "get": ["a"],
    "del": ["a"],
    "incr": ["a"],
    "scan": [],
    "load": ["rows.csv", "--key", "id"],
    "dump": [],
    "restore": ["rows.dump"],
    "stat": [],
    "check": [],
    "backup": ["copy"],
}
DUMP = "VERSION=3\nformat=bytevalue\ndatabase=t\ntype=btree\nHEADER=END\n 615c09\n ff\nDATA=END\n"


def out(line, *more, **options):
    return run(*line.split(), *more, **options).stdout.decode()


@pytest.fixture
def db():
    run("load", "db", "-", "--key", "k", "--value", "v", stdin=b"k,v\na,1\nb1,22\nb2,=x\nc,\n")
    run("restore", "db", "-", stdin=DUMP.encode())
    Path("rows.csv").write_text("id\n1\n")
    Path("rows.dump").write_text(DUMP)


@pytest.fixture
def holder(db, start):
    """Another process that has the database open."""
    driver = start(CURRENT)
    driver.db_open("db")
    driver.db_put("main", "held", "")
    return driver


def test_help_and_version():
    for flag in ["--version", "-V"]:
        assert re.match(r"latchwork \d+\.\d+\.\d+", out(flag))
    names = [*OPENERS, "top", "bench", "completions"]
    for line in ["--help", "-h", "help"]:
        assert set(names) <= set(out(line).split())
    for name in names:
        for line in [f"{name} --help", f"{name} -h", f"help {name}"]:
            assert f"latchwork {name}" in out(line)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "elvish", "powershell"])
def test_completions(shell):
    assert "no-mapsize" in out("completions", shell)


@pytest.mark.parametrize("table", ["", "--table other"])
def test_put_get_del_and_incr(table):
    assert out(f"put db k v {table}") == ""
    assert (out(f"get db k {table}"), out(f"get db k --raw {table}")) == ("v\n", "v")
    assert out("get db k --table main", status=1 if table else 0) == ("" if table else "v\n")
    out(f"put db bytes {table}", stdin=b"\0\xff\n")
    assert run("get", "db", "bytes", "--raw", *table.split()).stdout == b"\0\xff\n"
    assert out(f"del db k {table}") == out(f"del db k {table}") == out(f"get db k {table}", status=1) == ""
    assert [out(f"incr db n {by} {table}") for by in ["", "10", "-15"]] == ["1\n", "11\n", "-4\n"]
    out(f"put db {table} -- -key -value")
    assert out(f"get db {table} -- -key") == "-value\n"


def test_a_key_or_value_is_taken_literally():
    for word in [rb"a\x41\t\\", b"0x41", b"hex:41", b"\xff"]:
        run("put", "db", word, word)
        run("put", "db", word + b"2", "")
        assert run("get", "db", word, "--raw").stdout == word
        assert run("scan", "db", "--count", "--prefix", word).stdout == b"2\n"
    assert out("scan db --from a --limit 1") == "a\\\\x41\\\\t\\\\\\\\\ta\\\\x41\\\\t\\\\\\\\\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "a\t1\nb1\t22\nb2\t=x\nc\t\n"),
        ("--prefix b --format text", "b1\t22\nb2\t=x\n"),
        ("--from b2", "b2\t=x\nc\t\n"),
        ("--to b2 --reverse", "b1\t22\na\t1\n"),
        ("--limit 1", "a\t1\n"),
        ("--count --prefix b --from b2", "1\n"),
        ("--format csv", "key,value\na,1\nb1,22\nb2,'=x\nc,\n"),
        ("--format jsonl --limit 1", '{"key":"a","value":"1"}\n'),
        ("--table t", "a\\\\\\t\t\\xff\n"),
        ("--table t --format jsonl", '{"key":"a\\\\\\t","value_hex":"ff"}\n'),
        ("--table t --format csv", 'key,value\n"a\\\t",\\xff\n'),
        ("--table absent", ""),
    ],
)
def test_scan(db, flags, expected):
    assert out(f"scan db {flags}") == expected


def test_scan_gives_a_binary_key_in_hexadecimal():
    run("put", "db", b"\xfe", "\r\n")
    assert json.loads(out("scan db --format jsonl")) == {"key_hex": "fe", "value": "\r\n"}
    assert out("scan db") == "\\xfe\t\\r\\n\n"


@pytest.mark.parametrize(
    ("flags", "rows", "stored"),
    [
        ("--key id", "id;name\n007;Zoë\n".encode(), '{"id":"007","name":"Zoë"}'),
        ("--key ID", b"Title\nid|name\r\n007|a\r\n", '{"id":"007","name":"a"}'),
        ("--key id --value name", "id,name\n007,Zoë\n".encode("utf-16"), "Zoë"),
        ("--key id --value name", "id,name\n007,Zoë\n".encode("cp1252"), "Zoë"),
        ("--key id --value v --format csv", b'id,v\n007,"a,""b"""\n', 'a,"b"'),
        ("--key id --value v --format tsv", b"id\tv\n007\ta,b\n", "a,b"),
        ("--key id --format jsonl", b'{"id": "007", "n": 1.0}\n', '{"id": "007", "n": 1.0}'),
        ("--key id --value v --format json", b'[{"id":"007","v":[1]}]', "[1]"),
        ("--key id", b'[{\n "id": "007"\n}]', '{"id":"007"}'),
        ("--key id --value v --encoding shift_jis", "id,v\n007,日本\n".encode("shift_jis"), "日本"),
        ("--key id --value v --delimiter :", b"id:v\n007:a\n", "a"),
        ("--key id --value v --delimiter tab", b"id\tv\n007\ta\n", "a"),
        ("--key 1 --value 2 --no-header", b"007,a\n", "a"),
        ("--key id --value v --no-quotes", b'id,v\n007,"a\n', '"a'),
        ("--key id --value v --skip 2", b"id,v\n1,2\nid,v\n007,a\n", "a"),
        ("--key id --value v --max-row-size 1K", b"id,v\n007,a\n", "a"),
    ],
)
def test_load(flags, rows, stored):
    Path("rows").write_bytes(rows)
    for table, file, flag in [("main", "rows", ""), ("piped", "-", "--table piped")]:
        done = run("load", "db", file, *flags.split(), *flag.split(), stdin=rows)
        assert f"1 row stored in table {table}: 1 key, 0 repeated\n".encode() in done.stdout
        assert out(f"get db 007 --raw --table {table}") == stored


def test_a_bad_file_stores_nothing(db):
    for rows, flags in [("id,v\nx,1\ny\n", ""), (f"id,v\nx,{'v' * 2000}\n", "--max-row-size 1K")]:
        Path("rows").write_text(rows)
        assert b"line " in run("load", "db", "rows", "--key", "id", *flags.split(), status=2).stderr
        assert out("scan db --count") == "4\n"


def test_dump(db):
    main = "VERSION=3\nformat=bytevalue\ndatabase=main\ntype=btree\nHEADER=END\n"
    main += " 61\n 31\n 6231\n 3232\n 6232\n 3d78\n 63\n \nDATA=END\n"
    assert out("dump db") == main + DUMP
    assert out("dump db --table t") == DUMP
    assert out("dump db --table t --unnamed") == DUMP.replace("database=t\n", "")
    printable = DUMP.replace("bytevalue", "print").replace(" 615c09\n ff", " a\\5c\\09\n \\ff")
    assert out("dump db --table t -p") == out("dump db --table t --printable") == printable

    out("put db large", stdin=bytes(2 << 20))
    assert re.search(r"^mapsize=\d+$", out("dump db")[:200], re.M)
    assert "mapsize" not in out("dump db --no-mapsize")[:200]


def test_restore(db):
    assert out("restore new rows.dump") == "1 entry stored in 1 table\n"
    out("restore new rows.dump --table renamed")
    out("restore new -", stdin=run("dump", "db", "--table", "t", "--unnamed", "-p").stdout)
    assert out("dump new") == "".join(DUMP.replace("=t\n", f"={name}\n") for name in ["main", "renamed", "t"])
    out("restore new -", stdin=b"no dump\n", status=2)


def test_stat_json(holder):
    holder.db_snapshot()
    holder.db_put("main", "held", "again")
    stats = json.loads(out("stat db --json"))
    numbers = """data_bytes log_bytes pages free_pages log_since_checkpoint cache_size cache_used cache_hits
        cache_misses commits conflicts syncs resets checkpoints max_clients"""
    assert_has_fields(stats, **dict.fromkeys(numbers.split(), int))
    assert_has_fields(
        stats, cache_hit_rate=float, group_size=float, region=str, huge_pages=bool, blocked=list
    )
    assert stats["commits"] >= 2 and 0 < stats["cache_hit_rate"] <= 1
    assert len(stats["processes"]) == 2 and holder.process.pid in stats["processes"]
    snapshot = stats["oldest_snapshot"]
    assert snapshot["pid"] == holder.process.pid and snapshot["log_bytes_behind"] > 0
    assert_has_fields(stats["waits"][0], group=str, waits=int, seconds=float)
    fields = ["name", "entries", "key_bytes", "value_bytes"]
    tables = [[table[field] for field in fields] for table in stats["tables"]]
    assert tables == [["main", 5, 10, 10], ["t", 1, 3, 1]]

    holder.db_close()
    stats = json.loads(out("stat db --json --no-tables --cache-size 3M"))
    assert [stats[field] for field in ["tables", "oldest_snapshot", "group_size"]] == [None] * 3
    assert stats["cache_size"] == 3 << 20


def test_stat_text(db):
    labels = """data file,log files,log since checkpoint,cache,cache hit rate,commits,conflicts,group size
        checkpoints,resets,region,huge pages,max clients,processes,oldest snapshot"""
    text = out("stat db")
    assert re.search(r"^table +entries +keys +values.*\nmain +4 +6 B +5 B", text)
    for label in re.split(r",|\n +", labels):
        assert re.search(rf"^{label}  +\S", text, re.M), label
    assert not re.search("^main", out("stat db --no-tables"), re.M)


def test_the_environment_can_move_the_region(monkeypatch, start):
    monkeypatch.setenv("LATCHWORK_REGION", "directory")
    start(CURRENT).db_open("db")
    assert Path(json.loads(out("stat db --json"))["region"]).parent.samefile("db")


def test_top_draws_until_q(db):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    flags = ["--interval", "0.05", "--cache-size", "1M", "--timeout", "60"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    with running("top", "db", *flags, stdin=theirs, stdout=theirs, env=environment) as top:
        os.close(theirs)
        drawn = b""
        while b"commits" not in drawn:
            drawn += os.read(ours, 1 << 16)
        os.write(ours, b"q")
        with pytest.raises(OSError):
            while True:
                os.read(ours, 1 << 16)
        assert top.wait(PATIENCE) == 0
    os.close(ours)
    assert b"terminal" in run("top", "db", status=2).stderr


def test_backup_and_check(db):
    assert out("backup db copy") == ""
    assert out("dump copy") == out("dump db")
    out("backup db copy", status=2)
    assert re.match(r"ok: 5 entries, \d+ pages?, \d+ free", out("check copy"))

    out("put db large", stdin=b"needle" * 10_000)
    out("backup db damaged")
    data = Path("damaged/data")
    data.write_bytes(data.read_bytes().replace(b"needle", b"damage"))
    assert re.search(r"data.*offset \d+", out("check damaged", status=1))


@pytest.mark.parametrize("name", OPENERS)
def test_the_common_flags_and_which_commands_create(db, name):
    run(name, "db", *OPENERS[name], "--cache-size", "512K", "--timeout", "60.5")
    creates = name in ["put", "incr", "load", "restore"]
    run(name, "new", *OPENERS[name], status=0 if creates else 2)
    assert Path("new").exists() == creates
    with opening_held_up("db"):
        assert b"timed out" in run(name, "db", *OPENERS[name], "--timeout", "0.05", status=2).stderr


@pytest.mark.parametrize(
    "line", ["", "unknown", "get db", "scan db --unknown", "incr db b2", "bench unknown"]
)
def test_a_mistake_is_status_2(db, line):
    done = run(*line.split(), status=2)
    assert done.stderr and not done.stdout


def test_a_stalled_sync_is_status_3_and_shows_in_stat(holder):
    def blocked_writer():
        blocked = json.loads(out("stat db --json --no-tables"))["blocked"]
        return [client for client in blocked if client["pid"] == holder.process.pid]

    with stalled_writer("db") as stalled:
        assert b"outcome unknown" in run("put", "db", "k", "v", "--timeout", "0.5", status=3).stderr
        holder.send("db_put", "main", "patient", "")
        # The thread that syncs for other processes may be waiting too.
        for blocked in until(blocked_writer):
            assert_has_fields(blocked, pid=int, group=str, holder=int)
            assert blocked["holder"] == stalled.pid
    assert holder.receive() == []


def test_a_closed_pipe_is_status_0(db):
    reader, writer = os.pipe()
    os.close(reader)
    with running("scan", "db", stdout=writer) as scan:
        os.close(writer)
        assert scan.wait(PATIENCE) == 0


def test_ctrl_c_ends_the_process_by_that_signal(holder):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with running("load", "db", "-", "--key", "id", stdin=subprocess.PIPE, preexec_fn=hear_ctrl_c) as load:
        # More than a pipe holds, so the command is reading by the time that this returns.
        load.stdin.write(b"id\n" + b"key\n" * 100_000)
        load.stdin.flush()
        load.send_signal(signal.SIGINT)
        load.stdin.close()
        assert load.wait(PATIENCE) == -signal.SIGINT


STORE = "--durability relaxed --keys 100 --cache-size 2M"
STORE_LABELS = {"durability": "relaxed", "keys": 100, "cache_size": 2 << 20}
LOG = "--size 1K --ring-size 64K --segment-size 128K"
LOG_LABELS = {"size": 1024, "ring_size": 64 << 10, "segment_size": 128 << 10}


@pytest.mark.parametrize(
    ("line", "labels"),
    [
        (f"put {STORE}", STORE_LABELS),
        (f"get {STORE}", STORE_LABELS),
        ("incr", {"durability": "durable", "keys": 1, "transact": False}),
        ("incr --durability durable --cache-size 2M --transact", {"cache_size": 2 << 20, "transact": True}),
        (f"mixed {STORE} --distribution uniform", STORE_LABELS | {"reads": 95, "distribution": "uniform"}),
        ("mixed --keys 100 --reads 50 --distribution zipfian", {"reads": 50, "distribution": "zipfian"}),
        (f"chaos {STORE} --kill-every 0.02", STORE_LABELS | {"kill_every": 0.02}),
        ("latch --reads 10", {"reads": 10}),
        ("progress", {}),
        (f"log {LOG} --sync-method direct", LOG_LABELS | {"durability": "durable", "sync_method": "direct"}),
        (f"log {LOG} --sync-method fsync", {"sync_method": "fsync"}),
        (f"log {LOG} --sync-method fdatasync --durability relaxed", {"durability": "relaxed"}),
        ("pool --cache-size 1M", {"data_size": 768 << 10, "huge_pages": True, "optimistic": False}),
        (
            "pool --data-size 2M --cache-size 1M --no-huge-pages --optimistic",
            {"data_size": 2 << 20, "cache_size": 1 << 20, "huge_pages": False, "optimistic": True},
        ),
    ],
)
def test_bench_json(line, labels):
    os.mkdir("scratch")
    workload = line.split()[0]
    seconds = 1 if workload == "chaos" else 0.05
    printed = out(f"bench {line} --clients 2,3 --seconds {seconds} --dir scratch --json")
    runs = [json.loads(run) for run in printed.splitlines()]
    assert [run["clients"] for run in runs] == [2, 3] and not os.listdir("scratch")
    for result in runs:
        assert result.items() >= (labels | {"workload": workload}).items()
        assert_has_fields(result, ops=int, ops_per_second=float, seconds=float, starved=int)
        assert_has_fields(result, p50_us=float | None, p99_us=float | None, worst_us=float | None)
        if workload == "progress":
            assert_has_fields(result, waits_per_second=float)
        if workload == "chaos":
            assert_has_fields(result, kills=float, pause_p50_us=float, pause_worst_us=float)


def test_bench_table_and_all_clients():
    with running("bench", "latch", "--clients", "all", "--seconds", "0.02", stdout=subprocess.PIPE) as bench:
        title, header, *rows = (bench.stdout.readline().decode() for _ in range(5))
        # The whole sweep, to 4,096 processes, would take long.
        bench.stdout.close()
        assert bench.wait(PATIENCE) == 0
    assert title.startswith("workload latch, reads 0")
    assert header.split()[:6] == ["clients", "ops/s", "p50", "p99", "worst", "starved"]
    assert [row.split()[0] for row in rows] == ["1", "2", "4"]
