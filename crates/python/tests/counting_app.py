"""The application that test_gunicorn.py serves. It is imported before gunicorn forks."""

import os

import latchwork

db = latchwork.open(os.environ["COUNTING_DB"], durability=os.environ["COUNTING_DURABILITY"])
db.add("masters")
requests = db.table("requests", keys="text", values="json")


def application(environ, start_response):
    def record(tx):
        tx.table(requests)[environ["PATH_INFO"]] = os.getpid()
        tx.add("recorded")

    count = db.add("count")
    db.transact(record)
    body = b"%d %d." % (os.getpid(), count)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
