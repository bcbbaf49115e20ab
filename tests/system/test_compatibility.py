"""What was written against release 0.1, or stored by it, still works. See tests/compatibility."""

import ctypes
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from collections import defaultdict

import pytest

from stint_job import BIN, ROOT, read_events
from support import (
    Job,
    checkpoints,
    contents,
    flip_byte,
    kill,
    pids,
    read_safetensors,
    run_to_end,
    stint,
    stint_json,
)

FROZEN = ROOT / "tests/compatibility"
MANUAL = FROZEN / "manual"
ENDLESS = "frozen_program train 1000000"


def copy_of(name, tmp_path):
    return shutil.copytree(FROZEN / name, tmp_path / name)


def seen(job):
    """The sum of all samples, which goes wrong if a cursor or a skipped range is lost."""
    return int(re.findall(r"seen (\d+)", job.output)[-1])


def digest_of(files):
    digest = hashlib.sha256()
    for path, data in sorted(files.items()):
        digest.update(f"{path} {len(data)} ".encode() + data)
    return digest.hexdigest()


def test_the_fixtures_have_not_been_edited():
    """If this fails after a renaming, take the renaming back: users' programs do not get it."""
    others = (MANUAL.name, "CMakeLists.txt", "checkpoints-2")
    first = {path: data for path, data in contents(FROZEN).items() if path.parts[0] not in others}
    later = contents(FROZEN / "checkpoints-2")
    assert [digest_of(first), digest_of(contents(MANUAL)), digest_of(later)] == [
        "5c34028a69d5733410fab14937aabe230d8e79ba8df78d479797a3efeadc92e2",
        "0f97593980ca674ef1811b346b9ef96784b09803ec3916aac79d8f6cc496ff03",
        "02f96e26a3e8b07228214cc0b5685319b12cfe039c9265d82520ed6e8b88e6d1",
    ]


def test_the_frozen_program_gives_its_results(tmp_path):
    output = subprocess.check_output([BIN / "frozen_program", "parts", tmp_path], text=True)
    assert output.splitlines() == [
        "seen 5233",
        "digest 815269681744859847",
        "dealt the quic",
        "identity samples 0 to 10 of 43 bytes of text with hash e0d13cdc1270b6cc, "
        "context 4, stride 4, seed 1",
    ]


def test_a_run_directory_of_format_1_is_read_whole(tmp_path):
    run_dir = copy_of("run-1", tmp_path)
    report = stint_json("report", run_dir)
    assert [report[key] for key in ("steps", "generations", "faults")] == [25, 3, 1]
    assert stint_json("status", run_dir)["state"] == "finished"
    stored = checkpoints(run_dir)
    assert [step for step, _ in stored] == [10, 20, 25]
    assert [stint("checkpoint", "verify", path).returncode for _, path in stored] == [0] * len(
        stored
    )
    assert stint("checkpoint", "export", stored[-1][1], tmp_path / "out").returncode == 0
    [file] = (tmp_path / "out").glob("*.safetensors")
    flat = b"".join((2500 + place).to_bytes(8, "little") for place in range(20))
    assert read_safetensors(file)["flat"] == ("I64", [5, 4], flat)


def test_it_resumes_at_another_size_and_keeps_its_rollback(tmp_path):
    job = run_to_end(copy_of("run-1", tmp_path), "-n 2", "frozen_program train 40")
    assert (job.events("restore")[-1]["step"], seen(job)) == (25, 116645)


def formats(run_dir):
    return {
        step: json.loads((path / "manifest.json").read_text())["format"]
        for step, path in checkpoints(run_dir)
    }


def test_a_run_with_both_formats_is_retained_rolled_back_and_forked_as_one(tmp_path):
    run_dir = copy_of("run-1", tmp_path)
    run_to_end(run_dir, "-n 3", "frozen_program train 30")
    assert formats(run_dir)[25] == 1
    assert formats(run_dir)[30] == 2
    for _, path in checkpoints(run_dir):
        assert stint("checkpoint", "verify", path).returncode == 0
    assert stint("fork", dict(checkpoints(run_dir))[25], tmp_path / "fork").returncode == 0
    assert stint("rollback", run_dir, "--to", 25).returncode == 0
    for folder in (run_dir, tmp_path / "fork"):
        job = run_to_end(folder, "-n 2", "frozen_program train 40")
        assert (job.events("restore")[-1]["step"], seen(job)) == (25, 116645)
    run_to_end(run_dir, "-n 2", "frozen_program train 70")
    assert set(formats(run_dir).values()) == {2}


def test_checkpoints_of_format_2_are_read_whole_and_resume(tmp_path):
    run_dir = copy_of("checkpoints-2", tmp_path)
    assert formats(run_dir) == {30: 2}
    [(_, stored)] = checkpoints(run_dir)
    assert stint("checkpoint", "verify", stored).returncode == 0
    assert stint("checkpoint", "export", stored, tmp_path / "out").returncode == 0
    [file] = (tmp_path / "out").glob("*.safetensors")
    flat = b"".join((3000 + place).to_bytes(8, "little") for place in range(20))
    assert read_safetensors(file)["flat"] == ("I64", [5, 4], flat)
    job = run_to_end(run_dir, "-n 2", "frozen_program train 40")
    assert (job.events("restore")[-1]["step"], seen(job)) == (30, 116645)


def test_an_encrypted_checkpoint_of_format_1_resumes(tmp_path):
    key = shutil.copy(FROZEN / "key", tmp_path)
    (tmp_path / "key").chmod(0o600)
    run_dir = copy_of("encrypted-1", tmp_path)
    job = run_to_end(run_dir, f"-n 2 --key-file {key}", "frozen_program train 12")
    assert (job.events("restore")[-1]["step"], seen(job)) == (5, 34441)


def as_format_3(path):
    """A manifest's checksum is made anew, as a later release would make it."""
    text = path.read_text().replace('"format":1', '"format":3')
    if path.name == "manifest.json":
        covered = text.partition(",")[2].encode()
        xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
        xxh3.restype = ctypes.c_uint64
        text = f'{{"xxh3":"{xxh3(covered, ctypes.c_size_t(len(covered))):016x}",{covered.decode()}'
    assert json.loads(text)["format"] == 3
    path.write_text(text)


@pytest.mark.parametrize("pattern", ["*/manifest.json", "history-*.json"])
def test_a_later_format_is_refused_by_name_and_left_alone(tmp_path, pattern):
    stored = copy_of("run-1", tmp_path) / "checkpoints"
    newest = max(stored.glob(pattern))
    as_format_3(newest)
    before = contents(stored)
    with Job(stored.parent, "-n 2", "frozen_program train 40") as job:
        assert job.wait() == 2
    assert f"{newest} has format version 3, but this release reads only" in job.output
    assert contents(stored) == before


# The names of the release's manual. The tables in MANUAL say how they are written.


def rows(table):
    lines = (MANUAL / table).read_text().splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def by_first_word(table):
    groups = defaultdict(set)
    for first, *others in rows(table):
        groups[first].update(others)
    return groups


def test_each_name_of_the_manual_is_in_a_frozen_unit_or_linked_to_one():
    code = re.sub("//.*", "", "".join(each.read_text() for each in MANUAL.glob("*.cpp")))
    code = re.sub(r"(?<!:)\btopology::", "stint::topology::", code)
    targets = re.sub("#.*", "", (FROZEN / "CMakeLists.txt").read_text())
    used = code + targets
    assert [name for [name] in rows("names.txt") if not re.search(rf"{name}(?!\w)", used)] == []


def test_the_presets_for_installing_are_there():
    presets = json.loads((ROOT / "CMakePresets.json").read_text())
    assert "library" in [each["name"] for each in presets["configurePresets"]]
    assert "archive" in [each["name"] for each in presets["workflowPresets"]]


@pytest.mark.parametrize(("command", "flags"), by_first_word("commands.txt").items())
def test_a_command_has_its_flags(command, flags):
    program, *words = command.split()
    usage = subprocess.check_output([BIN / program, *words, "--help"], text=True)
    assert flags - set(re.findall(r"^ +(?:-\w, ?)?(--[\w-]+)", usage, re.MULTILINE)) == set()


# Its settings.


@pytest.fixture
def call(tmp_path):
    """Runs a program in an empty folder, where it gets no settings but the given variables."""
    plain = {name: value for name, value in os.environ.items() if re.match(r"PATH$|\w+SAN_", name)}
    plain |= {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}
    plain |= {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}

    def run(program, *arguments, **variables):
        how = {"cwd": tmp_path, "env": plain | variables, "capture_output": True, "text": True}
        return subprocess.run([BIN / program, *arguments], timeout=120, check=False, **how)

    return run


@pytest.fixture
def launch(call):
    """Runs a program under `stint run`, on one rank unless the flags or variables say otherwise."""

    def run(flags, program, **variables):
        variables = {"STINT_RUN_DIR": "run", "STINT_RANKS": "1"} | variables
        return call("stint", "run", *flags, "--", *program, **variables)

    return run


def fields(done):
    """What frozen_settings has printed."""
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


SETTINGS = rows("settings.txt")
SHOW_OPTIONS = [BIN / "frozen_settings", "options"]


@pytest.mark.parametrize("group", sorted({field.split(".")[0] for field, *_ in SETTINGS}))
def test_the_defaults_are_as_they_were(call, group):
    expected = {row[0]: row[1] for row in SETTINGS if row[0].startswith(group) and row[1] != "?"}
    shown = fields(call("frozen_settings", group))
    assert {field: shown[field] for field in expected} == expected


@pytest.mark.parametrize(("field", "setting"), [(row[0], row[2]) for row in SETTINGS if row[2:]])
def test_a_variable_sets_its_field(call, field, setting):
    name, value = setting.split("=", 1)
    assert fields(call("frozen_settings", field.split(".")[0], **{name: value}))[field] == value


@pytest.mark.parametrize("row", [row for row in SETTINGS if row[3:]], ids=lambda row: row[3])
def test_a_flag_sets_its_field(launch, row):
    field, _, setting, *flag = row
    assert fields(launch(flag, SHOW_OPTIONS, STINT_RANKS="2"))[field] == setting.split("=", 1)[1]


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--processes", "3"], {}), ([], {"STINT_PROCESSES": "3"})]
)
def test_the_launcher_tells_its_processes_their_places(launch, flags, variables):
    done = launch(flags, SHOW_OPTIONS, **variables)
    shown = fields(done)
    assert sorted(re.findall(r"local_rank=(\d)", done.stdout)) == ["0", "1", "2"]
    assert (shown["options.local_size"], shown["options.notices"]) == ("3", "1")
    assert "" not in (shown["options.launch_id"], shown["options.snapshot_memory"])


def test_files_say_which_host_this_is_and_where(tmp_path, call, launch):
    (tmp_path / "node").write_text("tray17\n")
    assert fields(call(*SHOW_OPTIONS, STINT_NODE_FILE="node"))["options.node"] == "tray17"

    show_host = [BIN / "frozen_settings", "host"]
    (tmp_path / "labels").write_text('fabric.topograph.run/tier-0="leaf7"\n')
    assert fields(call(*show_host, STINT_NODE_LABELS="labels"))["host.where.switches"] == "leaf7"
    placed = launch(["--topology", MANUAL / "graph.json"], show_host, STINT_HOST="n1")
    assert fields(placed)["host.where.switches"] == "spine,leaf1"


@pytest.mark.parametrize(
    "key", ["KEY_FILE", "KEY_COMMAND", "FORMER_KEY_FILE", "FORMER_KEY_COMMAND"]
)
def test_a_key_that_is_missing_is_refused(launch, key):
    flag = "--" + key.lower().replace("_", "-")
    words = "absent" if key.endswith("FILE") else f"STINT_{key}"
    program = [BIN / "frozen_program", "train", "1"]
    for done in (
        launch([flag, "absent"], program),
        launch([], program, **{f"STINT_{key}": "absent"}),
    ):
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("flags", "variables", "program", "words"),
    [
        (["--cache-dir", "cache"], {}, "frozen_incidents record", "STINT_CACHE_DIR"),
        ([], {"STINT_CACHE_DIR": "cache"}, "frozen_incidents record", "STINT_CACHE_DIR"),
        ([], {"STINT_CACHE_GIB": "0"}, "frozen_program train 1", "STINT_CACHE_GIB"),
    ],
)
def test_a_cache_that_cannot_be_had_is_refused(launch, flags, variables, program, words):
    name, *arguments = program.split()
    done = launch(flags, [BIN / name, *arguments], **variables)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("timeout", "words"), [("1", "no token in account"), ("soon", "STINT_KUBERNETES_TIMEOUT")]
)
def test_bad_settings_for_kubernetes_are_refused(call, timeout, words):
    with socket.create_server(("127.0.0.1", 0)) as server:
        pod = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(server.getsockname()[1]),
            "STINT_SERVICE_ACCOUNT": "account",
            "STINT_KUBERNETES_TIMEOUT": timeout,
        }
        done = call("stint", "cordon", "n1", **pod)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


# Its exit statuses.


def test_guarded_main_turns_each_error_into_its_status(call):
    statuses = {
        "error": 1,
        "config_error": 2,
        "fatal_error": 75,
        "no_progress": 79,
        "preempted": 85,
    }
    given = {error: call("frozen_incidents", "throw", error).returncode for error in statuses}
    assert given == statuses


def exiting_once_with(status):
    """A program whose replacement succeeds."""
    return ["sh", "-c", f"test -e tried || {{ touch tried; exit {status}; }}"]


@pytest.mark.parametrize(("status", "result"), {0: 0, 1: 0, 2: 2, 75: 0, 79: 1, 85: 85}.items())
def test_the_launcher_acts_on_a_status(launch, status, result):
    assert launch([], exiting_once_with(status)).returncode == result


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--no-respawn"], {}), ([], {"STINT_NO_RESPAWN": "1"})]
)
def test_it_can_be_told_to_replace_nobody(launch, flags, variables):
    assert launch(flags, exiting_once_with(1), **variables).returncode == 1


def test_an_interrupt_gives_128_plus_its_signal(tmp_path):
    with Job(tmp_path, "-n 1", ENDLESS) as job:
        job.wait_for_training(1)
        job.launcher.send_signal(signal.SIGINT)
        assert job.wait() == 130


# Its events and its commands' output, as real runs give them.


def paths_in(value, path=""):
    """All keys and texts in a JSON value, written as in outputs.txt."""
    if isinstance(value, dict):
        children = ((f"{path}.{key}".lstrip("."), each) for key, each in value.items())
        return {path}.union(*(paths_in(each, below) for below, each in children))
    if isinstance(value, list):
        return {path}.union(*(paths_in(each, path) for each in value))
    return {path, f"{path}={value}"} if isinstance(value, str) else {path}


def send_garbage_to_the_coordinator(run_dir):
    claim = json.loads(max(run_dir.glob("generations/*.claim.json")).read_text())
    with socket.create_connection(("127.0.0.1", claim["coordinator"]["control_port"])) as link:
        link.sendall(b"this is no handshake")


def operate_a_run(run_dir):
    """One of its ranks kills itself at step 15. Gives what the commands print."""
    said = {}
    flags = "-n 2 --min 2 --spares 1 --keep-checkpoints 1000"
    with Job(run_dir, flags, ENDLESS, {"STINT_MAX_LOST_STEPS": 1, "STINT_HOST": "n1"}) as job:
        job.wait_for_training(2, step=20, after=1)
        job.wait_for(lambda: job.events("step")[-1].get("spares"))
        said["status"] = stint_json("status", run_dir)
        said["ctl save"] = stint_json("ctl", run_dir, "save")
        said["ctl dump"] = stint_json("ctl", run_dir, "dump")
        assert stint("ctl", run_dir, "evict", "n1").returncode == 2  # It has all the ranks.
        send_garbage_to_the_coordinator(run_dir)
        job.wait_for(lambda: job.events("rejected"))
        before = job.wait_for_training(2)["generation"]
        target = ["--to", said["ctl save"]["step"], "--skip-data", "9000:9006"]
        said["rollback"] = stint_json("rollback", run_dir, *target)
        rolled_back = job.wait_for_training(2, after=before)
        kill(pids(rolled_back)[1], how=signal.SIGTERM)
        job.wait_for_training(2, after=rolled_back["generation"])
        said["ctl stop"] = stint_json("ctl", run_dir, "stop")
        assert job.wait() == 0
    said["report"] = stint_json("report", run_dir, "--series")
    return said


def resume_past_damage(run_dir):
    """With another number of steps. The first launch is lost, and the second is preempted."""
    newest = checkpoints(run_dir)[-1][1]
    flip_byte(max(newest.glob("*.safetensors")), -1)
    assert stint("checkpoint", "verify", newest).returncode == 1
    for is_lost in (True, False):
        before = max(each["generation"] for each in read_events(run_dir))
        with Job(run_dir, "-n 1 --tune-checkpoints", "frozen_program train 2000000") as job:
            job.wait_for_training(1, after=before)
            job.wait_for(lambda: job.events("interval"))
            if not is_lost:
                job.launcher.send_signal(signal.SIGUSR1)
                assert job.wait() == 85


def quarantine_a_host(run_dir):
    """Gives what the command prints that lets it back in."""
    with Job(run_dir, "-n 1 --expect memory_gbyte=1e9", ENDLESS, {"STINT_NODE": "tray16"}) as job:
        assert job.wait() == 2
    host = {"STINT_HOST": "n1", "STINT_NODE": "tray17"}
    host["STINT_ON_QUARANTINE"] = 'echo "$STINT_SICK_HOST $STINT_SICK_NODE $STINT_SICK_REASON"'
    with Job(run_dir, "-n 1", "frozen_incidents sick", host) as job:
        [action] = job.wait_for(lambda: job.events("action"))
        assert re.match("n1 tray17 .*fan 3 has stopped", action["output"])
        assert job.wait() == 85
    with Job(run_dir, "-n 1", "frozen_incidents sick", host) as job:
        job.wait_for(lambda: job.events("waiting"))
    return {"ctl unquarantine": stint_json("ctl", run_dir, "unquarantine", "tray17")}


def handle_checkpoints(folder):
    """Gives what the commands print."""
    run_dir = copy_of("run-1", folder)
    newest = checkpoints(run_dir)[-1][1]
    for name, key in {"old": (FROZEN / "key").read_bytes(), "new": b"ab" * 32}.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(key)
    keys = ["--key-file", folder / "new", "--former-key-file", folder / "old"]
    operands = {
        "checkpoint pin": [newest, "--label", "eval"],
        "checkpoint list": [run_dir],
        "checkpoint unpin": [newest, "--label", "eval"],
        "checkpoint verify": [newest],
        "checkpoint export": [newest, folder / "export"],
        "checkpoint rewrap": [copy_of("encrypted-1", folder), *keys],
        "fork": [newest, folder / "fork", "--skip-data", "0:6"],
    }
    return {command: stint_json(*command.split(), *each) for command, each in operands.items()}


def survey_hosts(folder):
    """Gives what the commands print."""
    place = ["place", "--mesh", "data=*,tensor=4", "--spares", 4, "gb200-nvl72:2"]
    (folder / "plan.json").write_text(json.dumps(stint_json(*place)))
    counts = "gpus=0,nvlinks=0,ports=0,port_gbit=0,pkey=0"
    rates = "cpu_gflops=1e9,gpu_tflops=0,memory_gbyte=0,hbm_gbyte=0,copy_gbyte=0,storage_mbyte=0"
    checked = stint("check", "--json", "--expect", f"{counts},{rates}", "--storage", folder)
    assert checked.returncode == 1, checked.stderr
    return {
        "place": stint_json(*place, "--previous", folder / "plan.json"),
        "topo": stint_json("topo", MANUAL / "graph.json"),
        "plan": stint_json("plan", "--gpus", 64, "--mtbf-days", 240),
        "check": json.loads(checked.stdout),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder of run directories, and what the commands that steered them have printed."""
    folder = tmp_path_factory.mktemp("runs")
    said = operate_a_run(folder / "operated") | quarantine_a_host(folder / "sick")
    resume_past_damage(folder / "operated")
    run_to_end(folder / "slow", "-n 2", "frozen_incidents slow_store")
    said["report of a run with a section"] = stint_json("report", folder / "slow")
    run_to_end(folder / "hung", "-n 2 --min 2 --hang-timeout 2", "frozen_incidents hang")
    return folder, said


def test_the_commands_print_their_keys(tmp_path, runs):
    said = runs[1] | handle_checkpoints(tmp_path) | survey_hosts(tmp_path)
    expected = by_first_word("outputs.txt")
    missing = {command: paths - paths_in(said[command]) for command, paths in expected.items()}
    assert {command: paths for command, paths in missing.items() if paths} == {}


def test_a_script_can_ask_for_the_state_and_hold_a_run_to_a_bound(tmp_path):
    run_dir = copy_of("run-1", tmp_path)
    assert stint("status", run_dir, "--state").stdout.startswith("finished")
    bounds = ["goodput>=0.01", "badput.restore<=900", "mfu>=0.4"]
    assert [stint("report", run_dir, "--require", each).returncode for each in bounds] == [0, 0, 1]


EVENTS = by_first_word("events.txt")


def test_the_events_have_their_fields(runs):
    logged = defaultdict(set)
    for run_dir in runs[0].iterdir():
        for event in read_events(run_dir):
            assert {"time", "generation"} <= event.keys()
            logged[event["event"]] |= paths_in(event)
    missing = [(name, path) for name in EVENTS for path in EVENTS[name] - logged[name]]
    assert [(name, path) for name, path in missing if not path.startswith("?")] == []


def test_the_fields_that_no_short_run_gives_are_still_in_the_manual():
    """That is all that this shows. It does not show that they are logged."""
    page = (ROOT / "docs/events.md").read_text()
    for name, paths in EVENTS.items():
        [row] = re.findall(rf"^\| [^|]*`{name}`[^|]*\|(.*)", page, re.MULTILINE)
        words = {word for path in paths if path.startswith("?") for word in path[1:].split("=")}
        assert words - set(re.findall("`(.*?)`", row)) == set(), name


def test_the_names_of_events_are_reserved_and_others_are_free(tmp_path):
    reserved = [*EVENTS, "stint.later"]
    job = run_to_end(tmp_path, "-n 1", f"frozen_incidents record train {' '.join(reserved)}")
    assert re.findall(r"^refused (.*)", job.output, re.MULTILINE) == reserved
    assert job.events("train")[0]["loss"] == 0.5
