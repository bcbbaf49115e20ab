"""A marimo notebook about a run: marimo edit examples/exports/notebook.py -- --run-dir DIR"""

import marimo

app = marimo.App()


@app.cell
def _():
    import json
    import subprocess

    import marimo as mo
    import matplotlib.pyplot as plt

    plt.rcParams["text.parse_math"] = False  # Names are text, whatever they contain.
    return json, mo, plt, subprocess


@app.cell
def _(mo):
    run_dir = mo.ui.text(str(mo.cli_args().get("run-dir") or ""), label="Run", full_width=True)
    mo.output.replace(run_dir)
    return (run_dir,)


@app.cell
def _(json, mo, run_dir, subprocess):
    _command = ["stint", "report", "--json", "--series", run_dir.value]
    _done = subprocess.run(_command, capture_output=True, text=True, check=False)
    mo.stop(_done.returncode != 0, mo.plain_text(_done.stderr))
    report = json.loads(_done.stdout)
    _mfu = "not known" if report["mfu"] is None else f"{report['mfu']:.1%}"
    _headline = f"Goodput {report['goodput']:.1%}, MFU {_mfu}, {report['faults']} faults"
    mo.output.replace(mo.plain_text("\n".join([_headline, *report["advice"]])))
    return (report,)


@app.cell
def _(mo, plt, report):
    _figure, _axes = plt.subplots(figsize=(8, 3), layout="constrained")
    _axes.barh(list(report["badput"]), list(report["badput"].values()))
    _axes.set_xlabel("rank-seconds lost")
    mo.output.replace(_figure)


@app.cell
def _(mo, plt, report):
    for _name, _samples in report["series"].items():
        _figure, _axes = plt.subplots(figsize=(8, 2), layout="constrained")
        _axes.plot([row[0] for row in _samples], [row[2] for row in _samples], ".-", markersize=2)
        _axes.set(title=_name, xlabel="step")
        mo.output.append(_figure)


if __name__ == "__main__":
    app.run()
