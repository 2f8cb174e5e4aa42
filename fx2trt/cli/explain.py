"""`fx2trt explain`: reports what would run in engines, and what would fall back to PyTorch."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path

from fx2trt.cli.outputs import check_output, write_output
from fx2trt.cli.request import load_request
from fx2trt.report import Report, explain

_FORMATS = {"text": Report.to_text, "json": Report.to_json, "html": Report.to_html}
_BY_SUFFIX = {".json": "json", ".html": "html", ".htm": "html"}


def run(options: argparse.Namespace) -> int:
    output: Path | None = options.output
    if output:
        check_output(output)
    render = _FORMATS[options.format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")]
    request = load_request(options)
    with contextlib.redirect_stdout(sys.stderr):  # The model may print, and standard output may be JSON.
        report = dataclasses.replace(explain(request.model, request.args, **request.keywords), model=options.model)
    if output is None:
        print(render(report))
        return 0
    write_output(output, f"{render(report)}\n".encode(errors="backslashreplace"))
    print(f"Wrote {output}: {report.summary}.")
    return 0
