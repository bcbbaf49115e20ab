"""A marimo notebook about a run: marimo edit examples/exports/notebook.py -- --run-dir DIR"""

import marimo

app = marimo.App()


@app.cell
def _():
    import csv
    import json
    import subprocess
    import tempfile
    from array import array

    import marimo as mo
    import matplotlib.pyplot as plt

    plt.rcParams["text.parse_math"] = False  # Names are text, whatever they contain.
    return array, csv, json, mo, plt, subprocess, tempfile


@app.cell
def _(mo):
    run_dir = mo.ui.text(str(mo.cli_args().get("run-dir") or ""), label="Run", full_width=True)
    mo.output.replace(run_dir)
    return (run_dir,)


@app.cell
def _(array, csv, json, mo, run_dir, subprocess, tempfile):
    series = {}  # For each, its steps and values in turn.
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", newline="") as _table:
        _command = ["stint", "report", "--json", "--csv", _table.name, run_dir.value]
        _done = subprocess.run(_command, capture_output=True, text=True, check=False)
        for _row in csv.DictReader(_table):
            _point = float(_row["step"]), float(_row["value"])
            series.setdefault(_row["series"], array("d")).extend(_point)
    mo.stop(_done.returncode != 0, mo.plain_text(_done.stderr))
    report = json.loads(_done.stdout)
    _mfu = "not known" if report["mfu"] is None else f"{report['mfu']:.1%}"
    _headline = f"Goodput {report['goodput']:.1%}, MFU {_mfu}, {report['faults']} faults"
    mo.output.replace(mo.plain_text("\n".join([_headline, *report["advice"]])))
    return report, series


@app.cell
def _(mo, plt, report):
    _figure, _axes = plt.subplots(figsize=(8, 3), layout="constrained")
    _axes.barh(list(report["badput"]), list(report["badput"].values()))
    _axes.set_xlabel("rank-seconds lost")
    mo.output.replace(_figure)


@app.cell
def _(mo, plt, series):
    for _name, _points in series.items():
        _figure, _axes = plt.subplots(figsize=(8, 2), layout="constrained")
        _axes.plot(_points[::2], _points[1::2], ".-", markersize=2)
        _axes.set(title=_name, xlabel="step")
        mo.output.append(_figure)


if __name__ == "__main__":
    app.run()
