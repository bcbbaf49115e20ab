"""What the tests of an operator's orders share."""

from support import paced, stint

ENDLESS = paced(10**8, "--sharded")


def refusal(*arguments):
    done = stint(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


def commands(job):
    return [(each["name"], each.get("step")) for each in job.events("command")]
