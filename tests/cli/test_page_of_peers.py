"""docs/cli.md explains each column that a report can have."""

import re
from pathlib import Path

from kitchen.testing import benchmark

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"


def test_each_peer_has_a_line_that_says_which_way_its_figure_goes():
    lines = dict(re.findall(r"^\| `([\w.]+)` \|.*\| (.*) \|$", PAGE.read_text(), re.MULTILINE))
    peers = {peer.name: peer for row in benchmark.rows() for peer in row.peers}
    assert peers.keys() <= lines.keys()
    for name, peer in peers.items():
        if "time" in lines[name]:
            assert lines[name].startswith("Kitchen's") == peer.yardstick, name
