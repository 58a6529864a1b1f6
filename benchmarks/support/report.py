"""How every benchmark reports: each figure beside its target, then a summary."""

import argparse
import json
import sys


class Report:
    def __init__(self, description, add_options=lambda parser: None):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
        parser.add_argument("--json", action="store_true", help="print the figures as JSON")
        add_options(parser)
        self.options = parser.parse_args()
        self.figures = []

    def note(self, text):
        print(text, file=sys.stderr, flush=True)

    def at_most(self, name, value, target):
        self._figure(name, value, "at_most", target, value <= target)

    def at_least(self, name, value, target):
        self._figure(name, value, "at_least", target, value >= target)

    def _figure(self, name, value, bound, target, met):
        self.figures.append({"name": name, "value": value, bound: target, "met": met})
        if not self.options.json:
            sign = "<=" if bound == "at_most" else ">="
            print(f"{name:<62} {value:>8.3g}   target {sign} {target:<6.3g} {'ok' if met else 'MISSED'}", flush=True)

    def finish(self):
        met = sum(figure["met"] for figure in self.figures)
        print(json.dumps(self.figures) if self.options.json else f"{met} of {len(self.figures)} targets met.")
        sys.exit(self.options.check and met < len(self.figures))
