"""python -m bench.report RUN.json: rewrites each marked section that the run has figures for."""

import re
import sys
from pathlib import Path

from bench.report import (  # noqa: F401 (importing these registers their sections)
    corpora,
    fewest,
    loading,
    loop,
    megatron,
    models,
    packers,
    rules,
    schedules,
    step,
    verl,
)
from bench.report.results import ROOT, SECTIONS, NotMeasuredError, Results


def main(path: str) -> None:
    results = Results(Path(path))

    def rewrite(match: re.Match[str]) -> str:
        try:
            return f"<!-- {match[1]} -->\n{SECTIONS[match[1]](results)}\n<!-- end -->"
        except NotMeasuredError as error:
            print(f"{match[1]}: left as it was ({error})")
            return match[0]

    marked = rf"<!-- ({'|'.join(SECTIONS)}) -->\n.*?<!-- end -->"
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        text = re.sub(marked, rewrite, text, flags=re.DOTALL)
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
